"""A kernel's arguments, as the run of 8-byte words that its signature in `unifops.cpu.kernels` reads back."""

import struct
from typing import Any, NamedTuple

import numpy as np

from unifops.buffers import Buffer, numpy_address, numpy_buffer
from unifops.padding import Tokens
from unifops.plugin import DTYPES, Array, HostArray, HostBridge

MAX_RANK = 4


def _item_size(dtype: str) -> int:
    return {"bfloat16": 2}.get(dtype) or (1 if dtype.startswith("float8") else np.dtype(dtype).itemsize)


ITEM_SIZE_BITS = 0xF
KINDS = {dtype: (index + 1) << 4 | _item_size(dtype) for index, dtype in enumerate(DTYPES)}
"""A kernel's name for each dtype, with the item size in its low bits. An array that was not given has kind 0."""

_TENSOR = [struct.Struct("3q" + f"{rank}q{8 * (MAX_RANK - rank)}x" * 2).pack for rank in range(MAX_RANK + 1)]
_ABSENT = _TENSOR[0](0, 0, 0)
_INTEGER, _NUMBER, _TOKENS = struct.Struct("q").pack, struct.Struct("d").pack, struct.Struct("6q").pack


class View(NamedTuple):
    """The memory of `base`, under another shape and strides."""

    base: Array
    buffer: Buffer


class Table(NamedTuple):
    """Values that follow from a call's options and indices, and never from its data.

    If it `advances`, it has one int64 per sequence, which rises one for one with the cache's length.
    """

    values: HostArray | None
    advances: bool = False


def _tensor(buffer: Buffer) -> bytes:
    address, dtype, shape, strides, unit = buffer
    return _TENSOR[len(shape)](address, KINDS[dtype], unit, *shape, *strides)


def words(host: HostBridge, value: Any) -> bytes:
    """One argument, which must outlive the result. None is an absent array, and an array's first word its address."""
    kind = type(value)
    if value is None:
        return _ABSENT
    if kind is int or kind is bool:
        return _INTEGER(value)
    if kind is float:
        return _NUMBER(value)
    if kind is Table:
        return _ABSENT if value.values is None else _tensor(numpy_buffer(value.values))
    if kind is Tokens:
        order, starts = (0, 0) if value.starts is None else map(numpy_address, value[4:6])
        return _TOKENS(*value[:4], order, starts)
    return _tensor(value.buffer if kind is View else host.buffer(value))
