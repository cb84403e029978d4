"""The gated delta rule. Columns of a state are independent, so a task takes some of one head's through all tokens."""

import math
from typing import NamedTuple

from unifops.cpu.kernels.columns import turn
from unifops.cpu.kernels.delta_chunks import CHUNK, OVERLAPS, READS, Chunk, rounded_up, run_chunk
from unifops.cpu.kernels.native import Floats, inline, routine
from unifops.cpu.kernels.simd import dot, exp, first_lane, load, splat, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, tasks, thread_count
from unifops.cpu.kernels.tensors import (
    FLOAT32,
    Row,
    Tensor,
    address_of,
    copy_row,
    fill_zeros,
    float_at,
    floats,
    given,
    is_dense,
    narrow,
    prefetch,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import TILE_COLUMNS, Matrix
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, sequence_at, time_of
from unifops.cpu.target import LANES
from unifops.reference.delta import L2_EPSILON

_CACHED_BYTES = 1 << 24


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    gate: Tensor


class Options(NamedTuple):
    scale: float
    gate_is_log: bool
    normalise: bool


class Task(NamedTuple):
    """`columns` of one head's state, from `column` on."""

    sequence: Sequence
    head: int
    key_head: int
    column: int
    columns: int


@kernel
def gated_delta(
    worker: Worker, inputs: Inputs, state: Tensor, out: Tensor, new_state: Tensor, tokens: Tokens, options: Options
) -> None:
    _, heads, key_dim, value_dim = new_state.shape
    span = _span(value_dim, tokens.sequences * heads, thread_count(worker))
    spans, pitch, rows = ceil_div(value_dim, span), ceil_to(key_dim, LANES), rounded_up(tokens.time)
    chunk = Chunk(
        key_dim,
        pitch,
        scratch(worker, 2 * rows * pitch),
        scratch(worker, rows * pitch),
        scratch(worker, rows * pitch),
        Matrix(scratch(worker, rows * span), span),
        scratch(worker, OVERLAPS),
        scratch(worker, READS),
        scratch(worker, 2 * CHUNK + LANES),
    )
    direct = _is_direct(state) and _is_direct(new_state) and tokens.time <= CHUNK
    work = Matrix(scratch(worker, 0 if direct else key_dim * (span | LANES)), span | LANES)  # an odd count of vectors

    for index in tasks(worker, tokens.sequences * heads * spans):
        number, head, column = index // (heads * spans), index // spans % heads, index % spans * span
        key_head = head // (heads // inputs.k.shape[2])
        task = Task(sequence_at(tokens, number), head, key_head, column, min(span, value_dim - column))
        if task.sequence.count:
            _run(task, chunk, inputs, options, state, out, new_state, work)
        elif new_state.address != state.address:
            for channel in range(key_dim):
                copy_row(_state_row(new_state, task, channel), _state_row(state, task, channel), task.columns)
    clear_padding(worker, tokens, out)


@inline
def _span(value_dim: int, states: int, threads: int) -> int:
    """Columns per task. Each task stages the tokens anew, so a head is split only to fill the threads."""
    span = ceil_to(value_dim, LANES)
    while span > LANES and states * ceil_div(value_dim, span) < (4 * threads if span > TILE_COLUMNS else threads):
        span = ceil_to(span // 2, TILE_COLUMNS if span > TILE_COLUMNS else LANES)
    return span


@inline
def _run(
    task: Task, chunk: Chunk, inputs: Inputs, options: Options, old: Tensor, out: Tensor, new: Tensor, work: Matrix
) -> None:
    """Take the state from `old` to `new`, keeping it in `work` in between."""
    sequence, source = task.sequence, _matrix_of(old, task) if _is_direct(old) else work
    if not given(old):
        fill_zeros(address_of(work.start), 4 * chunk.key_dim * work.pitch)
    elif not _is_direct(old):
        _transfer(work, old, task, False)
    # A few tokens on states that no cache holds are bound by memory, so the next head's is fetched meanwhile.
    is_cold = _is_direct(old) and sequence.count <= CHUNK and old.shape[0] * row(old).step > _CACHED_BYTES
    ahead = max(row(old, 0).step, 0) if is_cold else 0

    for first in range(0, sequence.count, CHUNK):
        count = min(CHUNK, sequence.count - first)
        _stage(chunk, inputs, options, task, first, count)
        target = _matrix_of(new, task) if first + count == sequence.count and _is_direct(new) else work
        run_chunk(chunk, count, task.columns, source, target, ahead)
        source = work
        for index in range(count):
            place = _token_row(out, task, time_of(sequence, first + index))
            narrow(place, chunk.values.start + index * chunk.values.pitch, task.columns)
            if first + index + 2 * CHUNK < sequence.count:
                t = time_of(sequence, first + index + 2 * CHUNK)
                prefetch(_token_row(inputs.v, task, t), task.columns)
                prefetch(_token_row(out, task, t), task.columns)

    if not _is_direct(new):
        _transfer(work, new, task, True)


@inline
def _is_direct(state: Tensor) -> bool:
    """Whether whole vectors of this state can be read and written where it lies."""
    return is_dense(row(state, 0, 0, 0)) and given(state) and not (state.shape[3] % LANES or row(state, 0, 0).step % 4)


@inline
def _state_row(state: Tensor, task: Task, channel: int) -> Row:
    return skip(row(state, task.sequence.number, task.head, channel), task.column)


@inline
def _token_row(values: Tensor, task: Task, t: int) -> Row:
    return skip(row(values, task.sequence.row, t, task.head), task.column)


@inline
def _matrix_of(state: Tensor, task: Task) -> Matrix:
    return Matrix(floats(_state_row(state, task, 0).address), row(state, 0, 0).step >> 2)


@routine
def _transfer(work: Matrix, state: Tensor, task: Task, outward: bool) -> None:
    key_dim, lines = state.shape[2], Row(address_of(work.start), FLOAT32, 4 * work.pitch)
    if is_dense(row(state, 0, 0)) and outward:  # transposed, as MLX and ggml keep it
        turn(_state_row(state, task, 0), lines, key_dim, task.columns)
    elif is_dense(row(state, 0, 0)):
        turn(lines, _state_row(state, task, 0), task.columns, key_dim)
    else:
        for channel in range(key_dim):
            kept, stored = Row(skip(lines, channel).address, FLOAT32, 4), _state_row(state, task, channel)
            copy_row(stored if outward else kept, kept if outward else stored, task.columns)


@routine
def _stage(chunk: Chunk, inputs: Inputs, options: Options, task: Task, first: int, count: int) -> None:
    (q, k, v, beta, gate), key_dim, pitch, b = inputs, chunk.key_dim, chunk.pitch, task.sequence.row
    for index in range(rounded_up(count)):
        key, decay = chunk.readers + 2 * index * pitch, chunk.decays + index * pitch
        value = chunk.values.start + index * chunk.values.pitch
        if index >= count:
            fill_zeros(address_of(key), 8 * pitch)
            fill_zeros(address_of(value), 4 * chunk.values.pitch)
            _fill(decay, 1.0, key_dim)
            chunk.factors[index] = 0
            continue
        # One head's rows lie pages apart, where the processor does not look ahead. It drops a long burst of requests.
        if first + index + CHUNK < task.sequence.count:
            t = time_of(task.sequence, first + index + CHUNK)
            prefetch(row(q, b, t, task.key_head), key_dim)
            prefetch(row(k, b, t, task.key_head), key_dim)
            prefetch(row(gate, b, t, task.head), gate.shape[3])
        t = time_of(task.sequence, first + index)
        widen(key, row(k, b, t, task.key_head), key_dim)
        widen(key + pitch, row(q, b, t, task.key_head), key_dim)
        widen(value, _token_row(v, task, t), task.columns)
        if gate.shape[3]:
            widen(decay, row(gate, b, t, task.head), key_dim)
            for at in range(0, key_dim if options.gate_is_log else 0, LANES):
                store(decay + at, exp(load(decay + at)))
        elif given(gate):
            factor = float_at(row(gate, b, t), task.head)
            _fill(decay, first_lane(exp(splat(factor))) if options.gate_is_log else factor, key_dim)
        else:
            _fill(decay, 1.0, key_dim)
        chunk.factors[index], chunk.factors[CHUNK + index] = float_at(row(beta, b, t), task.head), options.scale
        if options.normalise:
            chunk.factors[CHUNK + index] *= _inverse_norm(key + pitch, key_dim)
            factors = splat(_inverse_norm(key, key_dim))
            for at in range(0, key_dim, LANES):
                store(key + at, load(key + at) * factors)


@inline
def _fill(target: Floats, value: float, count: int) -> None:
    for at in range(0, count, LANES):
        store(target + at, splat(value))


@inline
def _inverse_norm(x: Floats, count: int) -> float:
    return 1 / math.sqrt(dot(x, x, count) + L2_EPSILON)
