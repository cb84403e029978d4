"""Attention's two products against one block of keys: queries by keys, and weights by values.

Many query rows repay laying the block out for a register tile. A few, as in decoding, are bound by memory, and read
keys and values where they lie.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from unifops.cpu.kernels.codecs import INPUTS
from unifops.cpu.kernels.native import (
    F32,
    I64,
    Floats,
    Ints,
    Variable,
    constant,
    inline,
    loop,
    primitive,
    read,
    routine,
    shuffle,
    switch,
)
from unifops.cpu.kernels.simd import all_finite, fma, is_finite, load, splat, store, where
from unifops.cpu.kernels.team import ceil_div, ceil_to
from unifops.cpu.kernels.tensors import CACHE_LINE, FLOAT32, Row, address_of, is_dense, prefetch, prefetch_line, widen
from unifops.cpu.kernels.tile import (
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    add_tile,
    fold_each,
    half_product,
    product,
    store_tile,
    transpose,
)
from unifops.cpu.target import LANES, STRIP

KEYS = 128
SCORE_PITCH = KEYS + LANES  # a power of two would crowd a few sets of the cache
_GROUP = LANES // 2  # keys that meet two rows of queries at once
_RUN = 16  # values that are mixed before the sums are stored


class Rows(NamedTuple):
    """`count` keys or values: a table of their addresses, and what lies at each.

    Reading a row fetches what lies `ahead` bytes on. That is 0 unless rows are neighbours, as it would crowd the cache.
    """

    addresses: Ints
    count: int  # type: ignore[assignment]
    kind: int
    step: int
    dim: int
    ahead: int


@inline
def _row(rows: Rows, index: int) -> Row:
    return Row(rows.addresses[index], rows.kind, rows.step)


@inline
def _fetch(upcoming: Rows, first: int, count: int) -> None:
    """Each product fetches the next one's operand, a few rows at a time."""
    for index in range(first, min(first + count, upcoming.count)):
        prefetch(_row(upcoming, index), upcoming.dim)


@routine
def staged(rows: Rows, first: int, count: int, target: Matrix) -> Rows:
    """Widen some rows into `target`, and point their addresses there."""
    for index in range(count):
        place = target.start + index * target.pitch
        widen(place, _row(rows, first + index), rows.dim)
        rows.addresses[first + index] = address_of(place)
    return Rows(rows.addresses, rows.count, FLOAT32, 4, rows.dim, 0)


@inline
def is_readable(rows: Rows) -> bool:
    """Whether whole vectors cover a row exactly."""
    return is_dense(Row(0, rows.kind, rows.step)) and rows.dim % LANES == 0


@routine
def score_many(
    scores: Floats, queries: Matrix, reach: Ints, tiles: int, keys: Rows, upcoming: Rows, spare: Matrix, panel: Floats
) -> None:
    """`reach` has, for each tile of rows, how many of the keys it needs."""
    for first in range(0, keys.count, LANES):
        staged(keys, first, LANES, spare)
        for at in range(0, keys.dim, LANES):
            transpose(panel + (at * SCORE_PITCH + first), SCORE_PITCH, spare.start + at, spare.pitch)
    share = ceil_div(TILE_COLUMNS, tiles)
    for first in range(0, keys.count, TILE_COLUMNS):
        for tile in range(tiles):
            _fetch(upcoming, first + tile * share, share)
            top = tile * TILE_ROWS
            target, left = scores + (top * SCORE_PITCH + first), queries.start + top * queries.pitch
            if first + TILE_COLUMNS // 2 < reach[tile]:
                store_tile(target, SCORE_PITCH, product(left, queries.pitch, panel + first, SCORE_PITCH, keys.dim))
            elif first < reach[tile]:
                store_tile(target, SCORE_PITCH, half_product(left, queries.pitch, panel + first, SCORE_PITCH, keys.dim))


