"""Raw memory: how a bridge describes it, and helpers to find it."""

import ctypes
import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Buffer: TypeAlias = tuple[int, str, tuple[int, ...], tuple[int, ...], int]
"""Host memory: its address, dtype name, shape, strides, and the bytes that one unit of stride stands for."""

_DATA_POINTER = object.__basicsize__
_read_pointer = ctypes.c_size_t.from_address
_numpy_names: dict[np.dtype[Any], str] = {}


def numpy_address(array: NDArray[Any]) -> int:
    """Read from where NumPy's ABI keeps it. `array.ctypes.data` takes ten times as long."""
    return _read_pointer(id(array) + _DATA_POINTER).value


class _PyBuffer(ctypes.Structure):
    _fields_ = ("address", ctypes.c_size_t), ("rest", ctypes.c_size_t * 10)


def buffer_address(exporter: object) -> int:
    """The address of an object with the buffer protocol, whatever its strides and format."""
    view, strided = _PyBuffer(), 0x18
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(exporter), ctypes.byref(view), strided)
    address: int = view.address
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(view))
    return address


def numpy_buffer(array: NDArray[Any]) -> Buffer:
    """`HostBridge.buffer` for a NumPy array, and so for any framework that can give a NumPy view."""
    dtype = array.dtype
    name = _numpy_names.get(dtype) or _numpy_names.setdefault(dtype, dtype.name)
    return numpy_address(array), name, array.shape, array.strides, 1


def extent(buffer: Buffer) -> tuple[int, int]:
    """The first address of a buffer, and the one past its last."""
    low, high, _ = _reach(*buffer[1:])
    return buffer[0] + low, buffer[0] + high


def writable_beside(buffer: Buffer, others: Iterable[Buffer]) -> bool:
    """Whether writing an element of `buffer` is sure to change neither its other elements nor `others`."""
    low, high = extent(buffer)
    return not (_reach(*buffer[1:])[2] or any(start < high and low < end for start, end in map(extent, others)))


@functools.lru_cache(256)
def _reach(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], unit: int) -> tuple[int, int, bool]:
    """How far a layout reaches below and above its address, and whether its elements may share memory."""
    bits = re.search(r"\d+", dtype)
    low, high, overlaps = 0, int(bits[0]) // 8 if bits else 1, False
    for stride, size in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        if size > 1:
            overlaps = overlaps or abs(stride * unit) < high - low
            span = stride * unit * (size - 1)
            low, high = low + min(span, 0), high + max(span, 0)
    return low, high, overlaps


class OpenMP(NamedTuple):
    """The addresses of `GOMP_parallel` and `omp_get_thread_num`."""

    parallel: int
    thread_number: int

    @classmethod
    def linked_by(cls, library: str) -> "OpenMP | None":
        functions = [getattr(ctypes.CDLL(library), name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
        addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions if function]
        return cls(*addresses) if len(addresses) == 2 else None
