"""The one way in which a kernel starts, and what it is handed."""

import functools
import importlib
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from unifops.cuda.memory import bridge, on_device
from unifops.forking import hold_across_fork
from unifops.padding import Tokens
from unifops.plugin import GPU, Array, Call

A100, H200 = GPU(80, 108, 163 << 10), GPU(90, 132, 227 << 10)


class View(NamedTuple):
    """An array as a kernel gets it. Strides count elements, and Triton makes a constant of any that is 1."""

    data: Array
    strides: tuple[int, ...]


class TokenView(NamedTuple):
    """`Tokens` as a kernel gets them. `order` is None if no row has padding before a token."""

    time: int
    order: Array | None
    starts: Array | None
    packed: int | None
    """The number of sequences, if they are packed."""


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Recording(NamedTuple):
    gpu: GPU
    launches: list[Launch]


recording: ContextVar[Recording | None] = ContextVar("unifops.cuda.recording", default=None)
_interpreter = hold_across_fork(threading.RLock())  # it keeps the running program's index in a global


@contextmanager
def recorded(target: GPU) -> Iterator[list[Launch]]:
    """Collect the launches that `target` would get, and run none. Arrays may then be on a device with no memory."""
    launches: list[Launch] = []
    token = recording.set(Recording(target, launches))
    try:
        yield launches
    finally:
        recording.reset(token)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def gpu(call: Call) -> GPU:
    """What to choose tiles for. The interpreter takes the paths that an H200 would."""
    if (active := recording.get()) is not None:
        return active.gpu
    return H200 if call.device == "cpu" else bridge(call).gpu(call.like)


def power_of_two(size: int, least: int = 1) -> int:
    """The smallest one that holds `size`. A side of a `dot` must be at least 16."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def splits(call: Call, programs: int, most: int) -> int:
    """Among how many to share out each program's sum, so that a decode step has work for every multiprocessor."""
    return max(min(2 * gpu(call).processors // max(programs, 1), most), 1)


def typical_time(tokens: Tokens) -> int:
    """A sequence's length, as far as shapes tell."""
    return tiles(tokens.time, max(tokens.sequences, 1)) if tokens.packed else tokens.time


def tile_count(tokens: Tokens, size: int) -> int:
    """Enough tiles of `size` tokens for every sequence, whatever their lengths. `tile_of` places each."""
    if tokens.packed:
        return tokens.time // size + tokens.sequences if tokens.sequences else 0
    return tokens.batch * tiles(tokens.time, size)


def view_of(call: Call, array: Array) -> View:
    """For an array within a record, where `launch` does not look."""
    return View(array, bridge(call).buffer(array)[3])


def views_of(call: Call, *arrays: Array | None) -> list[Any]:
    return [None if each is None else view_of(call, each) for each in arrays]


def token_view(call: Call, tokens: Tokens) -> TokenView:
    """Make it once for all of a call's launches, since it uploads padding that is on the host."""
    order = None if tokens.trailing or tokens.order is None else on_device(call, tokens.order)
    starts = None if tokens.starts is None else on_device(call, tokens.starts)
    return TokenView(tokens.time, order, starts, tokens.sequences if tokens.packed else None)


@functools.cache
def kernel_named(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"unifops.cuda.kernels.{module}"), function)


def launch(call: Call, kernel: str, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run `unifops.cuda.kernels.<kernel>` on the call's device, unless the grid is empty.

    Arrays among `arguments` become `View`s. `options` are the kernel's constants, `num_warps` and `num_stages`.
    Only the grid's first axis may be longer than 65,535.
    """
    if 0 in grid:
        return
    owns = call.framework.owns
    arguments = tuple(view_of(call, each) if owns(type(each)) else each for each in arguments)
    options.setdefault("enable_fp_fusion", True)  # Triton's own default depends on its version
    options["enable_reflect_ftz"] = False  # or division would flush subnormals
    if (active := recording.get()) is not None:
        active.launches.append(Launch(kernel, grid, arguments, options))
    elif interpreting():
        with _interpreter, np.errstate(all="ignore"), _unchecked():
            kernel_named(kernel)[grid](*arguments, **options)
    else:
        with bridge(call).selected(call.like):
            kernel_named(kernel)[grid](*arguments, **options)


def _unchecked() -> AbstractContextManager[object]:
    """The interpreter spends a third of its time on checks for integer overflow, whose answers it throws away."""
    from dataclasses import replace
    from unittest.mock import patch

    from triton.runtime.interpreter import interpreter_builder as builder

    return patch.object(builder, "options", replace(builder.options, sanitize_overflow=False))
