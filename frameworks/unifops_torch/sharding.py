"""The ops on DTensors."""

import sys
from collections.abc import Callable
from typing import Any


def is_sharded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and nothing is a DTensor until it is
    return module is not None and any(isinstance(each, module.DTensor) for each in (*args, *kwargs.values()))


def on_shards(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
