"""The torch plugin, and `from_pretrained` for FP8 checkpoints."""

from typing import TYPE_CHECKING, Any

from unifops_torch.framework import Torch

if TYPE_CHECKING:
    from unifops_torch.pretrained import from_pretrained as from_pretrained

__all__ = ["Torch"]


def __getattr__(name: str) -> Any:
    if name != "from_pretrained":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from unifops_torch.pretrained import from_pretrained  # it needs transformers, which the plugin does not

    return from_pretrained
