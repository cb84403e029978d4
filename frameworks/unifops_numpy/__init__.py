"""The NumPy plugin. ml_dtypes supplies bfloat16 and the float8 dtypes."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import ml_dtypes
import numpy as np

from unifops.buffers import numpy_address, numpy_buffer
from unifops.plugin import DTYPES, Array, Call, Framework, HostArray, HostBridge, namespace

_DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in DTYPES}
_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14  # elements


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """NumPy aligns to 16 bytes, which would split every 64-byte access across two cache lines."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -numpy_address(memory) % _CACHE_LINE)


def _overwritable(array: HostArray, *others: HostArray) -> bool:
    dense = array.transpose(np.argsort(array.strides)).flags.f_contiguous
    return array.flags.writeable and dense and not any(np.may_share_memory(array, other) for other in others)


class NumPyHost(HostBridge):
    buffer = staticmethod(numpy_buffer)
    layout: Any = attrgetter("dtype", "shape", "strides", "flags.writeable")
    address = staticmethod(numpy_address)

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], HostArray]:
        return partial(np.empty if math.prod(shape) < _WORTH_ALIGNING else aligned_empty, shape, _DTYPES[dtype])

    def mode(self) -> Hashable:
        return ()

    def reclaim(self, donated: HostArray) -> HostArray | None:
        return donated if donated.flags.writeable else None


class NumPy(Framework):
    name = "numpy"
    version = np.__version__
    xp = namespace(np, overwritable=_overwritable)
    dtypes = _DTYPES
    host = NumPyHost()

    def owns(self, cls: type) -> bool:
        # These subclasses change what the values or the operators mean.
        return issubclass(cls, np.ndarray) and not (issubclass(cls, np.matrix) or hasattr(cls, "mask"))

    def describe(self, arrays: Sequence[Array]) -> tuple[str, bool, bool]:
        return "cpu", False, False

    def from_numpy(self, array: HostArray, device: Any = None) -> HostArray:
        return array

    def to_numpy(self, array: HostArray) -> HostArray:
        return array

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return maths(call, arguments)
