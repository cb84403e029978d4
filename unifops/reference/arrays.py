"""The namespace, device and dtypes of one call.

The reference needs only the array API. A plugin may add any of these to its namespace, for speed:

    logistic(x)                     1 / (1 + exp(-x)), with last bits that do not depend on an element's position.
    silu(x)                         x times that, likewise. Not called in a trace.
    add_product(total, a, b)        Adds `a * b` to `total` in place, and returns it. Not called in a trace.
    attend(q, k, v, mask, scoring)  As in `Natives`, always with a mask. Not called in a trace, for gradients, or
                                    with sinks or a softcap.
    overwritable(array, *others)    Whether `array[key] = values`, with NumPy's keys, would change nothing else in it
                                    and nothing in `others`. Asked about donated arrays.
    assigned(array, key, values)    A new array, as that assignment would leave it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unifops.arguments import Scoring
from unifops.checks import Indices, on_host
from unifops.plugin import Array, Call, Framework
from unifops.reference.constants import constant
from unifops.rotary import RopeTable

_SLAB = 1 << 18  # elements per thread


def cast(xp: Any, array: Array, dtype: Any) -> Array:
    return array if array.dtype == dtype else xp.astype(array, dtype)


def take(xp: Any, array: Array, indices: Array) -> Array:
    """`array[indices]` along the first axis, for indices of any shape."""
    flat = xp.take(array, xp.reshape(indices, (math.prod(indices.shape),)), axis=0)
    return xp.reshape(flat, (*indices.shape, *array.shape[1:]))


def look_up(framework: Framework, table: np.ndarray[Any, Any], indices: Array) -> Array:
    xp = framework.xp
    return take(xp, constant(framework, table, framework.device(indices), indices), cast(xp, indices, xp.int32))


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
    """Makes arrays beside the call's first argument.

    Attributes:
        wide: The dtype of sums: float32, or float64 for float64 input.
        forward_only: No gradient will be taken, so a NaN that reaches no result does no harm.
        readable: Values can be looked at without waiting for a device.
        frugal: The call runs op by op on a GPU with no gradient, so only we can keep its temporaries small. Arrays
            there can be indexed and assigned to as in NumPy.
    """

    def __init__(self, call: Call, natives: Natives) -> None:
        self.natives = natives
        self.call, self.framework, self.xp = call, call.framework, call.framework.xp
        self.device = call.framework.device(call.like)
        self.wide = self.xp.float64 if call.dtype == "float64" else self.xp.float32
        self.forward_only = not (call.needs_grad or (call.traced and self.framework.differentiates_traces))
        self.readable = call.device == "cpu" and not call.traced
        self.frugal = (
            call.device != "cpu" and self.framework.triton is not None and self.forward_only and not call.traced
        )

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

    def add_product(self, total: Array, a: Array, b: Array) -> Array:
        """`total + a * b`, which may use up `total`."""
        if self.call.traced or not hasattr(self.xp, "add_product"):
            return total + a * b
        return self.xp.add_product(total, a, b)

    def in_slabs(self, part: Callable[[int, int], Array], shape: tuple[int, ...], axis: int) -> Array:
        """`part(0, shape[axis])`. On a CPU it is joined from ranges whose temporaries stay in the cache."""
        length, host = shape[axis], self.framework.host
        if not (self.readable and self.forward_only and host and math.prod(shape) > 2 * _SLAB):
            return part(0, length)
        step = -(-length * _SLAB * (host.threads()[0] or 1) // math.prod(shape))
        parts = [part(start, min(start + step, length)) for start in range(0, length, step)]
        return self.xp.concat(parts, axis=axis) if parts[1:] else parts[0]

    def surely_finite(self, *arrays: Array) -> bool:
        """True only if looking is cheap and finds no infinity or NaN, so that guards against them can be skipped."""
        return self.readable and all(bool(self._finite(array)) for array in arrays)

    def unless_spoilt(self, hopeful: Callable[[], Array], careful: Callable[[], Array]) -> Array:
        """The result of `careful`. `hopeful` is quicker, and gives the same unless it gives an infinity or NaN."""
        if not (self.forward_only and (self.readable or self.call.traced)):
            return careful()
        result = hopeful()
        return self.framework.branch(self._finite(self.widen(result)), lambda: (result,), lambda: (careful(),))[0]

    def _finite(self, array: Array) -> Array:
        return self.xp.isfinite(self.xp.sum(array))
