"""MLX, where it departs from the array API. It has streams instead of devices."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from unifops.plugin import namespace


def _placeless(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return lambda *args, device=None, **kwargs: function(*args, **kwargs)


def _cumulative_sum(x: mx.array, axis: int = 0, include_initial: bool = False) -> mx.array:
    return mx.cumsum(mx.pad(x, (1, 0)) if include_initial else x, axis)


def _signbit(x: mx.array) -> Any:
    return x.view(mx.int32) < 0


# Its indices are 32 bits wide, and some are unsigned.
xp = namespace(
    mx,
    bool=mx.bool_,
    arange=_placeless(lambda count: mx.arange(count, dtype=mx.int64)),
    argsort=lambda x, stable=True: mx.argsort(x).astype(mx.int64),
    asarray=_placeless(mx.asarray),
    astype=lambda x, dtype: x.astype(dtype),
    concat=lambda parts, axis: mx.concatenate(list(parts), axis),
    cumulative_sum=_cumulative_sum,
    full=_placeless(mx.full),
    signbit=_signbit,
    stack=lambda parts, axis=0: mx.stack(list(parts), axis),
    zeros=_placeless(mx.zeros),
)
