"""The memory that a kernel gets: views of its inputs, and for results new arrays, or donated ones when that is safe."""

import ctypes
import math
import mmap
from collections.abc import Callable

from unifops.buffers import writable_beside
from unifops.cpu.frames import ITEM_SIZE_BITS, KINDS, View
from unifops.cpu.tape import recording
from unifops.plugin import Array, Call, HostBridge

_HUGE_PAGE = 1 << 21
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def bridge(call: Call) -> HostBridge:
    host = call.framework.host
    assert host is not None
    return host


def empty(call: Call, shape: tuple[int, ...], dtype: str) -> Array:
    array = allocator(bridge(call), shape, dtype)()
    if tape := recording.get():
        tape.allocations.append(array)
    return array


def allocator(host: HostBridge, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
    allocate, size, advise = host.allocator(shape, dtype), math.prod(shape) * (KINDS[dtype] & ITEM_SIZE_BITS), _madvise
    if size < 2 * _HUGE_PAGE or advise is None:
        return allocate

    def on_huge_pages() -> Array:
        """Faulting fresh memory in by small pages takes longer than most kernels do."""
        address = host.address(array := allocate())
        skipped = -address % mmap.PAGESIZE
        advise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
        return array

    return on_huge_pages


def reclaimed(host: HostBridge, donated: Array | None, *inputs: Array | None) -> Array | None:
    """What was donated, ready to be written, unless that would change its other elements or the inputs too."""
    if donated is None or any(each is donated for each in inputs) or (donated := host.reclaim(donated)) is None:
        return None
    if not writable_beside(host.buffer(donated), (host.buffer(each) for each in inputs if each is not None)):
        return None
    if tape := recording.get():
        tape.donations.append(donated)
    return donated


def merged(call: Call, array: Array, kept: int) -> View:
    """`array` with all but its last `kept` axes as one. It is copied only if those do not step evenly."""
    address, dtype, shape, strides, unit = bridge(call).buffer(array)
    count, step = 1, 0
    for size, stride in zip(shape[-kept - 1 :: -1], strides[-kept - 1 :: -1], strict=True):
        if size > 1 and count > 1 and stride != count * step:
            return merged(call, call.framework.xp.reshape(array, (math.prod(shape[:-kept]), *shape[-kept:])), kept)
        count, step = count * size, stride if count == 1 else step
    return View(array, (address, dtype, (count, *shape[-kept:]), (step, *strides[-kept:]), unit))
