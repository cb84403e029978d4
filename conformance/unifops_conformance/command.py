"""Check every implementation of every op against a float64 oracle."""

import argparse
import sys

_FILTERS = {
    "op": "gated_delta",
    "framework": "numpy,torch",
    "implementation": "cpu",
    "dtype": "bfloat16",
    "case": "padding/mask or 'ollama*'",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for label, example in _FILTERS.items():
        parser.add_argument(
            f"--{label}",
            type=lambda names: names.split(","),
            action="extend",
            metavar="NAMES",
            help=f"run only these, such as {example}",
        )


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if something passed and nothing failed, 2 if a filter matched nothing, and 1 otherwise."""
    # Imported late: every `unifops` command loads this module to build its help.
    from . import runner
    from .report import report

    try:
        checks = runner.select(**{label: names for label in _FILTERS if (names := getattr(arguments, label))})
    except LookupError as error:
        print(f"unifops conform: {error}", file=sys.stderr)
        return 2
    results = []
    for done, check in enumerate(checks):
        _show_progress(f"{done}/{len(checks)}  {' '.join(check.labels.values())}")
        results.append(runner.run(check))
    _show_progress("")
    print(report(results))
    outcomes = {result.outcome for result in results}
    return 0 if runner.Outcome.PASSED in outcomes and runner.Outcome.FAILED not in outcomes else 1


def _show_progress(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{line:79.79}\r", end="", file=sys.stderr, flush=True)
