"""Check every implementation of every op against a float64 oracle and the contract's laws."""

import argparse
import sys
from collections import Counter
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from .filters import add_filters, chosen_filters

if TYPE_CHECKING:
    from .runner import Check, Result

_DEEP_EXAMPLES = 100
_MOST_DEFAULT_JOBS = 8  # each holds every framework in memory
_EXPORTS = {"json": "every result", "junit": "every result as JUnit XML", "markdown": "a table of what is supported"}


def _choices(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from unifops.options import at_least, names, writable

    add_filters(parser)
    add = parser.add_argument
    listed = {"type": names, "action": "extend", "default": [], "metavar": "NAMES"}
    add("--require", **listed, help="fail unless something passes on each of these frameworks or implementations")  # type: ignore[arg-type]
    add("--subject", action="append", metavar="MODULE:NAME", help="check this Function or Layer, or a list of them")
    add("--device", default="cpu", metavar="NAME", help="where the arrays are, such as cuda or cuda:1 (cpu)")
    add("--deep", action="store_true", help=f"sample nothing, and search with {_DEEP_EXAMPLES} examples")
    add("--examples", type=at_least(1), metavar="N", help="calls that Hypothesis tries for each op and dtype")
    add("--seed", type=at_least(0), default=0, metavar="N", help="draw other inputs")
    add("--choices", type=_choices, default=(), metavar="N,N", help="repeat the example that a failure names")
    add(
        "--jobs",
        type=at_least(0),
        metavar="N",
        help="processes to run checks in, or 0 for this one; default: one per core",
    )
    add("--timeout", type=at_least(1), default=600, metavar="SECONDS", help="for one check (600)")
    for kind, content in _EXPORTS.items():
        add(f"--{kind}", type=writable, metavar="FILE", help=f"write {content}")


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if something passed and nothing failed, 2 if a filter matched nothing, 130 if interrupted, or else 1."""
    # Imported late: every `unifops` command loads this module to build its help.
    from unifops.registry import entry_points

    from . import discovery, exports, runner
    from .report import Report
    from .trial import Effort

    filters = chosen_filters(arguments)
    examples = arguments.examples or (_DEEP_EXAMPLES if arguments.deep else Effort.examples)
    effort, device = Effort(examples, arguments.seed, arguments.choices), arguments.device
    wanted = list(filters.get("framework", ()))
    if wanted:  # a required plugin is loaded too, to learn what ails it
        wanted += (name for name in arguments.require if name in entry_points("frameworks"))
    frameworks, missing = ({}, {}) if arguments.subject else discovery.installed(wanted)
    bound, unable = runner.bindings(frameworks.values(), device)
    try:
        adapters = [(each.on(device), at) for at in arguments.subject or () for each in discovery.subjects_at(at)]
        if not (adapters or bound):
            raise LookupError(f"nothing can run on --device {device}")
        checks = runner.matrix(adapters or [(each, None) for each in bound], effort, filters)
    except LookupError as error:
        reasons = (f"{name} {why}" for name, why in (missing | unable).items())
        print(f"unifops conform: {error}", *reasons, sep="\n  ", file=sys.stderr)
        return 2

    offered = {name for check in checks for name in (check.subject.framework.name, check.subject.implementation)}
    if absent := [name for name in arguments.require if name not in offered]:
        report = Report([], missing | unable, required=absent)
    else:
        kept = checks if arguments.deep or "case" in filters else runner.sampled(checks, effort.seed)
        left_out = Counter(str(check.subject) for check in checks) - Counter(str(check.subject) for check in kept)
        results = _results(kept, arguments.jobs, arguments.timeout)
        report = Report(results, missing, left_out, arguments.require, unreached=len(kept) - len(results))

    print(report)
    for kind in _EXPORTS:
        if path := getattr(arguments, kind):
            path.write_text(getattr(exports, f"as_{kind}")(report), encoding="utf-8")
    return 130 if report.unreached else int(not report.ok)


def _results(checks: list["Check"], jobs: int | None, patience: int) -> list["Result"]:
    """All of them, or those that came before Ctrl-C."""
    from tqdm import tqdm

    import unifops

    from .runner import Outcome
    from .workers import run_in_workers

    jobs = min(unifops.get_num_threads(), _MOST_DEFAULT_JOBS) if jobs is None else jobs
    running = run_in_workers(checks, min(jobs, len(checks)), patience) if jobs else (check.run() for check in checks)
    results, failed, interval = [], 0, 0.1 if sys.stderr.isatty() else 15  # in a log, every update stays
    progress = tqdm(running, total=len(checks), unit="check", leave=False, mininterval=interval, delay=interval)
    with suppress(KeyboardInterrupt), closing(running), progress:
        for result in progress:
            results.append(result)
            failed += result.outcome is Outcome.FAILED
            progress.set_postfix_str(f"{result.check.subject}, {failed} failed", refresh=False)
    return results
