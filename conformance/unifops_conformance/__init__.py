"""Checks implementations of the ops against an independent float64 oracle and the contract's laws."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters import Function, Layer
    from .report import Report, conform
    from .runner import Outcome, select

__all__ = ["Function", "Layer", "Outcome", "Report", "conform", "select"]

_HOMES = {"Function": "adapters", "Layer": "adapters", "Report": "report", "conform": "report"}


def __getattr__(name: str) -> Any:
    """Import on first use, since every `unifops` command loads this package to build its help."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES.get(name, 'runner')}", __name__), name)
