"""The reference's ways to get at real tokens. Shapes never depend on values, so all of it can be traced."""

import numpy as np

from unifops.checks import on_host
from unifops.padding import Tokens
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take
from unifops.sizes import larger, smaller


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

    Whole rows seldom need those, so theirs are made on demand. They are not kept: one made inside a traced loop or
    branch would not be valid outside it. If `known`, Python may depend on `tokens.counts()`.
    """

    def __init__(self, arrays: Arrays, tokens: Tokens) -> None:
        self.arrays, self.tokens, self.whole = arrays, tokens, tokens.order is None
        self.known = not arrays.call.traced and (self.whole or on_host(tokens.starts))
        if not self.whole:
            self._order, self._starts = arrays.here(tokens.order), arrays.here(tokens.starts)
            self._place = arrays.xp.reshape(arrays.xp.argsort(self._order), (tokens.batch, tokens.time))
        if tokens.packed:
            self._owner = take(arrays.xp, _owners(arrays, self._starts, tokens.time), self._place)

    @property
    def starts(self) -> Array:
        return self.arrays.arange(self.tokens.sequences + 1) * self.tokens.time if self.whole else self._starts

    @property
    def counts(self) -> Array:
        """Real tokens per sequence, `(sequences,)`."""
        starts = self.starts
        return starts[1:] - starts[:-1]

    @property
    def real(self) -> Array:
        """Whether a position holds a token, `(batch, time)`."""
        return self.rank >= 0 if self.whole else self._place < self._starts[-1]

    @property
    def owner(self) -> Array:
        """Each position's sequence; at padding, any sequence."""
        return self._owner if self.tokens.packed else self.per_token(self.arrays.arange(self.tokens.batch))

    @property
    def rank(self) -> Array:
        """The real tokens before each position in its sequence."""
        if self.whole:
            return self.arrays.xp.broadcast_to(self.arrays.arange(self.tokens.time), self.tokens[:2])
        return self._place - self.per_token(self._starts)

    def per_token(self, values: Array) -> Array:
        """For each position, the entry of `values` that belongs to its sequence."""
        if not self.tokens.packed:
            return self.arrays.xp.broadcast_to(values[: self.tokens.batch, None], self.tokens[:2])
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
        if self.tokens.trailing:
            return x
        return take(self.arrays.xp, self.flat(x), self.owner * self.tokens.time + self.clear(self.rank, 0))

    def position(self, owner: Array, rank: Array) -> Array:
        """The flat positions of the tokens with these sequences and ranks. A rank out of range gives any position."""
        xp, size = self.arrays.xp, self.tokens.batch * self.tokens.time
        place = xp.clip(take(xp, self.starts, owner) + rank, 0, larger(size - 1, 0))
        return place if self.whole else take(xp, never_empty(self.arrays, self._order), place)

    def gather(self, x: Array, owner: Array, rank: Array) -> Array:
        """The tokens of `x` at those positions."""
        return take(self.arrays.xp, never_empty(self.arrays, self.flat(x)), self.position(owner, rank))

    def flat(self, x: Array) -> Array:
        return self.arrays.xp.reshape(x, (self.tokens.batch * self.tokens.time, *x.shape[2:]))

    def listed(self, x: Array) -> Array:
        """The real tokens of `x`, along one axis. Padding follows them unless they are `known`."""
        if self.whole:
            return self.flat(x)
        order = self._order[: int(self.tokens.counts().sum())] if self.known else self._order
        return take(self.arrays.xp, self.flat(x), order)

    def unlisted(self, x: Array) -> Array:
        """The inverse of `listed`, with zeros at padding."""
        xp, size = self.arrays.xp, x.shape[0]
        if self.whole:
            return xp.reshape(x, (*self.tokens[:2], *x.shape[1:]))
        return take(xp, pad(self.arrays.framework, x, 0, size + 1), xp.where(self.real, self._place, size))

    def unless_idle(self, new: Array, old: Array) -> Array:
        """Each sequence's new state, or its old one if it has no token."""
        all_busy = self.tokens.time > 0 if self.whole else self.known and self.tokens.counts().all()
        return new if all_busy else self.arrays.xp.where(aligned(self.counts > 0, old), new, old)


def typical_length(tokens: Tokens) -> int:
    if tokens.packed and on_host(tokens.starts):
        return int(tokens.counts().sum()) // max(int(np.count_nonzero(tokens.counts())), 1)
    return tokens.time // larger(tokens.sequences, 1) if tokens.packed else tokens.time


class Chunks:
    """Time cut into at least one chunk of `size`, none of which holds two sequences.

    Arrays become `(chunks, rows, size, ...)`. Packed sequences form a single row in which each starts a new chunk.
    Then `owner` and `opens` give each chunk's sequence and whether it is that sequence's first, and `closing`
    gives each sequence's last chunk. With `at_most`, chunks are smaller where the typical sequence is shorter.
    """

    def __init__(self, sequences: Sequences, size: int, *, at_most: bool = False) -> None:
        arrays, tokens = sequences.arrays, sequences.tokens
        xp, self.sequences = arrays.xp, sequences
        self.size = larger(smaller(typical_length(tokens), size), 1) if at_most else size
        self.count = larger(1, -(-tokens.time // size))
        if tokens.packed and at_most:
            # The second bound changes nothing, but a runtime that plans memory ahead cannot derive it from the first.
            count = larger(1, -(-tokens.time // self.size))
            self.count = count if on_host(tokens.starts) else smaller(count, self.count + 2 * tokens.sequences)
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
