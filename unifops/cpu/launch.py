"""Runs a kernel on threads: the framework's OpenMP team if it has one, and otherwise our own helpers.

Numba's threading layers are never started. They kill forked children, abort under Python threads or overwrite
torch's thread count.
"""

import ctypes
import queue
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from unifops.cpu.frames import words
from unifops.cpu.loader import load
from unifops.cpu.tape import Launch, recording
from unifops.forking import born_by_fork, in_every_child
from unifops.plugin import HostBridge
from unifops.threads import thread_count

_NANOSECONDS_PER_THREAD = 8_000  # less work than this does not repay bringing in one more thread
_HEADER = struct.Struct("5q").pack


class _Helpers:
    """Threads that watch a board for jobs in native code, and go to sleep after a moment without one."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self._board = (ctypes.c_int64 * 8)()
        self.board = ctypes.addressof(self._board)
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._count = 0

    def wake(self, count: int) -> None:
        while self._count < count:
            try:
                threading.Thread(
                    target=self._help, args=(load("team.serve").run, self._count + 1), name="unifops", daemon=True
                ).start()
            except RuntimeError:  # no more threads may start; the caller does their share
                break
            self._count += 1
        for _ in range(count - self._calls.qsize()):
            self._calls.put(None)

    def _help(self, serve: Any, seat: int) -> None:
        frame = struct.pack("2q", self.board, seat)
        while True:
            self._calls.get()
            serve(frame)


_helpers = _Helpers()
_forked = born_by_fork()  # GNU OpenMP hangs in a forked child


def _after_fork() -> None:
    global _helpers, _forked
    _helpers, _forked = _Helpers(), True


in_every_child(_after_fork)


def launch(kernel: str, host: HostBridge, nanoseconds: int, *arguments: Any) -> None:
    """Run `module.function` of `unifops.cpu.kernels`. `nanoseconds` is a rough guess at one thread's time."""
    if tape := recording.get():
        tape.launches.append(Launch(kernel, nanoseconds, arguments))
    header, start = starter(kernel, host, nanoseconds)
    if start(b"".join([header, *[words(host, value) for value in arguments]])):
        raise out_of_memory(kernel)


def out_of_memory(kernel: str) -> MemoryError:
    return MemoryError(f"unifops: no memory for the working space of {kernel}")


def starter(kernel: str, host: HostBridge, nanoseconds: int) -> tuple[bytes, Callable[[bytes], int]]:
    """What goes before a kernel's arguments, and the function that runs it on both and says if memory ran out."""
    entry, start, threads = load(kernel).address, load("team.launch").run, nanoseconds // _NANOSECONDS_PER_THREAD
    return (b"", partial(_share, entry, start, host, threads)) if threads > 1 else (_HEADER(entry, 1, 0, 0, 0), start)


def _share(entry: int, start: Callable[[bytes], int], host: HostBridge, threads: int, frame: bytes) -> int:
    (theirs, openmp), helpers = host.threads(), _helpers
    available = thread_count(theirs)
    if openmp and 1 < available == theirs and not _forked:  # all of them, as OpenMP restarts its team for a new count
        return start(_HEADER(entry, available, *openmp, 0) + frame)
    if available == 1 or helpers.in_use.locked():  # another Python thread may have them
        return start(_HEADER(entry, 1, 0, 0, 0) + frame)
    with helpers.in_use:
        helpers.wake(min(threads, available) - 1)
        return start(_HEADER(entry, min(threads, available), 0, 0, helpers.board) + frame)
