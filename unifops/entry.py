"""The way into a public function, at which the framework of its arrays may step in."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import ParamSpec, TypeVar

from unifops.registry import framework_of, imported_frameworks

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _needs_rewriting(mode: object) -> bool:
    imported_frameworks()  # now, while the rewriter is not watching
    return False


# `paddle.jit.to_static` would rewrite our Python, and break it, before any plugin could object. This is the mark that
# `paddle.jit.marker.unified` leaves.
_MARKS = {"___jit_transform_options___": SimpleNamespace(need_transform=_needs_rewriting)}


def through_framework(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for value in (*args, *kwargs.values()):
            framework = framework_of(value[0] if isinstance(value, tuple) and value else value)
            if framework is not None:
                result: Result = framework.enter(function, args, kwargs)
                return result
        return function(*args, **kwargs)

    vars(call).update(_MARKS)
    return call
