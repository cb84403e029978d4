"""The NumPy plugin. ml_dtypes supplies bfloat16 and the float8 dtypes."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np

from unifops.plugin import DTYPES, Array, Framework, HostArray, HostBridge, numpy_address, numpy_buffer

_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in DTYPES}
_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14  # elements


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """NumPy aligns to 16 bytes, which would split every 64-byte access across two cache lines."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -numpy_address(memory) % _CACHE_LINE)


class _Host(HostBridge):
    buffer = staticmethod(numpy_buffer)
    layout: Any = attrgetter("dtype", "shape", "strides", "flags.writeable")
    address = staticmethod(numpy_address)

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], HostArray]:
        return partial(np.empty if math.prod(shape) < _WORTH_ALIGNING else _aligned, shape, _DTYPES[dtype])

    def mode(self) -> Hashable:
        return ()

    def writable(self, array: HostArray) -> bool:
        return array.flags.writeable


class NumPy(Framework):
    name = "numpy"
    version = np.__version__
    xp = np
    dtypes = _DTYPES
    host = _Host()

    def owns(self, cls: type) -> bool:
        # These subclasses change what the values or the operators mean.
        return issubclass(cls, np.ndarray) and not (issubclass(cls, np.matrix) or hasattr(cls, "mask"))

    def describe(self, arrays: Sequence[Array]) -> tuple[str, bool, bool]:
        return "cpu", False, False

    def from_numpy(self, array: HostArray, device: Any = None) -> HostArray:
        return array

    def to_numpy(self, array: HostArray) -> HostArray:
        return array

    def full_precision(self, like: HostArray) -> AbstractContextManager[object]:
        return np.errstate(all="ignore")
