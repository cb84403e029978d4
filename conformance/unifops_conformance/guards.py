"""Arrays that lie against a page which may be neither read nor written."""

import ctypes
import mmap

import numpy as np

from .oracle import Array
from .subject import UnavailableError

EDGES = ("end", "start")


def guarded(x: Array, edge: str) -> Array:
    """A contiguous copy of ``x``, such that touching the byte past that edge of it ends the process."""
    if not hasattr(mmap, "PROT_READ"):
        raise UnavailableError("cannot protect pages on this system")
    inside = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * mmap.PAGESIZE), np.uint8)
    for band in (0, mmap.PAGESIZE + inside):
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + band), ctypes.c_size_t(mmap.PAGESIZE), 0):
            raise OSError("mprotect failed")
    copy: Array = np.ndarray(x.shape, x.dtype, memory, mmap.PAGESIZE + (inside - x.nbytes if edge == "end" else 0))
    copy[...] = x
    return copy