@routine
def mix_many(out: Matrix, weights: Floats, reach: Ints, tiles: int, values: Matrix, dim: int, upcoming: Rows) -> None:
    share, fetched = ceil_div(KEYS, tiles * ceil_div(dim, TILE_COLUMNS)), 0
    for at in range(0, dim, TILE_COLUMNS):
        for tile in range(tiles):
            _fetch(upcoming, fetched, share)
            fetched += share
            target, left = out.start + (tile * TILE_ROWS * out.pitch + at), weights + tile * TILE_ROWS * SCORE_PITCH
            if reach[tile] and at + TILE_COLUMNS // 2 < dim:
                add_tile(target, out.pitch, product(left, SCORE_PITCH, values.start + at, values.pitch, reach[tile]))
            elif reach[tile]:
                add_tile(
                    target, out.pitch, half_product(left, SCORE_PITCH, values.start + at, values.pitch, reach[tile])
                )


@routine
def score_few(scores: Floats, queries: Matrix, rows: int, keys: Rows) -> None:
    for first in range(0, keys.count, _GROUP):
        for top in range(0, rows, 2):
            _dot(scores + (top * SCORE_PITCH + first), queries.start + top * queries.pitch, queries.pitch, keys, first)


@routine
def mix_few(out: Matrix, weights: Floats, rows: int, values: Rows) -> None:
    whole = values.dim & -STRIP
    for first in range(0, values.count, _RUN):
        for top in range(0, rows, 2):
            target, last = Matrix(out.start + top * out.pitch, out.pitch), min(first + _RUN, values.count)
            for at in range(0, whole, STRIP):
                _mix_strip(target, weights + top * SCORE_PITCH, values, at, first, last)
            for at in range(whole, values.dim, LANES):
                _mix_vector(target, weights + top * SCORE_PITCH, values, at, first, last)


@primitive
def _dot(scores: Floats, queries: Floats, pitch: int, keys: Rows, first: int) -> None:
    addresses = [read(keys.addresses + (first + index), I64) for index in range(_GROUP)]
    sums = [Variable(splat(0.0)) for _ in range(LANES)]
    for codec in switch(keys.kind, INPUTS):
        for at in loop(0, keys.dim, LANES):
            pair = load(queries + at), load(queries + (pitch + at))
            for index, address in enumerate(addresses):
                prefetch_line(codec.at(addresses[0] + keys.ahead, at * _GROUP + index * LANES), level=1)  # in order
                key = codec.load(codec.at(address, at), LANES)
                for total, query in zip(sums[index::_GROUP], pair, strict=True):
                    total.set(fma(key, query, total.get()))
    both = fold_each([total.get() for total in sums], operator.add)
    store(scores, shuffle(both, range(_GROUP)))
    store(scores + SCORE_PITCH, shuffle(both, range(_GROUP, LANES)))


def _mixer(width: int) -> Callable[[Matrix, Floats, Rows, int, int, int], None]:
    @primitive
    def mix(out: Matrix, weights: Floats, values: Rows, at: int, first: int, last: int) -> None:
        sums = [Variable(constant(0.0, F32, width)) for _ in range(2)]
        for codec in switch(values.kind, INPUTS):
            for key in loop(first, last):
                address = read(values.addresses + key, I64)
                for line in range(0, width, CACHE_LINE // codec.size):
                    prefetch_line(codec.at(address + values.ahead, at + line), level=1)
                value = codec.load(codec.at(address, at), width)
                for index, total in enumerate(sums):
                    total.set(fma(read(weights + (index * SCORE_PITCH + key), F32), value, total.get()))
        for index, total in enumerate(sums):
            place = out.start + (index * out.pitch + at)
            store(place, read(place, F32, width) + total.get())

    return mix


_mix_strip, _mix_vector = _mixer(STRIP), _mixer(LANES)


@routine
def quarantine(out: Matrix, weights: Floats, rows: int, reach: Ints, values: Matrix, dim: int, count: int) -> None:
    """Take NaN and infinities out of staged values, and add them only to rows that give them some weight.

    In a product they would also spoil rows that cannot see them, since 0 times NaN is NaN.
    """
    for key in range(count):
        value = values.start + key * values.pitch
        if all_finite(value, dim):
            continue
        for at in range(0, ceil_to(dim, LANES), LANES):
            lanes = load(value + at)
            store(value + at, where(is_finite(lanes), lanes, 0))
            for index in range(rows):
                if key < reach[index // TILE_ROWS] and weights[index * SCORE_PITCH + key] != 0:
                    place = out.start + (index * out.pitch + at)
                    store(place, load(place) + where(is_finite(lanes), 0, lanes))
