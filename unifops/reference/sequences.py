"""The reference's ways to get at real tokens. Shapes never depend on values, so all of it can be traced."""

from unifops.padding import Tokens
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take


class Sequences:
    """`Tokens`, spelled out as arrays of the call.

    Attributes:
        counts: Real tokens per sequence, `(sequences,)`.
        real: Whether a position holds a token, `(batch, time)`.
        owner: Its sequence; at padding, any sequence.
        rank: The real tokens before it in that sequence.
    """

    def __init__(self, arrays: Arrays, tokens: Tokens) -> None:
        xp, (batch, time, count, *_) = arrays.xp, tokens
        self.arrays, self.tokens, self.whole = arrays, tokens, tokens.order is None
        if self.whole:
            self.order = place = arrays.arange(batch * time)
            self.starts = arrays.arange(count + 1) * time
        else:
            self.order, self.starts = arrays.here(tokens.order), arrays.here(tokens.starts)
            place = xp.argsort(self.order)
        self.counts = self.starts[1:] - self.starts[:-1]
        place = xp.reshape(place, (batch, time))
        self.real = place < self.starts[-1]
        if tokens.packed:
            self.owner = xp.clip(xp.searchsorted(self.starts, place, side="right"), 1, max(count, 1)) - 1
        else:
            self.owner = xp.broadcast_to(arrays.arange(batch)[:, None], (batch, time))
        self.rank = place - self.per_token(self.starts)

    def per_token(self, values: Array) -> Array:
        """For each position, the entry of `values` that belongs to its sequence."""
        if not values.shape[0]:  # packing with no sequence at all
            values = pad(self.arrays.framework, values, 0, 1)
        return take(self.arrays.xp, values, self.owner)

    def clear(self, x: Array, fill: float = 0.0) -> Array:
        """`x` with `fill` at padding. Multiplying would not do: NaN times zero is NaN."""
        return x if self.whole else self.arrays.xp.where(aligned(self.real, x), x, fill)

    def gather(self, x: Array, owner: Array, rank: Array) -> Array:
        """The tokens of `x` with these sequences and ranks. A rank out of range gives any token."""
        xp, size = self.arrays.xp, self.tokens.batch * self.tokens.time
        place = take(xp, self.starts, owner) + rank
        if not size:
            return xp.zeros((*place.shape, *x.shape[2:]), dtype=x.dtype, device=self.arrays.device)
        return take(xp, xp.reshape(x, (size, *x.shape[2:])), take(xp, self.order, xp.clip(place, 0, size - 1)))


class Chunks:
    """Time cut into at least one chunk of `size`, none of which holds two sequences.

    Arrays become `(chunks, rows, size, ...)`. Packed sequences form a single row in which each starts a new chunk.
    Then `owner` and `opens` give each chunk's sequence and whether it is that sequence's first, and `closing`
    gives each sequence's last chunk. Packing needs at least one sequence.
    """

    def __init__(self, sequences: Sequences, largest: int) -> None:
        arrays, tokens = sequences.arrays, sequences.tokens
        xp = arrays.xp
        self.sequences, self.size = sequences, 1
        typical = tokens.time // tokens.sequences if tokens.packed else tokens.time
        while self.size < min(typical, largest):
            self.size *= 2
        self.count = max(1, -(-tokens.time // self.size))
        if tokens.packed:
            self.count += tokens.sequences - 1
            firsts = xp.cumulative_sum((sequences.counts + self.size - 1) // self.size, include_initial=True)
            chunk = arrays.arange(self.count)
            self.owner = xp.clip(xp.searchsorted(firsts, chunk, side="right"), 1, tokens.sequences) - 1
            index = chunk - take(xp, firsts, self.owner)
            self.opens, self.closing = index == 0, xp.clip(firsts[1:] - 1, 0, self.count - 1)
            self._ranks = index[:, None, None] * self.size + arrays.arange(self.size)
            self._places = sequences.clear(sequences.per_token(firsts) * self.size + sequences.rank, 0)

    def split(self, x: Array, fill: float = 0.0) -> Array:
        """`(batch, time, ...)` in chunks, with `fill` wherever there is no real token."""
        sequences = self.sequences
        xp = sequences.arrays.xp
        if sequences.tokens.packed:
            owner = self.owner[:, None, None]
            x = sequences.gather(x, owner, self._ranks)
            return xp.where(aligned(self._ranks < take(xp, sequences.counts, owner), x), x, fill)
        x = pad(sequences.arrays.framework, sequences.clear(x, fill), 1, self.count * self.size, fill)
        return xp.moveaxis(xp.reshape(x, (x.shape[0], self.count, self.size, *x.shape[2:])), 1, 0)

    def join(self, x: Array) -> Array:
        """The inverse of `split`, with zeros at padding."""
        sequences = self.sequences
        xp, (batch, time, _, packed, *_) = sequences.arrays.xp, sequences.tokens
        x = xp.reshape(xp.moveaxis(x, 0, 1), (batch, self.count * self.size, *x.shape[3:]))
        return sequences.clear(take(xp, x[0, ...], self._places) if packed else x[:, :time, ...])
