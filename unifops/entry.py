"""The way into a public function, at which the framework of its arrays may step in."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from unifops.registry import framework_of

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def through_framework(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for value in (*args, *kwargs.values()):
            framework = framework_of(value[0] if isinstance(value, tuple) and value else value)
            if framework is not None:
                result: Result = framework.enter(function, args, kwargs)
                return result
        return function(*args, **kwargs)

    return call
