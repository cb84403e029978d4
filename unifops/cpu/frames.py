"""A kernel's arguments, as the run of 8-byte words that its signature in `unifops.cpu.kernels` reads back."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from unifops.padding import Tokens
from unifops.plugin import DTYPES, Buffer, HostBridge, numpy_buffer

MAX_RANK = 4


def _item_size(dtype: str) -> int:
    return {"bfloat16": 2}.get(dtype) or (1 if dtype.startswith("float8") else np.dtype(dtype).itemsize)


ITEM_SIZE_BITS = 0xF
KINDS = {dtype: (index + 1) << 4 | _item_size(dtype) for index, dtype in enumerate(DTYPES)}
"""A kernel's name for each dtype, with the item size in its low bits. An array that was not given has kind 0."""

_TENSOR = [struct.Struct("3q" + f"{rank}q{8 * (MAX_RANK - rank)}x" * 2).pack for rank in range(MAX_RANK + 1)]
_ABSENT = _TENSOR[0](0, 0, 0)
_INTEGER, _NUMBER, _TOKENS = struct.Struct("q").pack, struct.Struct("d").pack, struct.Struct("6q").pack


def tensor(buffer: Buffer) -> bytes:
    address, dtype, shape, strides, unit = buffer
    return _TENSOR[len(shape)](address, KINDS[dtype], unit, *shape, *strides)


def pack(host: HostBridge, arguments: Iterable[Any]) -> bytes:
    """Pack arrays, None for an absent array, numbers, `Tokens` and ready bytes. The arrays must outlive the result."""
    words = []
    for value in arguments:
        kind = type(value)
        if value is None:
            words.append(_ABSENT)
        elif kind is int or kind is bool:
            words.append(_INTEGER(value))
        elif kind is float:
            words.append(_NUMBER(value))
        elif kind is bytes:
            words.append(value)
        elif kind is Tokens:
            order, starts = (0, 0) if value.starts is None else (numpy_buffer(each)[0] for each in value[4:])
            words.append(_TOKENS(*value[:4], order, starts))
        else:
            words.append(tensor(numpy_buffer(value) if kind is np.ndarray else host.buffer(value)))
    return b"".join(words)
