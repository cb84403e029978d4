"""Attention over a few rows or key heads at a time, so that a GPU never holds a wide copy of a whole cache."""

import math
from collections.abc import Callable
from typing import NamedTuple

from unifops.arguments import Scoring
from unifops.plugin import Array
from unifops.reference.arrays import Arrays

_SMALL = 1 << 26  # elements of keys and values that are not worth cutting up
_SLABS = 8  # more would leave most of a GPU idle in each


class Slab(NamedTuple):
    rows: slice
    heads: slice
    key_heads: slice

    def of_keys(self, x: Array) -> Array:
        """Its part of `(rows or 1, key_heads or 1, ...)`."""
        return x[self.rows if x.shape[0] > 1 else slice(None), self.key_heads if x.shape[1] > 1 else slice(None), ...]

    def of_scoring(self, scoring: Scoring) -> Scoring:
        return scoring if scoring.sinks is None else scoring._replace(sinks=scoring.sinks[self.heads])


def too_large_to_copy(arrays: Arrays, q: Array, k: Array, v: Array) -> bool:
    """Not if the queries are about as large, as in a prompt: those and the result take that much anyway."""
    return arrays.frugal and _elements(k, v) > max(_SMALL, 2 * _elements(q))


def by_slab(arrays: Arrays, part: Callable[[Slab], Array], heads: int, k: Array, v: Array) -> Array:
    """Joins each slab's `(rows, time, heads, value_dim)`. `k` and `v` have heads before time."""
    (rows, key_heads), size = k.shape[:2], _elements(k, v)
    group, lines = heads // key_heads, max(rows * key_heads * max(_SMALL, size // _SLABS) // size, 1)
    down, across = max(lines // key_heads, 1), min(lines, key_heads)
    cuts = [(slice(at * group, (at + across) * group), slice(at, at + across)) for at in range(0, key_heads, across)]

    def joined(parts: list[Array], axis: int) -> Array:
        return arrays.xp.concat(parts, axis=axis) if parts[1:] else parts[0]

    return joined(
        [joined([part(Slab(slice(at, at + down), *cut)) for cut in cuts], 2) for at in range(0, rows, down)], 0
    )


def _elements(*arrays: Array) -> int:
    return sum(math.prod(array.shape) for array in arrays)
