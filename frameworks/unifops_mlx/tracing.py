"""What MLX's transformations are doing, which it has no functions to tell.

It marks the arrays that a transformation follows. But a nested one clears those marks when it ends, and evaluating an
unmarked array drops its graph. Either would silently zero an outer gradient, so no argument's mark is trusted here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import mlx.core as mx

Result = TypeVar("Result")


@functools.cache
def _marked() -> mx.array:
    """An array that keeps its mark, since no result depends on it."""
    escaped = []

    def identity(x: mx.array) -> mx.array:
        escaped.append(-x)
        mx.eval(escaped)
        return x

    mx.grad(identity)(mx.array(0.0))
    return escaped[0]


def is_transforming() -> bool:
    """Whether this is inside `grad`, `jvp`, `vmap` or `compile`. Outside them, MLX ignores marks."""
    return _refuses(mx.async_eval, [mx.stop_gradient(_marked())])


def lacks_values(arrays: Sequence[mx.array]) -> bool:
    """As under `vmap` and `compile`. Arrays that are only being differentiated have them."""
    return keeping_graphs(lambda: _refuses(mx.eval, list(arrays)))


def keeping_graphs(function: Callable[[], Result]) -> Result:
    """Call it from a custom backward pass, where MLX keeps the graph of all that is evaluated."""
    results, identity, zero = [], mx.custom_function(lambda x: x), [mx.array(0.0)]

    @identity.vjp
    def backward(x: mx.array, cotangent: mx.array, result: mx.array) -> mx.array:
        results.append(function())
        return cotangent

    mx.vjp(identity, zero, zero)
    return results[0]


def _refuses(evaluate: Callable[[list[mx.array]], None], arrays: list[mx.array]) -> bool:
    try:
        evaluate(arrays)
    except ValueError:
        return True
    return False
