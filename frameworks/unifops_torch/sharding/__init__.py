"""The ops on DTensors."""

import sys
from collections.abc import Callable
from typing import Any


def is_sharded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and nothing is a DTensor until it is
    if module is None:
        return False
    for value in (*args, *kwargs.values()):
        for each in value if isinstance(value, tuple) else (value,):  # a cache or a table holds arrays
            if isinstance(each, module.DTensor):
                return True
    return False


def on_shards(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from unifops_torch.sharding.calls import run

    return run(function, args, kwargs)
