"""Convert a safetensors model folder to block-scaled FP8, or back to bfloat16."""

import argparse
import re
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unifops.files import FileError
from unifops.options import at_least
from unifops.text import printable

# The rest is imported late: every `unifops` command loads this module to build its help.

_MOST_LISTED = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", type=Path, help="a folder with config.json and safetensors files")
    parser.add_argument("target", metavar="DST", type=Path, help="a new or empty folder")
    parser.add_argument("--to", required=True, choices=("fp8", "bf16"))
    narrowing = parser.add_argument_group("with --to fp8")
    narrowing.add_argument("--block", type=at_least(1), metavar="N", help="a scale per N x N weights (default: 128)")
    narrowing.add_argument("--pow2", action="store_true", help="round the scales up to powers of two (UE8M0)")
    narrowing.add_argument(
        "--keep", action="append", default=[], metavar="NAME", help="leave these wide too, as in layers.0 or 'q_*'"
    )
    parser.set_defaults(refuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    """Return 2, having written nothing, if the model cannot be read, converted or written."""
    from tqdm import tqdm

    from unifops.checkpoints.conversion import carry_out, plan_bf16, plan_fp8
    from unifops.checkpoints.folder import Checkpoint

    if arguments.to == "bf16" and (arguments.block or arguments.pow2 or arguments.keep):
        arguments.refuse("--block, --pow2 and --keep go with --to fp8; --to bf16 reads the blocks from config.json")
    try:
        source = Checkpoint(arguments.source)
        if arguments.to == "fp8":
            plan = plan_fp8(source, arguments.block or 128, arguments.pow2, arguments.keep)
        else:
            plan = plan_bf16(source)
        with _tidy_termination():
            errors, size, left_behind = carry_out(plan, source, arguments.target)
    except FileError as error:
        print(printable(f"unifops convert: {error}"), file=sys.stderr)
        return 2
    sizes = sum(tensor.layout.nbytes for tensor in source.tensors.values()), size
    before, after = (tqdm.format_sizeof(each, "B") for each in sizes)
    worst = max(errors, key=errors.__getitem__)
    lines = [
        *_list_wide(plan.wide),
        *([f"not copied: {', '.join(left_behind)}"] if left_behind else []),
        f"converted {len(errors)} weights to {arguments.to}: {before} became {after}",
        f"worst error: {errors[worst]:.2%} (relative RMS) in {worst}",
        f"wrote {arguments.target}",
    ]
    print(*map(printable, lines), sep="\n")
    return 0


def _list_wide(wide: dict[str, str]) -> Iterator[str]:
    for reason in sorted({*wide.values()}):
        names = sorted(name for name in wide if wide[name] == reason)
        yield f"left wide ({reason}):"
        alike = defaultdict(list)
        for name in names:
            alike[re.sub(r"\b\d+\b", "*", name) if len(names) > _MOST_LISTED else name].append(name)
        for pattern, members in alike.items():
            yield f"  {pattern} ({len(members)} tensors)" if members[1:] else f"  {members[0]}"


@contextmanager
def _tidy_termination() -> Iterator[None]:
    """Let `kill` unwind as Ctrl-C does, so that the draft is removed."""
    if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
