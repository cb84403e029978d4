"""A run's results as a person reads them: each failure, a table, and the reasons for what did not run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

from unifops.text import printable_lines

from .runner import Outcome, Result, select
from .subject import Subject

_FAILURES_SHOWN = 12
_HEADINGS = {
    "causal_conv1d": "conv",
    "gated_delta": "delta",
    "fp8_quantize": "quantize",
    "fp8_dequantize": "dequantize",
    "fp8_fake_quantize": "fake",
    "rope_attention": "rope_attn",
}


@dataclass(frozen=True, repr=False)
class Report:
    """
    Attributes:
        missing: Why each absent framework is unavailable.
        left_out: By subject, the checks that sampling skipped.
        required: Frameworks and implementations on which something must pass.
        unreached: How many checks an interruption left undone.
    """

    results: Sequence[Result]
    missing: Mapping[str, str] = field(default_factory=dict)
    left_out: Mapping[str, int] = field(default_factory=dict)
    required: Sequence[str] = ()
    unreached: int = 0

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(result.check.case.op for result in self.results))

    @property
    def totals(self) -> Counter[Outcome]:
        return Counter(result.outcome for result in self.results)

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.outcome is Outcome.FAILED]

    @property
    def unmet(self) -> list[str]:
        passed = {result.check.subject for result in self.results if result.outcome is Outcome.PASSED}
        names = {name for subject in passed for name in (subject.framework.name, subject.implementation)}
        return [name for name in self.required if name not in names]

    @property
    def ok(self) -> bool:
        """Whether something passed, and nothing failed or was required in vain."""
        return bool(self.totals[Outcome.PASSED]) and not (self.failures or self.unmet or self.unreached)

    def cells(self) -> dict[str, dict[str, list[Result]]]:
        """The results by subject and op."""
        cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in self.results:
            cells[str(result.check.subject)][result.check.case.op].append(result)
        return cells

    def __repr__(self) -> str:
        totals = self.totals
        summary = ", ".join(f"{totals[outcome]} {outcome.value}" for outcome in Outcome)
        summary += f"; interrupted with {self.unreached} to go" if self.unreached else ""
        unmet = [f"FAILED --require {name}: nothing passed on it" for name in self.unmet]
        sections = [*self._failures(), self._table(), "\n".join(self._reasons()), *unmet, summary]
        return printable_lines("\n\n".join(filter(None, sections)))

    def _failures(self) -> Iterator[str]:
        # One fault tends to fail a case in all its variants and dtypes, and listing those would bury the next fault.
        families: defaultdict[tuple[str, str, str], list[Result]] = defaultdict(list)
        for result in self.failures:
            families[result.check.case.op, result.check.case.family, str(result.check.subject)].append(result)
        for first, *others in list(families.values())[:_FAILURES_SHOWN]:
            check = first.check
            more = f" (and {len(others)} more of this case)" if others else ""
            title = f"FAILED {check.case.op} {check.case.name} on {check.subject}, {check.dtype}{more}"
            yield f"{title}\n{indent(first.complaint(), '  ')}"
        if len(families) > _FAILURES_SHOWN:
            yield f"... and {len(families) - _FAILURES_SHOWN} more failing cases, which --json and --junit list"

    def _table(self) -> str:
        ops = self.ops
        if not ops:
            return ""
        rows = [["passed/checks", *(_HEADINGS.get(op, op) for op in ops)]]
        rows += ([subject, *(_cell(by_op.get(op, ())) for op in ops)] for subject, by_op in self.cells().items())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _reasons(self) -> Iterator[str]:
        subjects: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for check, (outcome, detail, *_) in self.results:
            if outcome in (Outcome.DECLINED, Outcome.UNAVAILABLE):
                subjects[f"{outcome.value}: {detail}"][str(check.subject)] += 1
        for reason, counts in sorted(subjects.items()):
            yield f"{counts.total():5} {reason} ({', '.join(counts)})"
        for subject, count in self.left_out.items():
            yield f"{count:5} left out: these compile for every call on {subject}, and only --deep or --case runs all"
        for module, reason in self.missing.items():
            yield f"      unavailable: {module} {reason}"


def conform(*subjects: Subject, **options: Any) -> Report:
    """Run the checks that ``select`` gives for the same arguments, in this process."""
    return Report([check.run() for check in select(*subjects, **options)])


def _cell(results: Sequence[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    return f"{counts[Outcome.PASSED]}/{len(results)}{' FAILED' * bool(counts[Outcome.FAILED])}" if results else "-"
