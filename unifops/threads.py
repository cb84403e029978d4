"""How many threads the CPU kernels use."""

import functools
import os

from unifops.checks import Checker

MAX_THREADS = 1024


def _from_environment(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"{variable} must be an integer from 1 to {MAX_THREADS}, got {text!r}")
    return int(text)


_chosen: int | None = None


@functools.cache
def _defaults() -> tuple[int | None, int]:
    """The count that the environment imposes on every framework, and the count for one that has none of its own."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return _from_environment("UNIFOPS_NUM_THREADS"), _from_environment("NUMBA_NUM_THREADS") or min(cores, MAX_THREADS)


def thread_count(framework_count: int | None) -> int:
    imposed, fallback = _defaults()
    return _chosen or imposed or framework_count or fallback


def get_num_threads() -> int:
    """The most threads that a kernel uses. Unless a count is set, torch tensors follow torch's instead."""
    return thread_count(None)


def set_num_threads(count: int | None) -> None:
    """Set the kernels' thread count for the whole process, or restore the default with None.

    No framework's own setting changes.
    """
    global _chosen
    _chosen = None if count is None else Checker("set_num_threads").integer("count", count, 1, MAX_THREADS)
