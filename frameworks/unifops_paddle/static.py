"""Builds an op into a static program, whose shapes may hold -1."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.tensor.manipulation import tensor_array_to_tensor

from unifops.plugin import HostArray
from unifops.sizes import Size, value_of
from unifops.symbolic import Graph, Symbol
from unifops_paddle.host import PADDLE_DTYPES
from unifops_paddle.namespace import xp

_RENAMED = {"less": "less_than", "negative": "neg"}


def _sizes(sizes: Sequence[Any]) -> list[Any]:
    return [value_of(size).raw if isinstance(size, Size) else size for size in sizes]


class PaddleGraph(Graph):
    """A `raw` is a `paddle.pir.Value`."""

    unrolls = True

    def constant(self, values: HostArray) -> Any:
        if not values.size:
            return paddle.zeros(values.shape, values.dtype)
        if values.dtype.kind == "f" and (unknown := np.isnan(values)).any():  # a saved program with NaN cannot load
            return self.constant(np.where(unknown, 0, values)) / self.constant(np.asarray(~unknown, values.dtype))
        if values.dtype.kind == "f" and np.signbit(values[values == 0]).any():  # a program stores -0 as 0
            return paddle.assign(abs(values)) * paddle.assign(np.copysign(1, values, dtype=values.dtype))
        if values.ndim:
            return paddle.assign(values)
        return paddle.full([], values.item(), values.dtype.name)

    def size(self, x: Symbol, axis: int) -> Any:
        return paddle.shape(x.raw)[axis]

    def apply(self, function: str, *operands: Symbol) -> Any:
        if function == "where" and operands[1].dtype == "float32" and len({each.shape for each in operands}) == 1:
            return paddle._C_ops.where(*(each.raw for each in operands))  # its wrapper adds zeros, and so loses -0
        namespace = xp if function in ("where", "exp") else paddle
        return getattr(namespace, _RENAMED.get(function, function))(*(each.raw for each in operands))

    def cast(self, x: Symbol, dtype: str) -> Any:
        if dtype == "float8_e4m3fn":  # NaN would saturate, while this overflows to NaN
            return paddle.cast(paddle._C_ops.where(paddle.isnan(x.raw), paddle.full_like(x.raw, 470), x.raw), dtype)
        return xp.astype(x.raw, PADDLE_DTYPES[dtype])

    def stop_gradient(self, x: Symbol) -> Any:
        return x.raw.detach()

    def reshape(self, x: Symbol, shape: Sequence[Any]) -> Any:
        return paddle.reshape(x.raw, _sizes(shape))

    def broadcast(self, x: Symbol, shape: Sequence[Any]) -> Any:
        return paddle.broadcast_to(x.raw, _sizes(shape))

    def arange(self, count: Symbol) -> Any:
        return paddle.arange(count.raw if count.values is None else int(count.values), dtype="int64")

    def transpose(self, x: Symbol, order: Sequence[int]) -> Any:
        return paddle.transpose(x.raw, list(order))

    def slice(self, x: Symbol, axis: int, start: Any, stop: Any, step: int) -> Any:
        if x.ndim > 6:  # more than its slices take
            return self.take(x, x.unifops_framework.xp.arange(-((start - stop) // step)) * step + start, axis)
        if step == 1:
            return paddle.slice(x.raw, [axis], _sizes([start]), _sizes([stop]))
        return paddle.strided_slice(x.raw, [axis], _sizes([start]), _sizes([stop]), [step])

    def take(self, x: Symbol, indices: Symbol, axis: int) -> Any:
        if 0 in indices.shape:
            return paddle.zeros(_sizes((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])), x.dtype)
        return xp.take(x.raw, indices.raw, axis)

    def concat(self, parts: Sequence[Symbol], axis: int) -> Any:
        return paddle.concat([each.raw for each in parts], axis)

    def reduce(self, function: str, x: Symbol, axes: Sequence[int], keepdims: bool) -> Any:
        return getattr(xp, function)(x.raw, axes, keepdims)

    def cumulative_sum(self, x: Symbol, axis: int) -> Any:
        return paddle.cumsum(x.raw, axis)

    def argsort(self, x: Symbol) -> Any:
        return xp.argsort(x.raw)

    def scan(self, step: Callable[..., Sequence[Symbol]], carry: Symbol, inputs: Sequence[Symbol]) -> Sequence[Any]:
        def body(index: Any, state: Any, *stacks: Any) -> list[Any]:
            state, *outputs = (each.raw for each in step(state, *(paddle.gather(x.raw, index) for x in inputs)))
            for output, stack in zip(outputs, stacks, strict=True):
                paddle.tensor.array_write(output, index, stack)
            return [index + 1, state, *stacks]

        # A trial step, whose results nothing uses, tells how many outputs there are.
        first, (count,) = paddle.full([], 0, "int64"), _sizes(inputs[0].shape[:1])
        _, *models = step(carry.raw, *(paddle.gather(x.raw, first) for x in inputs))
        start = [first, paddle.assign(carry.raw), *(paddle.tensor.create_array(each.dtype) for each in models)]
        for variable in start[1:]:
            variable.stop_gradient = False  # so that a backward pass raises, instead of silently skipping the loop
        _, last, *stacks = paddle.static.nn.while_loop(lambda index, *rest: index < count, body, start)
        return [last, *(tensor_array_to_tensor(each, 0, use_stack=True)[0] for each in stacks)]

    def branch(self, condition: Symbol, *branches: Callable[[], Sequence[Symbol]]) -> Sequence[Any]:
        """The general branch alone is right, and builds in half the time."""
        return [each.raw for each in branches[1]()]
