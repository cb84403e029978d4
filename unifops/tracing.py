"""For code that a tracer of Python, such as `torch.compile`, cannot follow and need not."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Have the tracer call `function` itself, and keep the result, which must depend on the arguments alone.

    A tracer cannot call the methods of such a result. To get an object, return its key in a dict.
    """
    # The mark that `torch.compiler.assume_constant_result` leaves. It is needed before any plugin has loaded.
    vars(function)["_dynamo_marked_constant"] = True
    return function
