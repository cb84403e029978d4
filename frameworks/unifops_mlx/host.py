"""Lends MLX's arrays to the CPU kernels."""

import ctypes
import io
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from unifops.buffers import Buffer, buffer_address
from unifops.plugin import DTYPES, HostBridge
from unifops_numpy import numpy_dtype

MLX_DTYPES: dict[str, mx.Dtype] = {name: getattr(mx, name) for name in DTYPES if hasattr(mx, name)} | {"bool": mx.bool_}
_NAMES = {dtype: name for name, dtype in MLX_DTYPES.items()}
# In bytes. Each has MLX hand work to another thread, which takes as long as copying this many.
_WORTH_RECLAIMING, _WORTH_LOADING = 1 << 19, 1 << 21


class _Unwritten(io.BytesIO):
    """An .npy file whose reader leaves the data as it finds it.

    `mx.empty` writes zeros, on one thread and through small pages, which takes longer than most kernels do.
    """

    name = "unwritten.npy"

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__()
        np.lib.format.write_array_header_1_0(self, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        self._header = self.tell()
        self.seek(0)

    def readinto(self, buffer: Any) -> int:
        return super().readinto(buffer) if self.tell() < self._header else len(buffer)


class MlxHost(HostBridge):
    def buffer(self, array: mx.array) -> Buffer:
        strides = memoryview(array).strides  # type: ignore[arg-type]
        return buffer_address(array), _NAMES[array.dtype], array.shape, strides or (), 1

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Any]:
        element = numpy_dtype(dtype)
        if math.prod(shape) * element.itemsize >= _WORTH_LOADING:
            return lambda: mx.load(_Unwritten(shape, element), format="npy")
        return lambda: mx.array(np.empty(shape, element), dtype=MLX_DTYPES[dtype])

    def reclaim(self, donated: mx.array) -> mx.array | None:
        """Unevaluated arrays may still need these values. An assignment makes MLX copy them if any does."""
        if donated.nbytes < _WORTH_RECLAIMING:
            return None
        first = ctypes.string_at(buffer_address(donated), donated.itemsize)
        donated[(0,) * donated.ndim] = 0
        ctypes.memmove(buffer_address(donated), first, len(first))
        return donated
