"""The ops under `torch.export`."""

from collections.abc import Callable
from typing import Any


def exported(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
