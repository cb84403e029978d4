"""One chunk of the delta rule, forward for its writes and backward for its gradients, in the terms of `delta_chunks`.

With G the gradient of the state after the chunk, and E_j the product of the decays after token j:

    du_j = (k_j E_j) G + sum over i >= j of (q_i D_ij . k_j) dout_i - sum over i > j of (k_i D_ij . k_j) dv_i
    dv_j = beta_j du_j

So a key reads with the cotangent -dv just as a query does with dout, and the two share every product. Decays are only
ever multiplied, so the gradient of a zero, negative or tiny one is exact.
"""

import operator
from typing import NamedTuple

from unifops.cpu.kernels.matrices import (
    add_product,
    clear,
    corner,
    decay_and_add,
    even_lines,
    flip,
    flipped,
    line,
    new_matrix,
    pitch_for,
    scale_line,
    set_product,
    upright,
)
from unifops.cpu.kernels.native import F32, Floats, Variable, inline, loop, primitive, read, routine, shuffle
from unifops.cpu.kernels.simd import dot, fma, load, splat, store
from unifops.cpu.kernels.team import Worker, ceil_to, scratch
from unifops.cpu.kernels.tensors import CACHE_LINE, address_of, prefetch_line
from unifops.cpu.kernels.tile import Matrix, fold_each
from unifops.cpu.target import LANES

CHUNK = 16
_GROUP = LANES // 2  # earlier keys that meet a token's key and query at once


class Record(NamedTuple):
    """What the way back needs of a chunk. Matrices of pairs have a line for each token's key, then one for its query.

    Attributes:
        state: The one before the chunk, transposed.
        heads: Pairs, normalised and scaled.
        errors: Each token's value, which `advance` turns into its write before beta.
        overlaps: Pairs, times `D_ij k_j` in column j.
    """

    state: Matrix
    heads: Matrix
    decays: Matrix
    errors: Matrix
    overlaps: Matrix
    betas: Floats


class Bench(NamedTuple):
    """One thread's room for a head and the chunk at hand.

    Attributes:
        gradient: That of the state.
        since: D_i in line i + 1, below a line of ones.
        readers: Pairs, times D_i.
        writers: Each key times E_j.
        cotangents: Pairs of -dv and dout.
        d_readers: The cotangents times the state, which are the gradient of `readers`; and so on.
    """

    key_dim: int
    value_dim: int
    state: Matrix
    gradient: Matrix
    flipped_gradient: Matrix
    since: Matrix
    readers: Matrix
    writers: Matrix
    writes: Matrix
    flipped_writes: Matrix
    cotangents: Matrix
    d_readers: Matrix
    d_writers: Matrix
    d_overlaps: Matrix
    d_decays: Matrix
    d_since: Floats
    d_betas: Floats


@inline
def new_bench(worker: Worker, key_dim: int, value_dim: int) -> Bench:
    chunk = ceil_to(CHUNK, LANES)
    bench = Bench(
        key_dim,
        value_dim,
        new_matrix(worker, key_dim, value_dim),
        new_matrix(worker, key_dim, value_dim),
        new_matrix(worker, value_dim, key_dim),
        new_matrix(worker, chunk + 1, key_dim),
        new_matrix(worker, 2 * chunk, key_dim),
        new_matrix(worker, chunk, key_dim),
        new_matrix(worker, chunk, value_dim),
        new_matrix(worker, value_dim, chunk),
        new_matrix(worker, 2 * chunk, value_dim),
        new_matrix(worker, 2 * chunk, key_dim),
        new_matrix(worker, chunk, key_dim),
        new_matrix(worker, 2 * chunk, chunk),
        new_matrix(worker, chunk, key_dim),
        scratch(worker, key_dim),
        scratch(worker, chunk),
    )
    for channel in range(bench.since.pitch):
        bench.since.start[channel] = 1
    return bench


