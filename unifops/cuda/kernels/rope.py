"""Rotation, and the append to a cache.

A program finds the angles of a tile of tokens once, and takes some heads through them. An angle is formed and brought
within an eighth of a turn in float64, which keeps it exact at any position; short series in float32 do the rest.
"""

import math

import triton
import triton.language as tl

from unifops.cuda.kernels.language import at, helper, load, split, store
from unifops.cuda.kernels.tokens import locate, span, tile_of

_QUARTER = tl.constexpr(math.pi / 2)


@helper
def _waves(radians):
    """The cosine and sine. Triton's own keep a table on the stack for arguments that are large."""
    quarters = tl.floor(radians * (1 / _QUARTER) + 0.5)
    x = (radians - quarters * _QUARTER).to(tl.float32)
    square, quadrant = x * x, quarters.to(tl.int64).to(tl.int32)
    sin = x + x * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880))))
    tail = -1 / 720 + square * (1 / 40320 - square * (1 / 3628800))
    cos = 1 + square * (-1 / 2 + square * (1 / 24 + square * tail))
    cos, sin = tl.where(quadrant & 1 == 0, cos, -sin), tl.where(quadrant & 1 == 0, sin, cos)
    return tl.where(quadrant & 2 == 0, cos, -cos), tl.where(quadrant & 2 == 0, sin, -sin)


@helper
def _angles(angles, sequence, row, times, counted, pairs, real, exists):
    """`counted` holds the tokens' positions, unless `angles` does."""
    if angles.cos is not None:
        inside = real & exists
        return load(at(angles.cos, row, times, pairs), inside), load(at(angles.sin, row, times, pairs), inside)
    else:
        if angles.positions is None:
            positions = counted
        elif angles.axes is None:
            positions = tl.load(at(angles.positions, 0, row, times), real, other=0)
        else:
            axes = tl.load(at(angles.axes, pairs), exists, other=0)
            positions = tl.load(at(angles.positions, axes, row, times), real & exists, other=0)
        cos, sin = _waves(positions.to(tl.float64) * tl.load(at(angles.frequencies, sequence, pairs), exists, other=0))
        return cos * angles.magnitude, sin * angles.magnitude


@helper
def _entry(values, sequence):
    if values is None:
        return tl.cast(0, tl.int64)
    else:
        return tl.load(at(values, sequence))


@helper
def _put(move, place, head, channels, values, mask):
    if move.rest is None:
        store(at(move.to, *place, head, channels), values, mask)
    else:
        high, low = split(values, move.to.data.dtype.element_ty)
        tl.store(at(move.to, *place, head, channels), high, mask)
        tl.store(at(move.rest, *place, head, channels), low, mask)


@helper
def _turn(move, source, target, head, first, cos, sin, real, pairs: tl.constexpr, tile: tl.constexpr):
    """One tile of one head's pairs, from pair `first` on."""
    if tile.interleaved:
        channels = 2 * first + tl.arange(0, 2 * tile.pairs)[None, :]
        inside = real & (channels < 2 * pairs)
        a, b = tl.split(tl.reshape(load(at(move.x, *source, head, channels), inside), (tile.tokens, tile.pairs, 2)))
        both = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), (tile.tokens, 2 * tile.pairs))
        _put(move, target, head, channels, both, inside)
    else:
        channels = first + tl.arange(0, tile.pairs)[None, :]
        inside = real & (channels < pairs)
        a = load(at(move.x, *source, head, channels), inside)
        b = load(at(move.x, *source, head, channels + pairs), inside)
        _put(move, target, head, channels, a * cos - b * sin, inside)
        _put(move, target, head, channels + pairs, b * cos + a * sin, inside)


@helper
def _move(move, angles, sequence, source, target, counted, real, first_head, shape: tl.constexpr, tile: tl.constexpr):
    last_head = tl.minimum(first_head + tile.heads, shape.heads)
    if shape.pairs > 0:
        for first in range(0, shape.pairs, tile.pairs):
            pairs = first + tl.arange(0, tile.pairs)[None, :]
            cos, sin = _angles(angles, sequence, *source, counted, pairs, real, pairs < shape.pairs)
            for head in range(first_head, last_head):
                _turn(move, source, target, head, first, cos, sin * tile.direction, real, shape.pairs, tile)
    if shape.dim > 2 * shape.pairs:
        for head in range(first_head, last_head):
            for first in range(2 * shape.pairs, shape.dim, tile.copied):
                channels = first + tl.arange(0, tile.copied)[None, :]
                inside = real & (channels < shape.dim)
                _put(move, target, head, channels, load(at(move.x, *source, head, channels), inside), inside)


@triton.jit(do_not_specialize=["capacity"])
def rotate(moves, tokens, angles, lengths, offsets, capacity, shapes: tl.constexpr, tile: tl.constexpr):
    """The grid's second axis counts tiles of heads, through each of the `moves` in turn."""
    sequence, first_rank = tile_of(tokens, tl.program_id(0), tile.tokens)
    start, count = span(tokens, sequence)
    ranks = first_rank + tl.arange(0, tile.tokens)[:, None]
    source = locate(tokens, sequence, start, ranks, ranks < count)
    slots = _entry(lengths, sequence) + ranks
    counted = _entry(offsets, sequence) + slots
    first_head = tl.program_id(1) * tile.heads
    for index in tl.static_range(len(moves)):
        if (first_head >= 0) & (first_head < shapes[index].heads) & (first_rank < count):
            target = (sequence, slots) if shapes[index].appended else source
            real = (ranks < count) & (slots < capacity) if shapes[index].appended else ranks < count
            _move(moves[index], angles, sequence, source, target, counted, real, first_head, shapes[index], tile)
        first_head -= (shapes[index].heads + tile.heads - 1) // tile.heads * tile.heads


@triton.jit
def reach(tokens, positions, lengths, offsets, out, axes: tl.constexpr, tile: tl.constexpr):
    """One more than each sequence's largest position."""
    sequence = tl.program_id(0)
    start, count = span(tokens, sequence)
    if positions is None:
        tl.store(at(out, sequence), _entry(lengths, sequence) + _entry(offsets, sequence) + count)
    else:
        largest = tl.zeros((tile,), tl.int64)
        for first in range(0, count, tile):
            ranks = first + tl.arange(0, tile)
            row, times = locate(tokens, sequence, start, ranks, ranks < count)
            for axis in tl.static_range(axes):
                largest = tl.maximum(largest, tl.load(at(positions, axis, row, times), ranks < count, other=-1) + 1)
        tl.store(at(out, sequence), tl.max(largest))
