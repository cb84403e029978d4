"""Adds a framework."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import toyarray
from unifops.buffers import Buffer, numpy_buffer
from unifops.plugin import INTEGERS, Framework, HostArray, HostBridge


class ToyHost(HostBridge):
    def buffer(self, array: toyarray.Array) -> Buffer:
        return numpy_buffer(array.values)  # address, dtype name, shape, strides, bytes per unit of stride

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], toyarray.Array]:
        return lambda: toyarray.Array(np.empty(shape, dtype))


class Toy(Framework):
    name = "toy"
    version = "1.0"
    xp = toyarray
    dtypes = {name: np.dtype(name) for name in ("float32", "float16", "float64", "bool", *INTEGERS)}  # noqa: RUF012
    host = ToyHost()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, toyarray.Array)

    def describe(self, arrays: Sequence[toyarray.Array]) -> tuple[str, bool, bool]:
        return "cpu", False, False  # the device, whether gradients are needed, whether values are traced

    def from_numpy(self, array: HostArray, device: Any = None) -> toyarray.Array:
        return toyarray.Array(array)

    def to_numpy(self, array: toyarray.Array) -> HostArray:
        return array.values
