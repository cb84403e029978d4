"""Check every implementation of every op against a float64 oracle and the contract's laws."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from .filters import add_filters, chosen_filters, names, narrow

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
    """Return 0 if something passed and nothing failed, 2 if a filter matched nothing, and 1 otherwise."""
    # Imported late: every `unifops` command loads this module to build its help.
    from tqdm import tqdm

    import unifops

    from . import discovery, exports, runner
    from .report import Report
    from .trial import Effort
    from .workers import run_in_workers

    filters = chosen_filters(arguments)
    examples = arguments.examples or (_DEEP_EXAMPLES if arguments.deep else Effort.examples)
    effort, frameworks = Effort(examples, arguments.seed, arguments.choices), filters.get("framework", ())
    missing = {} if arguments.subject else discovery.installed(frameworks).missing
    try:
        found = [(each, place) for place in arguments.subject or () for each in discovery.subjects_at(place)]
        found = found or [(each, None) for each in runner.bindings(frameworks)]
        checks = narrow((check for each, place in found for check in runner.checks_of(each, effort, place)), filters)
    except LookupError as error:
        print(
            f"unifops conform: {error}",
            *(f"{module} {why}" for module, why in missing.items()),
            sep="\n  ",
            file=sys.stderr,
        )
        return 2

    offered = {name for check in checks for name in (check.subject.framework.name, check.subject.implementation)}
    if absent := [name for name in arguments.require if name not in offered]:
        report = Report([], missing, required=absent)
    else:
        kept = checks if arguments.deep or "case" in filters else runner.sampled(checks, effort.seed)
        left_out = Counter(str(check.subject) for check in checks) - Counter(str(check.subject) for check in kept)
        jobs = min(unifops.get_num_threads(), _MOST_DEFAULT_JOBS) if arguments.jobs is None else arguments.jobs
        running = run_in_workers(kept, min(jobs, len(kept)), arguments.timeout) if jobs else map(runner.Check.run, kept)
        results, failed = [], 0
        with tqdm(running, total=len(kept), unit="check", leave=False, mininterval=_progress_interval()) as progress:
            for result in progress:
                results.append(result)
                failed += result.outcome is runner.Outcome.FAILED
                progress.set_postfix_str(f"{result.check.subject}, {failed} failed", refresh=False)
        report = Report(results, missing, left_out, arguments.require)

    print(report)
    for kind in _EXPORTS:
        if path := getattr(arguments, kind):
            path.write_text(getattr(exports, f"as_{kind}")(report), encoding="utf-8")
    return int(not report.ok)


def _progress_interval() -> float:
    """In a log, every update stays."""
    return 0.1 if sys.stderr.isatty() else 15
