"""The memory that a kernel gets. Nothing here waits for the device."""

import math

import numpy as np

from unifops.buffers import writable_beside
from unifops.checks import Indices, on_host
from unifops.plugin import Array, Call, HostArray, TritonBridge
from unifops.reference.constants import constant


def bridge(call: Call) -> TritonBridge:
    lender = call.framework.triton
    assert lender is not None
    return lender


def empty(call: Call, shape: tuple[int, ...], dtype: str) -> Array:
    framework = call.framework
    return framework.xp.empty(shape, dtype=framework.dtypes[dtype], device=framework.device(call.like))


def zeros(call: Call, shape: tuple[int, ...], dtype: str) -> Array:
    framework = call.framework
    return framework.xp.zeros(shape, dtype=framework.dtypes[dtype], device=framework.device(call.like))


def unchanged(call: Call, state: Array | None, donated: bool, shape: tuple[int, ...], dtype: str) -> Array:
    """The state after no tokens."""
    if state is None:
        return zeros(call, shape, dtype)
    return state if donated else call.framework.xp.astype(state, state.dtype, copy=True)


def table(call: Call, values: HostArray) -> Array:
    """A small constant, uploaded once."""
    return constant(call.framework, values, call.framework.device(call.like), call.like)


def on_device(call: Call, values: Indices) -> Array:
    """Indices, which may be on the host, as an array beside the call's others."""
    if not on_host(values):
        return values
    return call.framework.from_numpy(np.ascontiguousarray(values), call.framework.device(call.like))


def merged(call: Call, array: Array, kept: int) -> Array:
    """`array` with all but its last `kept` axes as one. It is copied only if those do not step evenly."""
    return call.framework.xp.reshape(array, (math.prod(array.shape[:-kept]), *array.shape[-kept:]))


def in_vectors(call: Call, array: Array) -> bool:
    """Whether Triton can load 16 bytes at a time. If not, each element takes registers for an address of its own."""
    address, _, shape, strides, _ = bridge(call).buffer(array)
    runs = [size if stride == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return 1 in strides and not any(each % 16 for each in (address, *runs))


def reclaimed(call: Call, donated: Array | None, *inputs: Array | None) -> Array | None:
    """What was donated, ready to be written, unless that would change its other elements or the inputs too."""
    lender = bridge(call)
    others = (lender.buffer(each) for each in inputs if each is not None)
    if donated is None or not writable_beside(lender.buffer(donated), others):
        return None
    return lender.reclaim(donated)
