"""Results as a person reads them: each failure, a table, and the reasons for what did not run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from textwrap import indent

from .runner import Check, Outcome, Result

_FAILURES_SHOWN = 20


def report(results: Sequence[Result]) -> str:
    totals = Counter(result.outcome for result in results)
    summary = ", ".join(f"{totals[outcome]} {outcome.value}" for outcome in Outcome)
    sections = [*_failures(results), _table(results), "\n".join(_reasons(results)), summary]
    return "\n\n".join(filter(None, sections))


def _failures(results: Sequence[Result]) -> Iterator[str]:
    # One fault tends to fail a case in all its variants and dtypes, and listing those would bury the next fault.
    families: defaultdict[tuple[str, str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.outcome is Outcome.FAILED:
            case = result.check.case
            families[case.op, case.name.partition("/")[0], _column(result.check)].append(result)
    for (check, _, detail), *others in list(families.values())[:_FAILURES_SHOWN]:
        title = f"FAILED {check.case.op} {check.case.name} on {_column(check)}, {check.dtype}"
        more = f" (and {len(others)} more of this case)" if others else ""
        yield f"{title}{more}\n{indent(detail, '  ')}\n  rerun: {_rerun_command(check)}"
    if len(families) > _FAILURES_SHOWN:
        yield f"... and {len(families) - _FAILURES_SHOWN} more failing cases, which the filters can single out"


def _rerun_command(check: Check) -> str:
    return " ".join(["unifops conform", *(f"--{label} {value}" for label, value in check.labels.items())])


def _table(results: Sequence[Result]) -> str:
    cells: defaultdict[tuple[str, str], Counter[Outcome]] = defaultdict(Counter)
    for check, outcome, _ in results:
        cells[check.case.op, _column(check)][outcome] += 1
    ops, columns = (dict.fromkeys(labels) for labels in zip(*cells, strict=True))
    rows = [["passed/checks", *columns], *([op, *(_cell(cells[op, column]) for column in columns)] for op in ops)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(counts: Counter[Outcome]) -> str:
    if not counts:
        return "-"
    return f"{counts[Outcome.PASSED]}/{counts.total()}{' FAILED' if counts[Outcome.FAILED] else ''}"


def _reasons(results: Sequence[Result]) -> Iterator[str]:
    reasons = Counter(
        f"{outcome.value} on {_column(check)}: {detail}"
        for check, outcome, detail in results
        if outcome in (Outcome.DECLINED, Outcome.UNAVAILABLE)
    )
    return (f"{count:5} {reason}" for reason, count in reasons.items())


def _column(check: Check) -> str:
    return f"{check.subject.framework.name}/{check.subject.implementation}"
