"""The functions of the array API that the reference uses, on `Symbol`s."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unifops.sizes import value_of
from unifops.symbolic.symbol import Graph, Symbol, broadcast_shapes


def _elementwise(function: str) -> Callable[..., Symbol]:
    return lambda self, x, *others: x.apply(function, x, *others)


def _reduction(function: str) -> Callable[..., Symbol]:
    def reduce(self: "Namespace", x: Symbol, axis: Any = None, keepdims: bool = False) -> Symbol:
        axes = [int(each) % x.ndim for each in np.atleast_1d(range(x.ndim) if axis is None else axis)]
        shape = [1 if at in axes else size for at, size in enumerate(x.shape) if keepdims or at not in axes]
        return x.derived(x.graph.reduce(function, x, axes, keepdims), shape)

    return reduce


class Namespace:
    bool, int8, uint8, int32, int64, float32, float64 = "bool", "int8", "uint8", "int32", "int64", "float32", "float64"

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    abs, exp, log, sqrt, tanh, cos, sin = map(_elementwise, ("abs", "exp", "log", "sqrt", "tanh", "cos", "sin"))
    floor, round, maximum, minimum, divide = map(_elementwise, ("floor", "round", "maximum", "minimum", "divide"))
    bitwise_and, logistic = _elementwise("bitwise_and"), _elementwise("sigmoid")
    logical_and = bitwise_and
    sum, max = _reduction("sum"), _reduction("max")

    def asarray(self, values: Any, device: None = None) -> Symbol:
        if isinstance(values := value_of(values), Symbol):
            return values
        values = np.asarray(values)
        return Symbol(self._graph, self._graph.constant(values), values.dtype.name, values.shape, values)

    def full(self, shape: Sequence[Any], fill: float, dtype: str, device: None = None) -> Symbol:
        return self.broadcast_to(self.asarray(np.array(fill, dtype)), shape)

    def zeros(self, shape: Sequence[Any], dtype: str, device: None = None) -> Symbol:
        return self.full(shape, 0, dtype)

    def full_like(self, x: Symbol, fill: float) -> Symbol:
        return self.full(x.shape, fill, x.dtype)

    def zeros_like(self, x: Symbol) -> Symbol:
        return self.full_like(x, 0)

    def ones_like(self, x: Symbol) -> Symbol:
        return self.full_like(x, 1)

    def arange(self, count: Any, device: None = None) -> Symbol:
        return Symbol(self._graph, self._graph.arange(self.asarray(count)), "int64", (count,))

    def astype(self, x: Symbol, dtype: str) -> Symbol:
        return x.astype(dtype)

    def reshape(self, x: Symbol, shape: Sequence[Any]) -> Symbol:
        return x.reshape(shape)

    def broadcast_to(self, x: Symbol, shape: Sequence[Any]) -> Symbol:
        return x if tuple(shape) == x.shape else x.derived(self._graph.broadcast(x, shape), shape)

    def moveaxis(self, x: Symbol, source: int, destination: int) -> Symbol:
        order = list(range(x.ndim))
        order.insert(destination % x.ndim, order.pop(source))
        return x.transpose(order)

    def concat(self, parts: Sequence[Symbol], axis: int = 0) -> Symbol:
        axis %= parts[0].ndim
        shape = list(broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in parts)))
        shape[axis] = sum(x.shape[axis] for x in parts)
        return parts[0].derived(self._graph.concat(parts, axis), shape)

    def stack(self, parts: Sequence[Symbol], axis: int = 0) -> Symbol:
        axis %= parts[0].ndim + 1
        return self.concat([x.reshape((*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)

    def unstack(self, x: Symbol, axis: int = 0) -> list[Symbol]:
        return [x[(*[slice(None)] * (axis % x.ndim), index)] for index in range(x.shape[axis])]

    def take(self, x: Symbol, indices: Symbol, axis: int) -> Symbol:
        return x.derived(self._graph.take(x, indices, axis), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def where(self, condition: Symbol, chosen: Any, otherwise: Any) -> Symbol:
        a, b = condition.matched(chosen, otherwise)
        if a.dtype == "bool":
            return condition & a | ~condition & b  # type: ignore[no-any-return]
        return a.derived(
            self._graph.apply("where", condition, a, b), broadcast_shapes(a.shape, b.shape, condition.shape)
        )

    def clip(self, x: Symbol, low: Any, high: Any) -> Symbol:
        x = x if low is None else x.apply("maximum", x, low)
        return x if high is None else x.apply("minimum", x, high)

    def all(self, x: Symbol, axis: int, keepdims: Any) -> Any:
        return Namespace.sum(self, (~x).astype("int32"), axis, keepdims) == 0

    def isfinite(self, x: Symbol) -> Any:
        return abs(x) < math.inf

    def isnan(self, x: Symbol) -> Symbol:
        return x != x

    def signbit(self, x: Symbol) -> Any:
        return (x < 0) | (1 / x < 0)

    def log2(self, x: Symbol) -> Any:
        return x.apply("log", x) / math.log(2)

    def tril(self, x: Symbol) -> Symbol:
        return self.where(self.asarray(np.tri(*x.shape[-2:], dtype=bool)), x, 0.0)

    def cumulative_sum(self, x: Symbol, axis: int = 0, include_initial: Any = False) -> Symbol:
        if include_initial:
            x = self.concat((self.zeros((1,), x.dtype), x))
        return x.derived(self._graph.cumulative_sum(x, axis % x.ndim))

    def argsort(self, x: Symbol, stable: Any = True) -> Symbol:
        return x.derived(self._graph.argsort(x.astype("int64")), dtype="int64")
