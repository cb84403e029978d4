"""The namespace, device and dtypes of one call."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unifops.arguments import Scoring
from unifops.checks import Indices, on_host
from unifops.plugin import Array, Call, Framework
from unifops.rotary import RopeTable


def cast(xp: Any, array: Array, dtype: Any) -> Array:
    return array if array.dtype == dtype else xp.astype(array, dtype)


def take(xp: Any, array: Array, indices: Array) -> Array:
    """`array[indices]` along the first axis, for indices of any shape."""
    flat = xp.take(array, xp.reshape(indices, (math.prod(indices.shape),)), axis=0)
    return xp.reshape(flat, (*indices.shape, *array.shape[1:]))


def look_up(framework: Framework, table: np.ndarray[Any, Any], indices: Array) -> Array:
    xp = framework.xp
    return take(xp, framework.from_numpy(table, framework.device(indices)), cast(xp, indices, xp.int32))


def pad(framework: Framework, array: Array, axis: int, size: int, fill: float = 0) -> Array:
    """`array`, extended along `axis` to `size`."""
    shape = list(array.shape)
    shape[axis] = size - shape[axis]
    if not shape[axis]:
        return array
    filler = framework.xp.full(tuple(shape), fill, dtype=array.dtype, device=framework.device(array))
    return framework.xp.concat((array, filler), axis=axis)


def aligned(flags: Array, array: Array) -> Array:
    """`flags`, with trailing axes added so that it broadcasts against the leading axes of `array`."""
    return flags[(..., *[None] * (array.ndim - flags.ndim))]


class Natives(NamedTuple):
    """A framework's fused ops, for the reference to call in place of its own arithmetic.

    Attributes:
        turn: `(x, radians, interleaved)` rotates `(batch, time, heads, dim)` by `(batch or 1, time, dim / 2)`.
        rotate: `(x, table)` does that by a `RopeTable`.
        attend: `(q, k, v, mask, scoring)`, all with heads before time. `mask` is added to the scores, and leaves every
            query a key. Without one, the queries are the last keys, and `scoring` says which they see.
    """

    turn: Callable[[Array, Array, bool], Array] | None = None
    rotate: Callable[[Array, RopeTable], Array] | None = None
    attend: Callable[[Array, Array, Array, Array | None, Scoring], Array] | None = None


NO_NATIVES = Natives()


class Arrays:
    """Makes arrays beside the call's first argument. Sums are in `wide`: float32, or float64 for float64 input."""

    def __init__(self, call: Call, natives: Natives) -> None:
        self.natives = natives
        self.call, self.framework, self.xp = call, call.framework, call.framework.xp
        self.device = call.framework.device(call.like)
        self.wide = self.xp.float64 if call.dtype == "float64" else self.xp.float32

    def widen(self, array: Array) -> Array:
        return cast(self.xp, array, self.wide)

    def narrow(self, array: Array) -> Array:
        return cast(self.xp, array, self.call.like.dtype)

    def here(self, values: Indices) -> Array:
        """Values that may be on the host, as an array of the call."""
        return self.framework.from_numpy(values, self.device) if on_host(values) else values

    def arange(self, count: int) -> Array:
        return self.xp.arange(count, device=self.device)

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        return self.xp.full(shape, value, dtype=self.wide, device=self.device)

    def zeros_from(self, shape: tuple[int, ...], *sources: Array | None) -> Array:
        """Zeros that are a function of `sources`, so that those get a gradient of zero and not an error."""
        nothing = (self.xp.sum(self.widen(source[..., :0])) for source in sources if source is not None)
        return sum(nothing, self.full(shape, 0))

    def surely_finite(self, *arrays: Array) -> bool:
        """True only if looking is cheap and finds no infinity or NaN, so that guards against them can be skipped."""
        if self.call.traced or self.call.device != "cpu":
            return False
        return all(bool(self.xp.isfinite(self.xp.sum(array))) for array in arrays)
