"""Check every implementation of every op against a float64 oracle and the contract's laws."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from .filters import add_filters, chosen_filters, names

if TYPE_CHECKING:
    from .runner import Check, Result

_DEEP_EXAMPLES = 100
_MOST_DEFAULT_JOBS = 8  # each holds every framework in memory
_EXPORTS = {"json": "every result", "junit": "every result as JUnit XML", "markdown": "a table of what is supported"}


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        return int(text)

    return integer


def _choices(text: str) -> tuple[int, ...]:
    return tuple(map(int, names(text)))


def _writable(text: str) -> Path:
    """Checked now, so that a long run is not lost to a typing error."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filters(parser)
    add = parser.add_argument
    listed = {"type": names, "action": "extend", "default": [], "metavar": "NAMES"}
    add("--require", **listed, help="fail unless something passes on each of these frameworks or implementations")  # type: ignore[arg-type]
    add("--subject", action="append", metavar="MODULE:NAME", help="check this Function or Layer, or a list of them")
    add("--deep", action="store_true", help=f"sample nothing, and search with {_DEEP_EXAMPLES} examples")
    add("--examples", type=_at_least(1), metavar="N", help="calls that Hypothesis tries for each op and dtype")
    add("--seed", type=_at_least(0), default=0, metavar="N", help="draw other inputs")
    add("--choices", type=_choices, default=(), metavar="N,N", help="repeat the example that a failure names")
    add(
        "--jobs",
        type=_at_least(0),
        metavar="N",
        help="processes to run checks in, or 0 for this one; default: one per core",
    )
    add("--timeout", type=_at_least(1), default=600, metavar="SECONDS", help="for one check (600)")
    for kind, content in _EXPORTS.items():
        add(f"--{kind}", type=_writable, metavar="FILE", help=f"write {content}")


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if something passed and nothing failed, 2 if a filter matched nothing, 130 if interrupted, or else 1."""
    # Imported late: every `unifops` command loads this module to build its help.
    from . import discovery, exports, runner
    from .report import Report
    from .trial import Effort

    filters = chosen_filters(arguments)
    examples = arguments.examples or (_DEEP_EXAMPLES if arguments.deep else Effort.examples)
    effort, frameworks = Effort(examples, arguments.seed, arguments.choices), filters.get("framework", ())
    missing = {} if arguments.subject else discovery.installed(frameworks).missing
    try:
        adapters = [(each, place) for place in arguments.subject or () for each in discovery.subjects_at(place)]
        checks = runner.matrix(adapters or [(each, None) for each in runner.bindings(frameworks)], effort, filters)
    except LookupError as error:
        reasons = (f"{module} {why}" for module, why in missing.items())
        print(f"unifops conform: {error}", *reasons, sep="\n  ", file=sys.stderr)
        return 2

    offered = {name for check in checks for name in (check.subject.framework.name, check.subject.implementation)}
    if absent := [name for name in arguments.require if name not in offered]:
        report = Report([], discovery.installed().missing, required=absent)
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
