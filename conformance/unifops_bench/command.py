"""Time each op beside its installed peers."""

import argparse
from pathlib import Path

from unifops.options import at_least, names
from unifops.threads import MAX_THREADS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to time (by default, the workloads that have a speed target)").add_argument
    add("filters", nargs="*", metavar="TEXT", help="only workloads whose names contain one of these")
    add("--sweep", action="store_true", help="many shapes, dtypes, layouts and paddings, with the worst ratio first")
    add("--shape", action="append", default=[], help="one of your own, such as 'delta time=64 dtype=bfloat16'")
    add("--list", action="store_true", help="show the workloads and every op's parameters, and time nothing")

    add, count = parser.add_argument_group("how").add_argument, at_least(1, at_most=MAX_THREADS)
    add("--framework", type=names, metavar="NAMES", help="only these and their peers, such as numpy,torch,onnx")
    add("--peer", type=names, default=("",), metavar="TEXTS", help="only peers whose names contain one of these")
    add("--implementation", metavar="NAME", help="force one of ours, such as reference")
    add("--device", default="cpu", metavar="NAME", help="a GPU to time the Triton kernels on, such as cuda or cuda:1")
    add("--graph", action="store_true", help="on a GPU, capture each call in a CUDA graph and time its replays")
    add("--ggml", type=Path, metavar="FOLDER", help="add llama.cpp as a peer, from the folder with its libggml-cpu")
    add("--executorch", action="store_true", help="also lower the delta rule to ExecuTorch, beside its own operator")
    add("--threads", type=count, metavar="N", help="for every contender (all cores)")
    add("--rounds", type=count, metavar="N", help="turns per contender (7, or 3 in a sweep)")

    add = parser.add_argument_group("files to write").add_argument
    add("--json", type=Path, metavar="FILE", help="every measurement, with the processor, versions and command")
    add("--markdown", type=Path, metavar="FILE", help="tables of the results")
    add("--chart", type=Path, metavar="FILE.svg", help="a bar chart of the ratios")


def run(arguments: argparse.Namespace) -> int:
    """Return 2 for bad arguments, 1 if unifops failed or disagreed with itself, and 0 however slow it was."""
    # Imported late: every `unifops` command loads this module to build its help.
    from unifops_bench.session import run

    return run(arguments)
