"""Lets a donated cache grow in place when its lengths are on a device.

The host then knows only that they are at most the capacity, so each call must add `time` slots. To add them without a
copy, the arrays that the caller gets are the leading slots of longer ones, which are remembered here.
"""

import weakref

from unifops.arguments import Past
from unifops.plugin import Array, Call

_wholes: dict[int, Array] = {}


def grown(capacity: int, needed: int) -> int:
    return max(needed, capacity + capacity // 2 + 16)


def with_spare_slots(call: Call, past: Past) -> Past:
    """`past`, with its whole arrays if they have room for the call, and otherwise with a capacity that will."""
    keys, values = _whole(call, past.keys), _whole(call, past.values)
    if keys.shape[2] == values.shape[2] >= past.capacity:
        return past._replace(keys=keys, values=values, capacity=keys.shape[2])
    return past._replace(capacity=grown(keys.shape[2], past.capacity))


def leading_slots(whole: Array, count: int) -> Array:
    part = whole[:, :, :count, :]
    if part is not whole:
        _wholes[id(part)] = whole
        weakref.finalize(part, _wholes.pop, id(part), None)
    return part


def _whole(call: Call, part: Array) -> Array:
    whole, lender = _wholes.get(id(part)), call.framework.triton
    assert lender is not None
    # An array can be pointed at other memory while it stays the same object.
    still = whole is not None and lender.buffer(whole[:, :, : part.shape[2], :]) == lender.buffer(part)
    return whole if still else part
