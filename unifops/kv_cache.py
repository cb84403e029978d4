"""The cache that `rope_attention` carries from call to call."""

from typing import NamedTuple

import numpy as np

from unifops.checks import Checker, Indices, on_host
from unifops.entry import through_framework
from unifops.plugin import Array
from unifops.sizes import smaller


class KVCache(NamedTuple):
    """Rotated keys and their values. Row b's tokens fill slots `0 .. lengths[b] - 1`; other slots hold anything.

    To rewind, lower the lengths: `cache._replace(lengths=cache.lengths - rejected)`.

    Attributes:
        keys: `(batch, heads, capacity, dim)`.
        values: `(batch, heads, capacity, value_dim)`.
        lengths: Tokens held per row, `(batch,)`.
        offsets: The position of each row's slot 0, `(batch,)`; zeros if None.
    """

    keys: Array
    values: Array
    lengths: Array
    offsets: Array | None = None

    @classmethod
    @through_framework
    def empty(
        cls, batch: int, heads: int, capacity: int, dim: int, value_dim: int | None = None, *, like: Array
    ) -> "KVCache":
        """A cache that holds no tokens, with the framework, device and dtype of `like`."""
        check = Checker("KVCache.empty")
        check.array("like", like, None)
        rows = (
            check.integer("batch", batch, 0),
            check.integer("heads", heads, 1),
            check.integer("capacity", capacity, 0),
        )
        dim = check.integer("dim", dim, 1)
        value_dim = dim if value_dim is None else check.integer("value_dim", value_dim, 1)
        xp, device = check.framework.xp, check.framework.device(like)
        return cls(
            xp.zeros((*rows, dim), dtype=like.dtype, device=device),
            xp.zeros((*rows, value_dim), dtype=like.dtype, device=device),
            xp.zeros(rows[:1], dtype=xp.int64, device=device),
        )

    @through_framework
    def keep_last(self, n: int, *, capacity: int | None = None) -> "KVCache":
        """A new cache with each row's last `n` tokens, and `offsets` raised so that positions carry on.

        The capacity stays as it is unless another, of at least `n`, is given.
        """
        check = Checker("KVCache.keep_last")
        lengths, offsets = read_cache(check, self)
        rows, heads, slots, _ = self.keys.shape
        n = smaller(check.integer("n", n, 0), slots)
        capacity = slots if capacity is None else check.integer("capacity", capacity, n)
        xp, device = check.framework.xp, check.framework.device(self.keys)
        lengths = beside(check, self.keys, lengths)
        kept = xp.clip(lengths, 0, n)
        dropped = lengths - kept
        first = xp.reshape(xp.arange(rows * heads, device=device) * slots, (rows, heads, 1)) + dropped[:, None, None]
        sources = xp.reshape(first + xp.arange(n, device=device), (rows * heads * n,))

        def shift(part: Array) -> Array:
            dim = part.shape[3]
            moved = xp.take(xp.reshape(part, (rows * heads * slots, dim)), sources, axis=0)
            spare = xp.zeros((rows, heads, capacity - n, dim), dtype=part.dtype, device=device)
            return xp.concat((xp.reshape(moved, (rows, heads, n, dim)), spare), axis=2)

        offsets = dropped if offsets is None else dropped + beside(check, self.keys, offsets)
        return KVCache(shift(self.keys), shift(self.values), kept, offsets)


def read_cache(check: Checker, cache: KVCache) -> tuple[Indices, Indices | None]:
    """Check a cache, and return its lengths and offsets."""
    if not isinstance(cache, KVCache):
        raise check.wrong_type("cache", "a unifops.KVCache", type(cache).__name__)
    check.array("cache.keys", cache.keys, ("sequences", "key_heads", "capacity", "dim"))
    check.array("cache.values", cache.values, ("sequences", "key_heads", "capacity", "value_dim"))
    lengths = check.indices("cache.lengths", cache.lengths)
    check.shape("cache.lengths", lengths.shape, ("sequences",))
    lengths = check.within("cache.lengths", lengths, "capacity")
    if cache.offsets is None:
        return lengths, None
    offsets = check.indices("cache.offsets", cache.offsets)
    check.shape("cache.offsets", offsets.shape, ("sequences",))
    if not on_host(offsets):
        return lengths, check.framework.xp.clip(offsets, 0, None)
    if (lowest := min(offsets.tolist(), default=0)) < 0:
        raise check.wrong_value("cache.offsets", "at least 0", lowest)
    return lengths, offsets


def beside(check: Checker, like: Array, indices: Indices) -> Array:
    """`indices` as an array of the call's framework, on the device of `like`."""
    if not on_host(indices):
        return indices
    return check.framework.from_numpy(np.array(indices), check.framework.device(like))
