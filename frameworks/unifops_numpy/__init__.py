"""The NumPy plugin. ml_dtypes supplies bfloat16 and the float8 dtypes."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from unifops.buffers import numpy_address, numpy_buffer, writable_beside
from unifops.plugin import DTYPES, Array, Call, Framework, HostArray, HostBridge, namespace

CARRIERS = {"bfloat16": "int16", **{name: "uint8" for name in DTYPES if name.startswith("float8")}}
"""The dtypes that NumPy itself lacks, and the integers of the same size as which they cross to other frameworks."""

_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14  # elements


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in CARRIERS:
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name, and takes half a second)
    return np.dtype(name)


class _Dtypes(Mapping[str, np.dtype[Any]]):
    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in DTYPES:
            raise KeyError(name)
        return numpy_dtype(name)

    def __contains__(self, name: object) -> bool:
        return name in DTYPES

    def __iter__(self) -> Iterator[str]:
        return iter(DTYPES)

    def __len__(self) -> int:
        return len(DTYPES)


class _Names(dict[np.dtype[Any], str]):
    """Filled as dtypes are met, so that only those who use ml_dtypes wait for it."""

    def __missing__(self, dtype: np.dtype[Any]) -> str:
        if not (isinstance(dtype, np.dtype) and dtype.name in DTYPES and dtype == numpy_dtype(dtype.name)):
            raise KeyError(dtype)
        return self.setdefault(dtype, dtype.name)

    def get(self, dtype: Any, default: Any = None) -> Any:
        try:
            return self[dtype]
        except KeyError:
            return default


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
    """NumPy aligns to 16 bytes, which would split every 64-byte access across two cache lines."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -numpy_address(memory) % _CACHE_LINE)


def _overwritable(array: HostArray, *others: HostArray) -> bool:
    return array.flags.writeable and writable_beside(numpy_buffer(array), map(numpy_buffer, others))


class NumPyHost(HostBridge):
    buffer = staticmethod(numpy_buffer)
    layout: Any = attrgetter("dtype", "shape", "strides", "flags.writeable")
    address = staticmethod(numpy_address)

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], HostArray]:
        return partial(np.empty if math.prod(shape) < _WORTH_ALIGNING else aligned_empty, shape, numpy_dtype(dtype))

    def mode(self) -> Hashable:
        return ()

    def reclaim(self, donated: HostArray) -> HostArray | None:
        return donated if donated.flags.writeable else None


class NumPy(Framework):
    name = "numpy"
    version = np.__version__
    xp = namespace(np, overwritable=_overwritable)
    dtypes = _Dtypes()
    host = NumPyHost()

    def __init__(self) -> None:
        self.dtype_names = _Names()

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
