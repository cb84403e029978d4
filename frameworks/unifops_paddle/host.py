"""Lends Paddle's CPU tensors to the kernels."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
import paddle

from unifops.buffers import Buffer
from unifops.plugin import DTYPES, HostBridge
from unifops_numpy import CARRIERS

# Its uint16 is bfloat16 by another name, and few of its ops take the wider unsigned integers.
_LACKING = "uint16", "uint32", "uint64", "float8_e8m0fnu"
PADDLE_DTYPES = {name: getattr(paddle, name) for name in DTYPES if name not in _LACKING}
_ELEMENTS = {dtype: (name, np.dtype(CARRIERS.get(name, name)).itemsize) for name, dtype in PADDLE_DTYPES.items()}


class PaddleHost(HostBridge):
    def address(self, array: paddle.Tensor) -> int:
        return int(array.data_ptr())

    def buffer(self, array: paddle.Tensor) -> Buffer:
        address = array.data_ptr()
        if not address and 0 not in array.shape:
            raise ValueError(f"unifops: a tensor of shape {tuple(array.shape)} must have memory, got none")
        name, size = _ELEMENTS[array.dtype]
        return address, name, tuple(array.shape), tuple(array.strides), size

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], paddle.Tensor]:
        return partial(paddle.empty, list(shape), PADDLE_DTYPES[dtype], device=paddle.CPUPlace())

    def mode(self) -> Hashable:
        return paddle.is_grad_enabled() if paddle.in_dynamic_mode() else None

    def layout(self, array: paddle.Tensor) -> tuple[Hashable, ...] | None:
        if isinstance(array, paddle.Tensor) and array.is_dense() and array.place.is_cpu_place():
            return array.dtype, array.stop_gradient, *array.shape, *array.strides
        return None

    def reclaim(self, donated: paddle.Tensor) -> paddle.Tensor | None:
        if not donated.stop_gradient:
            return None
        donated._bump_inplace_version()  # a backward pass that saved it must raise
        return donated
