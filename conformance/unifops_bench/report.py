"""A run as text, Markdown and JSON."""

import json
import math
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from unifops_bench import machine
from unifops_bench.results import HEADLINE, Entry, Result
from unifops_bench.worker import Survey

Table = list[list[str]]

LEGEND = (
    "Times are median milliseconds per call. Ratios are a peer's time over ours: 'to best' for the fastest peer of\n"
    "all, and 'to own' for the fastest on the same framework. Memory is the peak beyond what was held before the call."
)


@dataclass
class Report:
    """`ranked` puts the worst ratio first."""

    command: str
    ranked: bool = False
    processor: str = field(default_factory=machine.processor)
    surveys: list[Survey] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @property
    def ordered(self) -> list[Result]:
        return sorted(self.results, key=lambda each: (each.ratio(each.judged) or math.inf) if self.ranked else 0)

    def conditions(self, survey: Survey) -> str:
        rates = [
            f"{dtype} matmul {rate.per_second / 1e9:.0f} GFLOP/s ({rate.route})"
            for dtype, rate in survey.limits.matmul.items()
        ]
        rates.append(f"bandwidth {survey.limits.bandwidth.per_second / 1e9:.0f} GB/s ({survey.limits.bandwidth.route})")
        versions = ", ".join(f"{name} {version}" for name, version in survey.versions.items())
        hardware = f"{survey.gpu} with {self.processor}" if survey.gpu else self.processor
        return f"{hardware}, {threads(survey.threads)}; {versions}.\nLimits: {', '.join(rates)}."

    def summary(self) -> str:
        others = _our_names(self.results, but=HEADLINE[:1])
        table = [["work", "ms", "to best", "fastest peer", "of limit", "target", *map(_short, others)]]
        for result in self.ordered:
            judged, own = result.judged, {each.name: _times(result.own_ratio(each)) for each in result.ours}
            figures = [_milliseconds(judged), _times(result.ratio(judged)), _peer(result), _share(result, judged)]
            table.append([result.name, *figures, _verdict(result), *(own.get(name, "") for name in others)])
        note = "The slower of unifops on NumPy and torch, and then each framework's ratio to its own peers"
        return f"{note}{', worst first' if self.ranked else ''}:\n{_aligned(_without_blank_columns(table), {0, 3})}"

    def markdown(self) -> str:
        results = self.ordered
        headline = [name for name in _our_names(results) if _short(name) in HEADLINE]
        best = [["Work", "Fastest peer", "Its time", *headline, "Of the limit", "Peak MB", "Target"]]
        own = [["Work", *_our_names(results, but=HEADLINE[:1])]]
        for result in results:
            to_best = {each.name: _with_ratio(each, result.ratio(each)) for each in result.ours}
            to_own = {each.name: _with_ratio(each, result.own_ratio(each)) for each in result.ours}
            cells = [_peer(result), _milliseconds(next(iter(result.peers), None))]
            cells += [*(to_best.get(name, "") for name in headline), _share(result, result.judged)]
            best.append([result.name, *cells, _megabytes(result.judged), _verdict(result)])
            own.append([result.name, *(to_own.get(name, "") for name in own[0][1:])])
        parts = [f"Median milliseconds, from `{self.command}`.", *map(self.conditions, self.surveys), _piped(best)]
        if len(own[0]) > 1:
            parts += ["Against what each framework's user would call instead:", _piped(own)]
        return "\n\n".join(parts) + "\n"

    def json(self) -> str:
        about = {"command": self.command, "processor": self.processor, "system": platform.platform()}
        surveys = [
            {
                "threads": each.threads,
                "gpu": each.gpu,
                "versions": {"python": platform.python_version(), **each.versions},
                "matmul": {dtype: rate._asdict() for dtype, rate in each.limits.matmul.items()},
                "bandwidth": each.limits.bandwidth._asdict(),
                "cache_bytes": each.limits.cache_bytes,
            }
            for each in self.surveys
        ]
        return json.dumps(about | {"machine": surveys, "results": list(map(_record, self.results))}, indent=1) + "\n"


def details(result: Result) -> str:
    """Every contender of one workload."""
    table = [["", "ms", "spread", "to best", "to own", "MB", "of limit"]]
    for each in (*result.ours, *result.peers):
        ratios = [_times(result.ratio(each)), _times(result.own_ratio(each))] if each.ours else ["", ""]
        spread = "1 turn" if each.spread is None else f"{each.spread:.0%}"
        table.append(
            [each.name.ljust(42), _milliseconds(each), spread, *ratios, _megabytes(each), _share(result, each)]
        )
    lines = _aligned(table, {0}).splitlines() if result.entries else []
    lines += [f"{name} is left out: {reason}" for name, reason in result.left_out.items()]
    lines += [f"ERROR {error}" for error in result.errors]
    lines += [] if result.peers else ["No peer ran."]
    lines += [f"Target {_verdict(result)}"] if result.verdict else []
    return "\n  ".join([result.name if result.name == result.shape else f"{result.name} ({result.shape})", *lines])


def threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _record(result: Result) -> dict[str, Any]:
    entries = [
        asdict(each)
        | {"seconds": each.seconds, "spread": each.spread, "share": result.share(each)}
        | ({"ratio": result.ratio(each), "own_ratio": result.own_ratio(each)} if each.ours else {})
        for each in result.entries
    ]
    derived = {"ratio": result.ratio(result.judged), "verdict": result.verdict}
    return asdict(result) | derived | {"floor": result.floor._asdict(), "entries": entries}


def _our_names(results: Sequence[Result], but: Sequence[str] = ()) -> list[str]:
    return list(dict.fromkeys(each.name for result in results for each in result.ours if each.framework not in but))


def _short(name: str) -> str:
    return name.removeprefix("unifops on ")


def _peer(result: Result) -> str:
    return result.peers[0].name if result.peers else "no peer"


def _milliseconds(entry: Entry | None) -> str:
    return f"{entry.seconds * 1e3:.{max(0, -1 - math.floor(math.log10(entry.seconds)))}f}" if entry else ""


def _times(ratio: float | None) -> str:
    return "no peer" if ratio is None else f"{ratio:.2f}x"


def _with_ratio(entry: Entry, ratio: float | None) -> str:
    return f"{_milliseconds(entry)} ({_times(ratio)})"


def _megabytes(entry: Entry | None) -> str:
    peak = "not measured" if entry is None or entry.peak_bytes is None else f"{entry.peak_bytes / 1e6:.1f}"
    return peak if entry is None or entry.saved_bytes is None else f"{peak}, saves {entry.saved_bytes / 1e6:.1f}"


def _share(result: Result, entry: Entry | None) -> str:
    return f"{share:.0%} {result.floor.limit}" if (share := result.share(entry)) else result.floor.limit


def _verdict(result: Result) -> str:
    target = f"{result.target:g}x" if result.target else f"{result.least_share or 0:.0%} of limit"
    return "error" if result.errors else f"{target}: {result.verdict}" if result.verdict else ""


def _without_blank_columns(table: Table) -> Table:
    return [list(row) for row in zip(*(each for each in zip(*table, strict=True) if any(each[1:])), strict=True)]


def _aligned(table: Table, left: set[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    formats = [f"{'<' if at in left else '>'}{width}" for at, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in table)


def _piped(table: Table) -> str:
    head, *rows = _without_blank_columns(table)
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *(f"| {' | '.join(row)} |" for row in rows)])
