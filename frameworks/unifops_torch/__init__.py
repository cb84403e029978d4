"""The torch plugin, and the tools that only torch has."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unifops_torch.framework import Torch

if TYPE_CHECKING:
    from unifops_torch.lowering import delegation as delegation
    from unifops_torch.lowering import to_executorch as to_executorch
    from unifops_torch.policies import apply_policy as apply_policy
    from unifops_torch.policies import remove_policy as remove_policy
    from unifops_torch.pretrained import from_pretrained as from_pretrained

__all__ = ["Torch"]

# Each name's module. They are imported on first use, since they need packages that the plugin does not.
_LAZY = {
    "apply_policy": "policies",
    "delegation": "lowering",
    "from_pretrained": "pretrained",
    "remove_policy": "policies",
    "to_executorch": "lowering",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
