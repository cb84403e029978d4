"""The gated delta rule, token by token.

Columns of the state are independent, so a strip of them stays in the first-level cache for a block of tokens.
"""

import math
from typing import NamedTuple

from unifops.cpu.kernels.columns import is_transposed, narrow_columns, widen_columns
from unifops.cpu.kernels.delta_sweeps import (
    DECAYS,
    FACTORS,
    ON_OUTPUT,
    ON_READ,
    ON_WRITE,
    WIDE_STRIP,
    Block,
    Strip,
    advance,
    first_read,
    step,
)
from unifops.cpu.kernels.native import Floats, inline, routine
from unifops.cpu.kernels.simd import dot, exp, first_lane, load, splat, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, tasks, thread_count
from unifops.cpu.kernels.tensors import (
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
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, sequence_at, time_of
from unifops.cpu.target import LANES, STRIP
from unifops.reference.delta import L2_EPSILON

_BLOCK = 16
_OWED_RANGE = 2.0**10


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
    # Strips of one head share their staged tokens, unless splitting them is the only way to fill the threads.
    narrowest = STRIP if value_dim % WIDE_STRIP else WIDE_STRIP
    span = ceil_to(value_dim, STRIP) if tokens.sequences * heads >= 4 * thread_count(worker) else narrowest
    spans, pitch, rows = ceil_div(value_dim, span), ceil_to(key_dim, LANES), min(_BLOCK, tokens.time)
    queries, keys, decays = scratch(worker, rows * pitch), scratch(worker, rows * pitch), scratch(worker, rows * pitch)
    readers = scratch(worker, rows * pitch) if inputs.gate.shape[3] else keys
    values, factors = scratch(worker, rows * span), scratch(worker, rows * FACTORS)
    block = Block(key_dim, pitch, span, queries, keys, readers, decays, values, factors)
    work = scratch(worker, 0 if _is_tiled(state) and _is_tiled(new_state) and tokens.time == 1 else pitch * span)

    for index in tasks(worker, tokens.sequences * heads * spans):
        number, head, column = index // (heads * spans), index // spans % heads, index % spans * span
        key_head = head // (heads // inputs.k.shape[2])
        task = Task(sequence_at(tokens, number), head, key_head, column, min(span, value_dim - column))
        if task.sequence.count:
            _run(task, block, inputs, options, state, out, new_state, work)
        elif new_state.address != state.address:
            for channel in range(key_dim):
                copy_row(_state_row(new_state, task, channel), _state_row(state, task, channel), task.columns)
    clear_padding(worker, tokens, out)


@inline
def _run(
    task: Task, block: Block, inputs: Inputs, options: Options, old: Tensor, out: Tensor, new: Tensor, work: Floats
) -> None:
    """Take the state from `old` to `new`, keeping it in `work` in between."""
    sequence, owed = task.sequence, 1.0
    lone = sequence.count == 1 and new.shape[3] % WIDE_STRIP == 0
    width = task.columns if lone else STRIP
    if not given(old):
        fill_zeros(address_of(work), 4 * block.key_pitch * block.value_pitch)
    elif not _is_tiled(old):
        _transfer(work, width, old, task, False)

    for first in range(0, sequence.count, _BLOCK):
        count = min(_BLOCK, sequence.count - first)
        owed = _stage(block, inputs, options, task, first, count, owed)
        opens, closes = first == 0 and _is_tiled(old), first + count == sequence.count and _is_tiled(new)
        for at in range(0, task.columns, width):
            home = Strip(work + at * block.key_pitch, width)
            source, last = _strip_of(old, task, at) if opens else home, _strip_of(new, task, at) if closes else home
            if lone:
                step(block, width, source, last)
                continue
            recalled = first_read(block, source)
            for index in range(count):
                if at == 0 and first + index + _BLOCK < sequence.count:
                    _prefetch_token(inputs, out, task, time_of(sequence, first + index + _BLOCK))
                following, target = (index, last) if index == count - 1 else (index + 1, home)
                recalled, source = advance(block, index, following, at, recalled, source, target), home
        for index in range(count):
            place = _token_row(out, task, time_of(sequence, first + index))
            narrow(place, block.values + index * block.value_pitch, task.columns)

    if not _is_tiled(new):
        _transfer(work, width, new, task, True)


@inline
def _is_tiled(state: Tensor) -> bool:
    """Whether sweeps can read and write whole strips of this state where it lies."""
    return is_dense(row(state, 0, 0, 0)) and given(state) and not (state.shape[3] % STRIP or row(state, 0, 0).step % 4)


@inline
def _state_row(state: Tensor, task: Task, channel: int) -> Row:
    return skip(row(state, task.sequence.number, task.head, channel), task.column)


@inline
def _token_row(values: Tensor, task: Task, t: int) -> Row:
    return skip(row(values, task.sequence.row, t, task.head), task.column)


@inline
def _strip_of(state: Tensor, task: Task, at: int) -> Strip:
    return Strip(floats(_state_row(state, task, 0).address) + at, row(state, 0, 0).step >> 2)


@routine
def _transfer(work: Floats, width: int, state: Tensor, task: Task, outward: bool) -> None:
    """`work` holds one strip of `width` columns after another."""
    key_dim = state.shape[2]
    for at in range(0, task.columns, width):
        strip, count = work + at * ceil_to(key_dim, LANES), min(width, task.columns - at)
        first = skip(_state_row(state, task, 0), at)
        if not is_transposed(first, row(state, 0, 0).step):
            for channel in range(key_dim):
                elements = skip(_state_row(state, task, channel), at)
                if outward:
                    narrow(elements, strip + channel * width, count)
                else:
                    widen(strip + channel * width, elements, count)
        elif outward:
            narrow_columns(first, strip, width, key_dim, count)
        else:
            widen_columns(strip, width, first, key_dim, count)


@inline
def _prefetch_token(inputs: Inputs, out: Tensor, task: Task, t: int) -> None:
    """One head's rows lie pages apart, where the processor does not look ahead by itself."""
    (q, k, v, _, gate), b = inputs, task.sequence.row
    prefetch(row(q, b, t, task.key_head), q.shape[3])
    prefetch(row(k, b, t, task.key_head), k.shape[3])
    prefetch(row(gate, b, t, task.head), gate.shape[3])
    prefetch(_token_row(v, task, t), task.columns)
    prefetch(_token_row(out, task, t), task.columns)


@inline
def _stage(block: Block, inputs: Inputs, options: Options, task: Task, first: int, count: int, owed: float) -> float:
    """Fill `block`. The true state is `owed` times the stored one; returns that factor after these tokens."""
    (q, k, v, beta, gate), key_dim, sequence, b = inputs, block.key_dim, task.sequence, task.sequence.row
    for index in range(count):
        t, at = time_of(sequence, first + index), index * block.key_pitch
        widen(block.queries + at, row(q, b, t, task.key_head), key_dim)
        widen(block.keys + at, row(k, b, t, task.key_head), key_dim)
        widen(block.values + index * block.value_pitch, _token_row(v, task, t), task.columns)
        if gate.shape[3]:
            widen(block.decays + at, row(gate, b, t, task.head), key_dim)

    for index in range(count):
        t, at = time_of(sequence, first + index), index * block.key_pitch
        if gate.shape[3]:
            for channel in range(at, at + key_dim, LANES):
                decay = load(block.decays + channel)
                decay = exp(decay) if options.gate_is_log else decay
                store(block.decays + channel, decay)
                store(block.readers + channel, decay * load(block.keys + channel))
        elif given(gate):
            value = float_at(row(gate, b, t), task.head)
            owed *= first_lane(exp(splat(value))) if options.gate_is_log else value

        key_norm = _inverse_norm(block.keys + at, key_dim) if options.normalise else 1.0
        query_norm = _inverse_norm(block.queries + at, key_dim) if options.normalise else 1.0
        factors = block.factors + index * FACTORS
        factors[ON_READ], factors[DECAYS] = -owed * key_norm, gate.shape[3]
        is_due = first + index + 1 == sequence.count or not 1 / _OWED_RANGE < abs(owed) < _OWED_RANGE
        if is_due and not gate.shape[3]:
            for channel in range(at, at + key_dim, LANES):
                store(block.decays + channel, splat(owed))
            factors[DECAYS], owed = 1, 1.0
        factors[ON_WRITE] = float_at(row(beta, b, t), task.head) * key_norm / owed
        factors[ON_OUTPUT] = options.scale * query_norm * owed
    return owed


@inline
def _inverse_norm(x: Floats, count: int) -> float:
    return 1 / math.sqrt(dot(x, x, count) + L2_EPSILON)
