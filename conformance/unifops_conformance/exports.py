"""A run's results as files: JSON for programs, JUnit XML for CI servers, and a support table for docs."""

import json
import re
from collections.abc import Sequence
from xml.etree import ElementTree

import unifops
from unifops.text import printable_lines

from .report import Report
from .runner import Outcome, Result

_MARKUP = re.compile(r"([\\`*<>\[\]|&])")
_SHORT = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float64": "f64"}


def as_json(report: Report) -> str:
    def record(result: Result) -> dict[str, object]:
        outcome, detail, law, _, seconds = result.verdict
        failure = {"law": law, "rerun": result.command()} if outcome is Outcome.FAILED else {}
        return {
            **result.check.labels,
            "device": result.check.subject.device,
            "outcome": outcome.value,
            "detail": detail,
            **failure,
            "seconds": round(seconds, 4),
        }

    frameworks = {result.check.subject.framework for result in report.results}
    totals = report.totals
    document = {
        "unifops": unifops.__version__,
        "ok": report.ok,
        "totals": {outcome.value: totals[outcome] for outcome in Outcome},
        "frameworks": dict(sorted((each.name, each.version) for each in frameworks)),
        "missing": report.missing,
        "required_in_vain": report.unmet,
        "left_out": report.left_out,
        "checks": [record(result) for result in report.results],
    }
    return json.dumps(document, indent=1) + "\n"


def as_junit(report: Report) -> str:
    """What did not run is skipped, with its reason."""
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name="unifops conform")

    def add(group: str, name: str, tag: str | None, message: str, text: str = "", seconds: float = 0) -> None:
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=name, time=f"{seconds:.3f}")
        if tag:
            ElementTree.SubElement(case, tag, message=message).text = text

    for result in report.results:
        check, (outcome, detail, law, _, seconds) = result
        names = f"{check.subject}.{check.case.op}", f"{check.case.name}[{check.dtype}]"
        if outcome is Outcome.FAILED:
            add(*names, "failure", law, result.complaint(), seconds)
        else:
            add(*names, None if outcome is Outcome.PASSED else "skipped", f"{outcome.value}: {detail}", "", seconds)
    for module, reason in report.missing.items():
        add("frameworks", module, "skipped", f"unavailable: {module} {reason}")
    for name in report.unmet:
        add("required", name, "failure", f"nothing passed on {name}")
    if report.unreached:
        add("run", "finished", "error", f"interrupted with {report.unreached} checks to go")
    for attribute, path in (("tests", "*"), ("failures", "*/failure"), ("skipped", "*/skipped"), ("errors", "*/error")):
        suite.set(attribute, str(len(suite.findall(path))))
    ElementTree.indent(suites)
    return printable_lines(ElementTree.tostring(suites, "unicode")) + "\n"


def as_markdown(report: Report) -> str:
    """For each subject and op, the dtypes in which something passed and nothing failed."""
    ops = report.ops
    rows = [["Passes in", *(f"`{op}`" for op in ops)], ["---"] * (len(ops) + 1)]
    for subject, by_op in report.cells().items():
        rows.append([_MARKUP.sub(r"\\\1", subject), *(support(by_op.get(op, ())) for op in ops)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def support(results: Sequence[Result]) -> str:
    if any(result.outcome is Outcome.FAILED for result in results):
        return "**fails**"
    computed = {result.check.dtype for result in results if result.outcome is Outcome.PASSED}
    return " ".join(short for dtype, short in _SHORT.items() if dtype in computed) or "-"
