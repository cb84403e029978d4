"""Reads a `TokenView`. A token's rank is the number of real tokens before it in its sequence.

Without padding, none of this touches memory.
"""

import triton.language as tl

from unifops.cuda.kernels.language import helper


@helper
def span(tokens, sequence):
    """How many real tokens come before a sequence's, and how many it has."""
    if tokens.starts is None:
        return tl.cast(sequence, tl.int64) * tokens.time, tl.cast(tokens.time, tl.int32)
    else:
        start = tl.load(tokens.starts + sequence)
        return start, (tl.load(tokens.starts + sequence + 1) - start).to(tl.int32)


@helper
def locate(tokens, sequence, start, ranks, real):
    """The row of a sequence, and the times of its tokens with these ranks. Only those that are `real` mean anything."""
    if tokens.packed is not None:
        return 0, start + ranks
    elif tokens.order is not None:
        positions = tl.load(tokens.order + start + ranks, real, other=0)
        return sequence, positions - tl.cast(sequence, tl.int64) * tokens.time
    else:
        return sequence, ranks


@helper
def padding(tokens, row, batch, ranks):
    """The times of a row's padding with these ranks, and which of them exist. Only asked if `starts` is not None."""
    if tokens.packed is not None:
        times = tl.load(tokens.starts + tokens.packed) + ranks
        return times, times < tokens.time
    else:
        start, count = span(tokens, row)
        exists = count + ranks < tokens.time
        if tokens.order is None:
            return count + ranks, exists
        else:
            origin = tl.cast(row, tl.int64) * tokens.time
            first = tl.load(tokens.starts + batch) + origin - start
            return tl.load(tokens.order + first + ranks, exists, other=0) - origin, exists


@helper
def tile_of(tokens, index, size: tl.constexpr):
    """The sequence and first rank of one of `tile_count` tiles. The rank may be past the sequence's end.

    Packed sequence n has the tiles from `starts[n] // size + n` on, which are enough for it wherever it starts.
    """
    if tokens.packed is None:
        per_row = (tokens.time + size - 1) // size
        return index // per_row, index % per_row * size
    else:
        low, high = tl.cast(0, tl.int32), tl.cast(tokens.packed, tl.int32)
        while high - low > 1:
            middle = (low + high) // 2
            reached = tl.load(tokens.starts + middle) // size + middle <= index
            low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
        return low, (index - tl.load(tokens.starts + low) // size - low).to(tl.int32) * size
