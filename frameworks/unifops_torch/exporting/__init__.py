"""The ops under `torch.export`, where each becomes torch's standard operators, for any batch and time.

The modules here are imported late, since they load much of torch's compiler.
"""

from collections.abc import Callable
from typing import Any

import torch


def exported(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from unifops_torch.exporting.strict import unread

        return unread(function, args, kwargs)
    from unifops_torch.exporting.tracing import traced

    return traced(function, args, kwargs)
