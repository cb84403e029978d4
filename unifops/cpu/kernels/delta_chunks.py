"""The delta rule for a chunk of a few tokens, as two matrix products with the state.

Let u_i be what token i writes, D_i the product of the decays from the chunk's start up to it, and D_ij that from
after token j. For the state S at the chunk's start:

    u_i   = beta_i (v_i - (k_i D_i) S - sum over j < i of (k_i D_ij . k_j) u_j)
    out_i = (q_i D_i) S + sum over j <= i of (q_i D_ij . k_j) u_j

A chunk is only as long as a register tile is tall. The triangular part then costs a twentieth of the products, and the
state is still stored once per chunk and not once per token.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from unifops.cpu.kernels.native import (
    F32,
    Floats,
    Scalar,
    Variable,
    Vec,
    inline,
    loop,
    primitive,
    read,
    routine,
    switch,
)
from unifops.cpu.kernels.simd import fma, load, minimum, splat, store
from unifops.cpu.kernels.tensors import CACHE_LINE, prefetch_line
from unifops.cpu.kernels.tile import TILE_ROWS, TILE_VECTORS, Matrix, fold_each, multiply, store_tile
from unifops.cpu.target import LANES

CHUNK = TILE_ROWS
OVERLAPS = CHUNK * CHUNK + LANES
READS = 2 * CHUNK * TILE_VECTORS * LANES


class Chunk(NamedTuple):
    """Rows of `pitch` floats, one for each token unless said otherwise.

    Attributes:
        readers: Two rows per token, the key and the query, which `prepare` multiplies by D_i.
        decays: `prepare` leaves the whole chunk's in the first row.
        writers: Each key times the decays after it.
        values: Outputs replace them.
        overlaps: A square with `q_i D_ij . k_j` at (i, j), and above the diagonal, `k_i D_ij . k_j` at (j, i).
        reads: Room for `readers` times some columns of the state.
        factors: Each token's beta, and then the factor on each output.
    """

    key_dim: int
    pitch: int
    readers: Floats
    decays: Floats
    writers: Floats
    values: Matrix
    overlaps: Floats
    reads: Floats
    factors: Floats


def _preparer(tokens: int) -> Callable[[Chunk], None]:
    @primitive
    def prepare(chunk: Chunk) -> None:
        overlaps = [[Variable(splat(0.0)) for _ in range(tokens)] for _ in range(tokens)]
        for at in loop(0, chunk.key_dim, LANES):
            since, writers = None, list[Vec]()
            for i in range(tokens):
                places = [chunk.readers + (line * chunk.pitch + at) for line in (2 * i, 2 * i + 1)]
                (key, query), decay = map(load, places), load(chunk.decays + (i * chunk.pitch + at))
                since, writers = decay if since is None else since * decay, [*(each * decay for each in writers), key]
                for j, writer in enumerate(writers):
                    overlaps[i][j].set(fma(query, writer, overlaps[i][j].get()))
                    if j < i:
                        overlaps[j][i].set(fma(key, writer, overlaps[j][i].get()))
                for place, reader in zip(places, (key, query), strict=True):
                    store(place, reader * since)
            store(chunk.decays + at, since)
            for j, writer in enumerate(writers):
                store(chunk.writers + (j * chunk.pitch + at), writer)
        sums = [each.get() for line in overlaps for each in line]
        for at in range(0, len(sums), LANES):
            store(chunk.overlaps + at, fold_each(sums[at : at + LANES], operator.add))

    return prepare


def _update(chunk: Chunk, writes: list[list[Vec]], source: Matrix, target: Matrix, ahead: Scalar | None) -> None:
    """Decay some vectors of columns and add the writes. It runs backwards, to start on what the reads left in cache."""
    for step in loop(0, chunk.key_dim):
        channel = chunk.key_dim - 1 - step
        decay = read(chunk.decays + channel, F32)
        keys = [read(chunk.writers + (j * chunk.pitch + channel), F32) for j in range(len(writes[0]))]
        states = [load(source.start + (channel * source.pitch + at * LANES)) * decay for at in range(len(writes))]
        for j, key in enumerate(keys):
            states = [fma(key, own[j], state) for own, state in zip(writes, states, strict=True)]
        for at, state in enumerate(states):
            store(target.start + (channel * target.pitch + at * LANES), state)
        if ahead is not None:
            for at in range(0, len(writes) * LANES, CACHE_LINE // 4):
                prefetch_line(source.start + (step * source.pitch + at + (ahead >> 2)))


def _advancer(tokens: int, vectors: int) -> Callable[[Chunk, int, Matrix, Matrix, int], None]:
    columns, height = range(0, vectors * LANES, LANES), min(2 * tokens, TILE_ROWS)

    @primitive
    def advance(chunk: Chunk, column: int, source: Matrix, target: Matrix, ahead: int) -> None:
        """Some columns of the state. Unless it is 0, the same part of a state `ahead` bytes on is fetched."""
        for top in loop(0, 2 * tokens, height):
            readers = chunk.readers + top * chunk.pitch
            tile = multiply(readers, chunk.pitch, source.start + column, source.pitch, chunk.key_dim, height, vectors)
            store_tile(chunk.reads + top * vectors * LANES, vectors * LANES, tile)

        writes: list[list[Vec]] = [[] for _ in columns]
        for i in range(tokens):
            for own, at in zip(writes, columns, strict=True):
                recalled, out = (load(chunk.reads + (line * vectors * LANES + at)) for line in (2 * i, 2 * i + 1))
                value = chunk.values.start + (i * chunk.values.pitch + column + at)
                for j, write in enumerate(own):
                    recalled = fma(read(chunk.overlaps + (j * tokens + i), F32), write, recalled)
                own.append((load(value) - recalled) * read(chunk.factors + i, F32))
                for j, write in enumerate(own):
                    out = fma(read(chunk.overlaps + (i * tokens + j), F32), write, out)
                store(value, out * read(chunk.factors + (CHUNK + i), F32))

        variants = {0: False, 1: True} if tokens < CHUNK else {0: False}
        for fetches in switch(minimum(ahead, len(variants) - 1), variants):
            old, new = (each._replace(start=each.start + column) for each in (source, target))
            _update(chunk, writes, old, new, ahead if fetches else None)

    return advance


def _runner(tokens: int, widest: int) -> Callable[[Chunk, int, Matrix, Matrix, int], None]:
    prepare = _preparer(tokens)
    wide, middling, narrow = (_advancer(tokens, vectors) for vectors in (widest, widest // 2, 1))

    @routine
    def run(chunk: Chunk, columns: int, source: Matrix, target: Matrix, ahead: int) -> None:
        prepare(chunk)
        column = 0
        while column + (widest - 1) * LANES < columns:
            wide(chunk, column, source, target, ahead)
            column += widest * LANES
        while widest > 2 and column + (widest // 2 - 1) * LANES < columns:
            middling(chunk, column, source, target, ahead)
            column += widest // 2 * LANES
        while column < columns:
            narrow(chunk, column, source, target, ahead)
            column += LANES

    return run


_run_one, _run_half, _run_whole = (
    _runner(1, 2 * TILE_VECTORS),
    _runner(CHUNK // 2, TILE_VECTORS),
    _runner(CHUNK, TILE_VECTORS),
)


@inline
def rounded_up(count: int) -> int:
    """The length of the chunk that serves `count` tokens. The rest must neither write nor decay."""
    return 1 if count == 1 else CHUNK // 2 if count <= CHUNK // 2 else CHUNK


@inline
def run_chunk(chunk: Chunk, count: int, columns: int, source: Matrix, target: Matrix, ahead: int) -> None:
    if count == 1:
        _run_one(chunk, columns, source, target, ahead)
    elif count <= CHUNK // 2:
        _run_half(chunk, columns, source, target, ahead)
    else:
        _run_whole(chunk, columns, source, target, ahead)
