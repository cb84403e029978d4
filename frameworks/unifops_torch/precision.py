"""Keeps torch from doing the reference's float32 sums in fewer bits."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

_MATMULS: dict[str, Any] = {"cpu": torch.backends.mkldnn.matmul, "cuda": torch.backends.cuda.matmul}  # type: ignore[attr-defined]


def without_autocast(device: str) -> AbstractContextManager[object]:
    casts = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if casts else nullcontext()


def exact_products(device: str) -> AbstractContextManager[object]:
    """Without the TF32 or bfloat16 that `torch.set_float32_matmul_precision` allows. A trace cannot hold that."""
    if torch.compiler.is_compiling() or device not in _MATMULS:
        return nullcontext()
    return _highest() if _MATMULS[device].fp32_precision in ("tf32", "bf16") else nullcontext()


@contextmanager
def _highest() -> Iterator[None]:
    """torch has this setting both as a whole and by backend, and raises if the two disagree."""
    overall, by_backend = "highest", [each.fp32_precision for each in _MATMULS.values()]
    with suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, before in zip(_MATMULS.values(), by_backend, strict=True):
            backend.fp32_precision = before
