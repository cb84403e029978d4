"""Gets a call past dynamo, which reads the Python of a strict export. torch then traces what dynamo wrote down."""

from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import unifops


def unread(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args = args[1:] if args and args[0] is unifops.KVCache else args  # that of a class method
    return _call(function.__name__, [*map(_packed, args)], {name: _packed(each) for name, each in kwargs.items()})


def _packed(value: Any) -> tuple[str, Any]:
    """Dynamo's graph holds tensors, literals and plain containers."""
    if isinstance(value, unifops.Rope):
        return "Rope.from_json", [value.json]
    if isinstance(value, unifops.KVCache | unifops.RopeTable):
        return "KVCache" if isinstance(value, unifops.KVCache) else "RopeTable", [*map(_plain, value)]
    return "", _plain(value)


def _plain(value: Any) -> Any:
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else [*value] if isinstance(value, range) else value


def _unpacked(maker: str, value: Any) -> Any:
    return attrgetter(maker)(unifops)(*value) if maker else value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    mode = detect_fake_mode()
    # Dynamo makes the call once for its shapes, and would wonder where the sizes made within it had gone.
    with (
        mode.shape_env.ignore_fresh_unbacked_symbols()
        if mode and mode.shape_env and not get_proxy_mode()
        else nullcontext()
    ):
        named = {key: _unpacked(*each) for key, each in kwargs.items()}
        function = getattr(unifops, name, None) or getattr(unifops.KVCache, name)
        return function(*(_unpacked(*each) for each in args), **named)