@primitive
def record_at(start: Floats, bench: Bench) -> Record:
    """The betas come last, and take `CHUNK` floats."""
    keys, values = pitch_for(bench.key_dim), pitch_for(bench.value_dim)
    shapes = (ceil_to(bench.value_dim, LANES), keys), (2 * CHUNK, keys), (CHUNK, keys), (CHUNK, values)
    matrices = []
    for rows, pitch in (*shapes, (2 * CHUNK, bench.d_overlaps.pitch)):
        matrices.append(Matrix(start, pitch))
        start = start + rows * pitch
    return Record._make((*matrices, start))


@routine
def advance(bench: Bench, record: Record, count: int) -> None:
    """Take the state through a chunk whose heads, decays, values and betas are staged."""
    key_dim, value_dim, state, writes = bench.key_dim, bench.value_dim, bench.state, bench.writes
    flip(record.state, state, key_dim, value_dim)
    for i in range(count):
        key = line(record.heads, 2 * i)
        for first in range(0, i, _GROUP):
            _overlap(bench, record, i, first)
        line(record.overlaps, 2 * i + 1)[i] = dot(key, key + record.heads.pitch, key_dim)
        scale_line(line(bench.writers, i), key, 1.0, key_dim)
    _decay(bench, record, count)
    set_product(writes, upright(even_lines(bench.readers)), state, count, key_dim, value_dim)
    for i in range(count):
        add_product(corner(writes, i, 0), upright(corner(record.overlaps, 2 * i, 0)), writes, 1, i, value_dim)
        error, write = line(record.errors, i), line(writes, i)
        for at in range(0, value_dim, LANES):
            store(error + at, load(error + at) - load(write + at))
        scale_line(write, error, record.betas[i], value_dim)
    decay_and_add(state, line(bench.since, count), flipped(bench.writers), writes, key_dim, count, value_dim)


@primitive
def _overlap(bench: Bench, record: Record, i: int, first: int) -> None:
    """Decay some earlier keys by token i, and multiply them by its pair. Columns from i on get junk."""
    sums = [Variable(splat(0.0)) for _ in range(LANES)]
    for at in loop(0, bench.key_dim, LANES):
        pair = [load(line(record.heads, 2 * i + part) + at) for part in range(2)]
        decay = load(line(record.decays, i) + at)
        for j in range(_GROUP):
            place = line(bench.writers, first + j) + at
            store(place, writer := load(place) * decay)
            for total, head in zip(sums[j::_GROUP], pair, strict=True):
                total.set(fma(writer, head, total.get()))
    both = fold_each([total.get() for total in sums], operator.add)
    for part in range(2):
        store(line(record.overlaps, 2 * i + part) + first, shuffle(both, range(part * _GROUP, (part + 1) * _GROUP)))


@primitive
def _decay(bench: Bench, record: Record, count: int) -> None:
    """Fill `since`, `readers` and `writers`."""
    for at in loop(0, bench.key_dim, LANES):
        since, after = Variable(splat(1.0)), Variable(splat(1.0))
        for i in loop(0, count):
            since.set(since.get() * load(line(record.decays, i) + at))
            store(line(bench.since, i + 1) + at, since.get())
            for part in (2 * i, 2 * i + 1):
                store(line(bench.readers, part) + at, load(line(record.heads, part) + at) * since.get())
            j = count - 1 - i
            store(line(bench.writers, j) + at, load(line(record.heads, 2 * j) + at) * after.get())
            after.set(after.get() * load(line(record.decays, j) + at))


