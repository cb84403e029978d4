"""Where a kernel's results go: into new arrays, or into donated ones when that is safe."""

import ctypes
import math
import mmap
import operator

from unifops.cpu.frames import ITEM_SIZE_BITS, KINDS
from unifops.plugin import Array, Buffer, Call, HostBridge

_HUGE_PAGE = 1 << 21
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def bridge(call: Call) -> HostBridge:
    host = call.framework.host
    assert host is not None
    return host


def empty(call: Call, shape: tuple[int, ...], dtype: str) -> Array:
    host = bridge(call)
    array = host.empty(call.like, shape, dtype)
    size = math.prod(shape) * (KINDS[dtype] & ITEM_SIZE_BITS)
    if size >= 2 * _HUGE_PAGE and _madvise:
        # Faulting fresh memory in by small pages takes longer than most kernels do.
        address = host.buffer(array)[0]
        skipped = -address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    return array


def reusable(host: HostBridge, donated: Array, *inputs: Array | None) -> bool:
    """Whether `donated` can be written without changing its other elements, or the inputs, by the way."""
    if not host.writable(donated):
        return False
    buffer = host.buffer(donated)
    if _overlaps_itself(buffer):
        return False
    start, end = _extent(buffer)
    for array in inputs:
        if array is not None:
            first, last = _extent(host.buffer(array))
            if first < end and start < last:
                return False
    return True


def _overlaps_itself(buffer: Buffer) -> bool:
    _, dtype, shape, strides, unit = buffer
    reach = KINDS[dtype] & ITEM_SIZE_BITS
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1:
            if stride * unit < reach:
                return True
            reach += stride * unit * (size - 1)
    return False


def _extent(buffer: Buffer) -> tuple[int, int]:
    address, dtype, shape, strides, unit = buffer
    end = address + (KINDS[dtype] & ITEM_SIZE_BITS)
    if min(strides) >= 0:
        return address, end + unit * (sum(map(operator.mul, shape, strides)) - sum(strides))
    spans = [unit * stride * (size - 1) for size, stride in zip(shape, strides, strict=True)]
    return address + sum(min(span, 0) for span in spans), end + sum(max(span, 0) for span in spans)
