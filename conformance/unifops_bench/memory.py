"""The memory that a call takes, as the operating system sees it."""

import ctypes
import re
import sys
from collections.abc import Callable
from pathlib import Path


def peak_bytes(run: Callable[[], object]) -> int | None:
    """How far resident memory rises during a call, its result included. None where that cannot be measured."""
    if sys.platform != "linux":
        return None
    if mlx := sys.modules.get("mlx.core"):
        mlx.clear_cache()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages, unseen
        Path("/proc/self/clear_refs").write_text("5")
        before = _high_water_mark()
    except (AttributeError, OSError):
        return None
    _result = run()
    return max(0, _high_water_mark() - before)


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
