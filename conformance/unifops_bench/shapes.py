"""Reads a workload from text, such as "delta time=64 key_dim=96 dtype=bfloat16"."""

import re
from dataclasses import Field, fields
from typing import Any, get_args

from unifops.checks import either
from unifops.threads import MAX_THREADS
from unifops_bench.machine import memory_bytes
from unifops_bench.workloads import KINDS, Block, Workload

_LARGEST = {"threads": MAX_THREADS, "layers": 256}
_LARGEST_SIZE = 1 << 20
_MOST_FLOPS = 1e14  # minutes for each call
_COPIES = 8  # every contender has its own inputs, and some widen them


def parse(text: str) -> Workload:
    """Raises ValueError. Of a parameter given twice, the later value holds."""
    op, *words = text.lower().split() or [""]
    if op not in KINDS:
        raise ValueError(f"a shape must start with {either(KINDS)}, got {op!r}")
    known, given = {each.name: each for each in fields(KINDS[op])}, {}
    for word in words:
        name, _, value = word.partition("=")
        if name not in known:
            raise ValueError(f"{op} takes NAME=VALUE for {either(known)}, got {word!r}")
        given[name] = _value(op, known[name], value)
    workload = KINDS[op](**given)
    if problem := workload.problem():
        raise ValueError(f"{op}: {problem}")
    return workload


def _value(op: str, field: Field[Any], text: str) -> Any:
    if field.type is int:
        least, most = 0 if field.default == 0 else 1, _LARGEST.get(field.name, _LARGEST_SIZE)
        if re.fullmatch("[0-9]{1,9}", text) and least <= int(text) <= most:
            return int(text)
        expected = f"an integer from {least} to {most}"
    elif field.type is Block:
        if sides := re.fullmatch("(all|[1-9][0-9]{0,8})x(all|[1-9][0-9]{0,8})", text):
            return Block(*(None if side == "all" else int(side) for side in sides.groups()))
        expected = "like 1x128, 128x128 or 1xall"
    else:
        choices = {str(each).lower(): each for each in get_args(field.type) or (True, False)}
        if text in choices:
            return choices[text]
        expected = either(choices)
    raise ValueError(f"{op}: {field.name} must be {expected}, got {text!r}")


def too_large(workload: Workload) -> str | None:
    needed, flops = _COPIES * workload.layers * workload.allocated(), workload.layers * workload.flops()
    if needed > memory_bytes():
        return f"needs about {needed / 1e9:,.0f} GB with its peers, and there are {memory_bytes() / 1e9:.0f}"
    return f"takes {flops:.0e} operations a call, and the most is {_MOST_FLOPS:.0e}" if flops > _MOST_FLOPS else None


def defaults() -> str:
    """Every op, with its parameters."""
    return "\n".join(
        " ".join([op, *(f"{each.name}={each.default}".lower() for each in fields(kind))]) for op, kind in KINDS.items()
    )
