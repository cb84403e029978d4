"""What the operating system says about this machine."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

from unifops.cpu import target

_ASSUMED_CACHE, _ASSUMED_MEMORY = 64 << 20, 16 << 30


def processor() -> str:
    names = []
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else platform.machine()} ({target.CPU_NAME})"


def multiplies_bfloat16() -> bool:
    return any(map(target.has, ("avx512bf16", "amx-bf16", "bf16")))


def cache_bytes() -> int:
    """All the caches of the largest level."""
    levels: dict[str, dict[str, int]] = {}
    with suppress(OSError, ValueError):
        for folder in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*"):
            size, cores = ((folder / name).read_text().strip() for name in ("size", "shared_cpu_list"))
            levels.setdefault(folder.name, {})[cores] = 1024 * int(size.removesuffix("K"))
    return max((sum(each.values()) for each in levels.values()), default=_ASSUMED_CACHE)


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else _ASSUMED_MEMORY