@routine
def retreat(bench: Bench, record: Record, count: int, d_heads: Matrix) -> None:
    """Take the state's gradient back through a chunk whose dout is staged, and add that of its pairs to `d_heads`."""
    key_dim, value_dim, gradient, cotangents = bench.key_dim, bench.value_dim, bench.gradient, bench.cotangents
    _decay(bench, record, count)
    set_product(even_lines(cotangents), upright(bench.writers), gradient, count, key_dim, value_dim)
    for j in range(count - 1, -1, -1):
        later, error, d_write = 2 * j + 1, line(record.errors, j), corner(cotangents, 2 * j, 0)
        overlaps = flipped(corner(record.overlaps, later, j))
        add_product(d_write, overlaps, corner(cotangents, later, 0), 1, 2 * count - later, value_dim)
        bench.d_betas[j] = dot(d_write.start, error, value_dim)
        scale_line(d_write.start, d_write.start, -record.betas[j], value_dim)
        scale_line(line(bench.writes, j), error, record.betas[j], value_dim)

    flip(bench.flipped_writes, bench.writes, count, value_dim)
    set_product(bench.d_overlaps, upright(cotangents), bench.flipped_writes, 2 * count, value_dim, count)
    flip(bench.flipped_gradient, gradient, key_dim, value_dim)
    set_product(bench.d_writers, upright(bench.writes), bench.flipped_gradient, count, value_dim, key_dim)
    _sum_products(bench.d_since, record.state, bench.flipped_gradient, value_dim, key_dim)
    set_product(bench.d_readers, upright(cotangents), record.state, 2 * count, value_dim, key_dim)
    _undo_decays(bench, record, count, d_heads)
    decay_and_add(gradient, line(bench.since, count), flipped(bench.readers), cotangents, key_dim, 2 * count, value_dim)


@primitive
def _sum_products(target: Floats, a: Matrix, b: Matrix, rows: int, columns: int) -> None:
    """Down each column, but in the order of memory."""
    clear(Matrix(target, ceil_to(columns, LANES)), 1)
    for index in loop(0, rows):
        for at in loop(0, columns, LANES):
            store(target + at, fma(load(line(a, index) + at), load(line(b, index) + at), load(target + at)))


@primitive
def _undo_decays(bench: Bench, record: Record, count: int, d_heads: Matrix) -> None:
    """The adjoint of `_decay` and `_overlap`. `d_since` and `d_writers` go back with it, a token at a time.

    Meanwhile it fetches the record that lies before this one.
    """
    fetched = Variable(address_of(record.state.start))
    for step in loop(0, count):
        i = count - 1 - step
        parts = 2 * i, 2 * i + 1
        for at in loop(0, bench.key_dim, LANES):
            pair, d_pair = ([load(line(each, part) + at) for part in parts] for each in (record.heads, bench.d_readers))
            decay, before = load(line(record.decays, i) + at), load(line(bench.since, i) + at)
            d_since = fma(pair[0], d_pair[0], fma(pair[1], d_pair[1], load(bench.d_since + at)))
            store(bench.d_since + at, d_since * decay)
            d_decay, between = Variable(d_since * before), Variable(splat(1.0))
            sums = [Variable(each * before) for each in d_pair]  # these still lack token i's decay
            for back in loop(0, i):
                j = i - 1 - back
                for _ in range(2):
                    fetched.set(fetched.get() - CACHE_LINE)
                    prefetch_line(fetched.get())
                weights = [read(line(bench.d_overlaps, part) + j, F32) for part in parts]
                writer, place = load(line(record.heads, 2 * j) + at) * between.get(), line(bench.d_writers, j) + at
                d_writer = fma(pair[0], weights[0], fma(pair[1], weights[1], load(place)))
                for total, weight in zip(sums, weights, strict=True):
                    total.set(fma(writer, weight, total.get()))
                d_decay.set(fma(d_writer, writer, d_decay.get()))
                store(place, d_writer * decay)
                between.set(between.get() * load(line(record.decays, j) + at))
            own = read(line(bench.d_overlaps, parts[1]) + i, F32)
            rests = fma(pair[1], own, load(line(bench.d_writers, i) + at)), pair[0] * own
            for part, total, rest in zip(parts, sums, rests, strict=True):
                place = line(d_heads, part) + at
                store(place, load(place) + fma(total.get(), decay, rest))
            store(line(bench.d_decays, i) + at, d_decay.get())
