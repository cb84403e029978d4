"""Attention's two products against one block of keys: queries by keys, and weights by values.

Many query rows repay laying the block out for a register tile. A few, as in decoding, are bound by memory, and read
keys and values where they lie.
"""

import operator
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
from unifops.cpu.kernels.team import ceil_to
from unifops.cpu.kernels.tensors import FLOAT32, Row, address_of, is_dense, prefetch, widen
from unifops.cpu.kernels.tile import (
    TILE_COLUMNS,
    TILE_ROWS,
    Matrix,
    add_tile,
    fold_each,
    product,
    store_tile,
    transpose,
)
from unifops.cpu.target import LANES, STRIP

KEYS = 128
SCORE_PITCH = KEYS + LANES  # a power of two would crowd a few sets of the cache
_GROUP = LANES // 2  # keys that meet two rows of queries at once


class Rows(NamedTuple):
    """The keys or the values of a block: a table of `KEYS` addresses, and what lies at each."""

    addresses: Ints
    kind: int
    step: int
    dim: int


@routine
def staged(rows: Rows, first: int, count: int, target: Matrix) -> Rows:
    """Widen some rows into `target`, and point their addresses there."""
    for index in range(count):
        place = target.start + index * target.pitch
        prefetch(Row(rows.addresses[min(first + index + 4, KEYS - 1)], rows.kind, rows.step), rows.dim)
        widen(place, Row(rows.addresses[first + index], rows.kind, rows.step), rows.dim)
        rows.addresses[first + index] = address_of(place)
    return Rows(rows.addresses, FLOAT32, 4, rows.dim)


@inline
def is_readable(rows: Rows, width: int) -> bool:
    """Whether loads of `width` elements cover a row exactly."""
    return is_dense(Row(0, rows.kind, rows.step)) and rows.dim % width == 0


@routine
def score_many(
    scores: Floats, queries: Matrix, reach: Ints, tiles: int, keys: Rows, count: int, spare: Matrix, panel: Floats
) -> None:
    """`reach` has, for each tile of rows, how many of the keys it needs."""
    for first in range(0, count, LANES):
        staged(keys, first, LANES, spare)
        for at in range(0, keys.dim, LANES):
            transpose(panel + (at * SCORE_PITCH + first), SCORE_PITCH, spare.start + at, spare.pitch)
    for first in range(0, count, TILE_COLUMNS):
        for tile in range(tiles):
            if first < reach[tile]:
                top = tile * TILE_ROWS
                sums = product(queries.start + top * queries.pitch, queries.pitch, panel + first, SCORE_PITCH, keys.dim)
                store_tile(scores + (top * SCORE_PITCH + first), SCORE_PITCH, sums)


@routine
def mix_many(out: Matrix, weights: Floats, reach: Ints, tiles: int, values: Matrix, dim: int) -> None:
    for at in range(0, dim, TILE_COLUMNS):
        for tile in range(tiles):
            if reach[tile]:
                top = tile * TILE_ROWS
                sums = product(weights + top * SCORE_PITCH, SCORE_PITCH, values.start + at, values.pitch, reach[tile])
                add_tile(out.start + (top * out.pitch + at), out.pitch, sums)


@routine
def score_few(scores: Floats, queries: Matrix, rows: int, keys: Rows, count: int) -> None:
    for first in range(0, count, _GROUP):
        for top in range(0, rows, 2):
            _dot(scores + (top * SCORE_PITCH + first), queries.start + top * queries.pitch, queries.pitch, keys, first)


@routine
def mix_few(out: Matrix, weights: Floats, rows: int, values: Rows, count: int) -> None:
    for first in range(0, count, 32):
        for top in range(0, rows, 2):
            for at in range(0, values.dim, STRIP):
                target = out.start + (top * out.pitch + at)
                _mix(target, out.pitch, weights + top * SCORE_PITCH, values, at, first, min(first + 32, count))


@primitive
def _dot(scores: Floats, queries: Floats, pitch: int, keys: Rows, first: int) -> None:
    addresses = [read(keys.addresses + (first + index), I64) for index in range(_GROUP)]
    sums = [Variable(splat(0.0)) for _ in range(LANES)]
    for codec in switch(keys.kind, INPUTS):
        for at in loop(0, keys.dim, LANES):
            pair = load(queries + at), load(queries + (pitch + at))
            for index, address in enumerate(addresses):
                key = codec.load(codec.at(address, at), LANES)
                for total, query in zip(sums[index::_GROUP], pair, strict=True):
                    total.set(fma(key, query, total.get()))
    both = fold_each([total.get() for total in sums], operator.add)
    store(scores, shuffle(both, range(_GROUP)))
    store(scores + SCORE_PITCH, shuffle(both, range(_GROUP, LANES)))


@primitive
def _mix(out: Floats, pitch: int, weights: Floats, values: Rows, at: int, first: int, last: int) -> None:
    sums = [Variable(constant(0.0, F32, STRIP)) for _ in range(2)]
    for codec in switch(values.kind, INPUTS):
        for key in loop(first, last):
            value = codec.load(codec.at(read(values.addresses + key, I64), at), STRIP)
            for index, total in enumerate(sums):
                total.set(fma(read(weights + (index * SCORE_PITCH + key), F32), value, total.get()))
    for index, total in enumerate(sums):
        store(out + index * pitch, read(out + index * pitch, F32, STRIP) + total.get())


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
