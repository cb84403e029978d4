"""Paddle, where it departs from the array API."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from unifops.plugin import namespace

ARRAYS = Tensor, paddle.pir.Value
_UNSUPPORTED = paddle.bfloat16, paddle.float16  # by most CPU kernels


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdims=False: function(x, axis=axis, keepdim=keepdims)


def _asarray(x: Any, device: Any = None) -> Tensor:
    return x if isinstance(x, ARRAYS) else paddle.to_tensor(x, place=device)


def _where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    """Paddle would make numbers float64."""
    dtype = next((each.dtype for each in (chosen, otherwise) if isinstance(each, ARRAYS)), paddle.float32)
    a, b = (each if isinstance(each, ARRAYS) else paddle.full([], each, dtype) for each in (chosen, otherwise))
    if a.dtype in _UNSUPPORTED:
        return _where(condition, a.astype("float32"), b.astype("float32")).astype(a.dtype)
    return paddle.where(condition, a, b)


def _astype(x: Tensor, dtype: Any) -> Tensor:
    if dtype == paddle.float16 and x.dtype == paddle.float32:  # it turns numbers near 1e-25 into ones near 1e-5
        still = x.detach()
        x = paddle.where(still.abs() < 1e-20, still * paddle.zeros_like(still) - (still - x), x)
    return paddle.cast(x, dtype)


def _exp(x: Tensor) -> Tensor:
    """Paddle's never falls to 0."""
    return _where(x < math.log(paddle.finfo(x.dtype).tiny), 0.0, paddle.exp(x))


def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    if x.dtype in _UNSUPPORTED:
        return _take(x.astype("float32"), indices, axis).astype(x.dtype)
    return paddle.gather(x, indices, axis)


def _concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    if parts[0].dtype in _UNSUPPORTED:  # it has a kernel, but its gradient has none
        return _concat([each.astype("float32") for each in parts], axis).astype(parts[0].dtype)
    return paddle.concat(parts, axis)


def _cumulative_sum(x: Tensor, axis: int = 0, include_initial: bool = False) -> Tensor:
    return paddle.cumsum(paddle.concat([x.new_zeros([1]), x]) if include_initial else x, axis)


def _reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return paddle.reshape(x, list(shape))


xp = namespace(
    paddle,
    all=_reduction(paddle.all),
    argsort=lambda x, stable=True: paddle.argsort(x.astype("int64"), stable=True),
    asarray=_asarray,
    astype=_astype,
    bitwise_and=lambda x, bits: x & paddle.full([], bits, x.dtype),
    concat=_concat,
    cumulative_sum=_cumulative_sum,
    exp=_exp,
    max=_reduction(paddle.amax),
    reshape=_reshape,
    signbit=lambda x: x.view(paddle.int32) < 0,
    sum=_reduction(paddle.sum),
    take=_take,
    unstack=lambda x, axis=0: paddle.unbind(x, axis),
    where=_where,
)
