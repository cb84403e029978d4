"""What it takes to stay right in a forked child."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from threading import RLock

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in Linux's process flags


def _register(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def hold_across_fork(lock: "RLock") -> "RLock":
    """Make a fork wait for `lock`, so that no child inherits it held by a thread that the child lacks."""
    # The child's thread has the identity of the one that forked, and so may release.
    _register(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def in_every_child(action: Callable[[], object]) -> None:
    _register(after_in_child=action)


def born_by_fork() -> bool:
    """Whether this process is a forked child, even if the fork came before unifops was imported."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
