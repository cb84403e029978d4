"""Verdicts as a person reads them, and as JSON."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unifops.text import printable

from .checking import Outcome, Verdict

_FAILURES_SHOWN = 12


@dataclass(frozen=True)
class Report:
    folder: Path
    outputs: Path
    verdicts: Sequence[Verdict]

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.outcome is not Outcome.PASSED]

    def as_text(self) -> str:
        totals = ", ".join(f"{count} {outcome}" for outcome, count in _totals(self.verdicts).items())
        sections = [*self._examples(), [*self._table()], [*self._mixups()], [totals]]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)

    def as_json(self) -> str:
        failures = [
            {
                **verdict.vector.labels,
                "outcome": verdict.outcome.value,
                "detail": verdict.detail,
                "mixups": [mixup.name for mixup in verdict.mixups],
                "recheck": self._recheck(verdict),
            }
            for verdict in self.failures
        ]
        mixups = Counter(mixup.name for verdict in self.failures for mixup in verdict.mixups)
        return json.dumps({**_totals(self.verdicts), "mixups": mixups, "failures": failures}, indent=2)

    def _examples(self) -> Iterator[list[str]]:
        # One fault fails hundreds of vectors, and listing those would bury the next fault.
        kinds: defaultdict[object, list[Verdict]] = defaultdict(list)
        for verdict in self.failures:
            op = None if verdict.outcome is Outcome.MISSING else verdict.vector.op
            file = verdict.vector.name if verdict.outcome is Outcome.UNREADABLE else None  # each has its own cause
            kinds[verdict.outcome, op, file, bool(verdict.mixups)].append(verdict)
        for alike in list(kinds.values())[:_FAILURES_SHOWN]:
            shown = max(alike, key=lambda verdict: len(verdict.mixups))
            more = f" (and {len(alike) - 1} more like it)" if alike[1:] else ""
            lines = [f"{shown.outcome.name} {shown.vector.name}{more}", f"  {shown.detail}"]
            if shown.outcome is Outcome.WRONG:
                lines.append(f"  mix-up: {' + '.join(mixup.name for mixup in shown.mixups) or 'no usual one fits'}")
            yield [*lines, f"  recheck: {self._recheck(shown)}"]
        if len(kinds) > _FAILURES_SHOWN:
            yield [f"... and {len(kinds) - _FAILURES_SHOWN} more kinds of failure, which --json lists"]

    def _table(self) -> Iterator[str]:
        for op in dict.fromkeys(verdict.vector.op for verdict in self.verdicts):
            totals = _totals([verdict for verdict in self.verdicts if verdict.vector.op == op])
            passed = totals.pop("passed")
            faults = "".join(f", {count} {outcome}" for outcome, count in totals.items() if count)
            yield f"{op:18}{passed:5} passed{faults}"

    def _mixups(self) -> Iterator[str]:
        wrong = Counter(verdict.vector.op for verdict in self.verdicts if verdict.outcome is Outcome.WRONG)
        found = Counter((each.vector.op, mixup.name, mixup.advice) for each in self.verdicts for mixup in each.mixups)
        for (op, name, advice), count in found.items():
            yield f"{op}: {name}, in {count} of {wrong[op]} wrong vectors"
            yield f"  {advice}"

    def _recheck(self, verdict: Verdict) -> str:
        folders = str(self.folder), str(self.outputs)
        return shlex.join(["unifops", "vectors", "check", *folders, "--name", verdict.vector.name])


def _totals(verdicts: Sequence[Verdict]) -> dict[str, int]:
    counts = Counter(verdict.outcome for verdict in verdicts)
    return {outcome.value: counts[outcome] for outcome in Outcome}
