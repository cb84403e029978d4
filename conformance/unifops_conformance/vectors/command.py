"""Write the cases as files for a port in any language, and check its outputs."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from unifops.files import FileError, require_vacant
from unifops.options import names
from unifops.text import printable

from ..filters import add_filters, chosen_filters, narrow

# The rest is imported late: every `unifops` command loads this module to build its help.

Item = TypeVar("Item")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="action")
    write = actions.add_parser("write", help=_write.__doc__, description=_write.__doc__)
    write.add_argument("folder", metavar="DIR", type=Path, help="a new or empty folder")
    check = actions.add_parser("check", help=_check.__doc__, description=_check.__doc__)
    check.add_argument("folder", metavar="DIR", type=Path, help="the folder of vectors")
    check.add_argument("outputs", metavar="OUTPUTS", type=Path, help="a folder with a NAME.safetensors for each vector")
    for action, function in ((write, _write), (check, _check)):
        add_filters(action, ("op", "dtype", "case"))
        action.set_defaults(action=function)
    check.add_argument("--name", type=names, action="extend", metavar="NAMES", help="only the vectors of these names")
    check.add_argument("--json", action="store_true", help="print the totals and every failure as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Return 1 for wrong or missing outputs, and 2 for bad usage or vectors that cannot be read or written."""
    try:
        return int(arguments.action(arguments))
    except (FileError, LookupError) as error:
        print(printable(f"unifops vectors: {error}"), file=sys.stderr)
        return 2


def _write(arguments: argparse.Namespace) -> int:
    """Write each call's inputs and expected outputs as safetensors, with a JSON manifest."""
    from .recording import record, select_sources, write

    filters = chosen_filters(arguments)
    require_vacant(arguments.folder)
    recordings = [each for source in _progress(select_sources(filters), "case") for each in record(source)]
    narrow([each.vector for each in recordings], filters)  # a filter may have chosen only calls that are left out
    size = write(arguments.folder, recordings)
    print(f"wrote {len(recordings)} vectors ({size / 1e6:.1f} MB) to {arguments.folder}")
    return 0


def _check(arguments: argparse.Namespace) -> int:
    """Judge a port's outputs, and name the mix-up that explains wrong ones."""
    from .checking import check
    from .manifest import read_manifest
    from .report import Report

    filters = {**chosen_filters(arguments), **({"name": arguments.name} if arguments.name else {})}
    vectors = narrow(read_manifest(arguments.folder), filters)
    verdicts = list(check(arguments.folder, _progress(vectors, "vector"), arguments.outputs))
    report = Report(arguments.folder, arguments.outputs, verdicts)
    print(report.as_json() if arguments.json else report.as_text())
    return 1 if report.failures else 0


def _progress(items: list[Item], unit: str) -> Iterable[Item]:
    from tqdm import tqdm

    shown: Iterable[Item] = tqdm(items, unit=unit, leave=False, disable=None)
    return shown
