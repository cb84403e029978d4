"""The reference's ways to get at real tokens. Shapes never depend on values, so all of it can be traced."""

import numpy as np

from unifops.checks import on_host
from unifops.padding import Tokens
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take
from unifops.sizes import larger


def never_empty(arrays: Arrays, x: Array) -> Array:
    """`x`, with a row of zeros to take from if it may have none."""
    return x if x.shape[0] > 0 else pad(arrays.framework, x, 0, x.shape[0] + 1)


def _owners(arrays: Arrays, starts: Array, count: int) -> Array:
    """For each index below `count`, the last run that starts at or before it. The last start ends the last run.

    That is how much further back the index ranks once the starts are sorted in. Not every tracer has `searchsorted`.
    """
    xp, indices, runs = arrays.xp, arrays.arange(count), starts.shape[0] - 1
    ranks = xp.argsort(xp.argsort(xp.concat((starts, indices), axis=0), stable=True))
    return xp.clip(ranks[runs + 1 :] - indices, 1, larger(runs, 1)) - 1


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
            self.owner = take(xp, _owners(arrays, self.starts, time), place)
        else:
            self.owner = xp.broadcast_to(arrays.arange(batch)[:, None], (batch, time))
        self.rank = place - self.per_token(self.starts)

    def per_token(self, values: Array) -> Array:
        """For each position, the entry of `values` that belongs to its sequence."""
        if not self.tokens.packed:
            return self.arrays.xp.broadcast_to(values[: self.tokens.batch, None], self.owner.shape)
        return take(self.arrays.xp, never_empty(self.arrays, values), self.owner)

    def clear(self, x: Array, fill: float = 0.0) -> Array:
        """`x` with `fill` at padding. Multiplying would not do: NaN times zero is NaN."""
        return x if self.whole else self.arrays.xp.where(aligned(self.real, x), x, fill)

    def compact(self, x: Array) -> Array:
        """Unpacked rows, with each one's real tokens moved to the front."""
        if self.tokens.trailing:
            return x
        return self.gather(x, self.arrays.arange(self.tokens.batch)[:, None], self.arrays.arange(self.tokens.time))

    def spread(self, x: Array) -> Array:
        """The inverse of `compact`, with anything at padding."""
        xp, (batch, time, *_) = self.arrays.xp, self.tokens
        if self.tokens.trailing:
            return x
        return take(xp, xp.reshape(x, (batch * time, *x.shape[2:])), self.owner * time + self.clear(self.rank, 0))

    def gather(self, x: Array, owner: Array, rank: Array) -> Array:
        """The tokens of `x` with these sequences and ranks. A rank out of range gives any token."""
        xp, size = self.arrays.xp, self.tokens.batch * self.tokens.time
        place = xp.clip(take(xp, self.starts, owner) + rank, 0, larger(size - 1, 0))
        place = place if self.whole else take(xp, never_empty(self.arrays, self.order), place)
        return take(xp, never_empty(self.arrays, xp.reshape(x, (size, *x.shape[2:]))), place)


def typical_length(tokens: Tokens) -> int:
    if tokens.packed and on_host(tokens.starts):
        return int(tokens.counts().sum()) // max(int(np.count_nonzero(tokens.counts())), 1)
    return tokens.time // larger(tokens.sequences, 1) if tokens.packed else tokens.time


class Chunks:
    """Time cut into at least one chunk of `size`, none of which holds two sequences.

    Arrays become `(chunks, rows, size, ...)`. Packed sequences form a single row in which each starts a new chunk.
    Then `owner` and `opens` give each chunk's sequence and whether it is that sequence's first, and `closing`
    gives each sequence's last chunk.
    """

    def __init__(self, sequences: Sequences, size: int) -> None:
        arrays, tokens = sequences.arrays, sequences.tokens
        xp, self.sequences, self.size = arrays.xp, sequences, size
        self.count = larger(1, -(-tokens.time // self.size))
        if tokens.packed:
            filled = int(np.count_nonzero(tokens.counts())) if on_host(tokens.starts) else tokens.sequences
            self.count += larger(filled - 1, 0)
            firsts = xp.cumulative_sum((sequences.counts + self.size - 1) // self.size, include_initial=True)
            chunk = arrays.arange(self.count)
            self.owner = _owners(arrays, firsts, self.count)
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
            return xp.where(
                aligned(self._ranks < take(xp, never_empty(sequences.arrays, sequences.counts), owner), x), x, fill
            )
        x = pad(sequences.arrays.framework, sequences.clear(x, fill), 1, self.count * self.size, fill)
        return xp.moveaxis(xp.reshape(x, (x.shape[0], self.count, self.size, *x.shape[2:])), 1, 0)

    def join(self, x: Array) -> Array:
        """The inverse of `split`, with zeros at padding."""
        sequences = self.sequences
        xp, (batch, time, _, packed, *_) = sequences.arrays.xp, sequences.tokens
        x = xp.reshape(xp.moveaxis(x, 0, 1), (batch, x.shape[0] * self.size, *x.shape[3:]))
        return sequences.clear(take(xp, x[0, ...], self._places) if packed else x[:, :time, ...])
