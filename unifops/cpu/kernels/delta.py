"""The gated delta rule, token by token.

Columns of the state are independent, so a strip of them stays in the first-level cache for a block of tokens.
One sweep per token updates the strip, reads the output, and reads with the next token's key: three multiply-adds
per element. A per-head decay would make it four, so it is owed as one factor on the whole state instead, and is paid
only when that factor nears the edge of a safe range.
"""

import math
from typing import NamedTuple

from unifops.cpu.kernels.native import Floats, Vec, inline, routine
from unifops.cpu.kernels.simd import exp, first_lane, fma, lane_sum, load, load_strip, splat, splat_strip, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, tasks, thread_count
from unifops.cpu.kernels.tensors import (
    Tensor,
    address_of,
    copy_row,
    fill_zeros,
    float_at,
    floats,
    given,
    is_dense,
    narrow,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, sequence_at, time_of
from unifops.cpu.target import LANES, STRIP
from unifops.reference.delta import L2_EPSILON

_BLOCK = 32
_OWED_RANGE = 2.0**20

# What each token's sweep needs beside its rows: factors on the key's read, the write and the output, and a flag.
_ON_READ, _ON_WRITE, _ON_OUTPUT, _DECAYS, _FACTORS = range(5)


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


class Block(NamedTuple):
    """A block of tokens in float32, a row each. `readers` are the keys times any per-channel decays.

    Outputs replace `values`.
    """

    key_dim: int
    key_pitch: int
    value_pitch: int
    queries: Floats
    keys: Floats
    readers: Floats
    decays: Floats
    values: Floats
    factors: Floats


class Strip(NamedTuple):
    """`STRIP` columns of a state."""

    start: Floats
    pitch: int


@kernel
def gated_delta(
    worker: Worker, inputs: Inputs, state: Tensor, out: Tensor, new_state: Tensor, tokens: Tokens, options: Options
) -> None:
    _, heads, key_dim, value_dim = new_state.shape
    # Strips of one head share their staged tokens, unless splitting them is the only way to fill the threads.
    span = ceil_to(value_dim, STRIP) if tokens.sequences * heads >= 4 * thread_count(worker) else STRIP
    spans, pitch, rows = ceil_div(value_dim, span), ceil_to(key_dim, LANES), min(_BLOCK, tokens.time)
    queries, keys, decays = scratch(worker, rows * pitch), scratch(worker, rows * pitch), scratch(worker, rows * pitch)
    readers = scratch(worker, rows * pitch) if inputs.gate.shape[3] else keys
    values, factors = scratch(worker, rows * span), scratch(worker, rows * _FACTORS)
    block = Block(key_dim, pitch, span, queries, keys, readers, decays, values, factors)
    in_reach = _is_tiled(state) and _is_tiled(new_state)
    work = scratch(worker, 0 if in_reach and tokens.time == 1 else key_dim * span)

    for task in tasks(worker, tokens.sequences * heads * spans):
        sequence, head, column = (
            sequence_at(tokens, task // (heads * spans)),
            task // spans % heads,
            task % spans * span,
        )
        number, columns = sequence.number, min(span, value_dim - column)
        if not sequence.count:
            for channel in range(key_dim if new_state.address != state.address else 0):
                source = skip(row(state, number, head, channel), column)
                copy_row(skip(row(new_state, number, head, channel), column), source, columns)
            continue

        if not given(state):
            fill_zeros(address_of(work), 4 * key_dim * span)
        elif not in_reach:
            _transfer(work, state, number, head, column, columns, False)
        owed = 1.0
        for first in range(0, sequence.count, _BLOCK):
            count = min(_BLOCK, sequence.count - first)
            owed = _stage(block, inputs, options, sequence, first, count, head, column, columns, owed)
            for at in range(0, columns, STRIP):
                home = Strip(work + at * key_dim, STRIP)
                before = _strip_of(state, number, head, column + at) if in_reach and first == 0 else home
                closes = in_reach and first + count == sequence.count
                _advance(
                    block, count, at, before, home, _strip_of(new_state, number, head, column + at) if closes else home
                )
            for index in range(count):
                target = row(out, sequence.row, time_of(sequence, first + index), head)
                narrow(skip(target, column), values + index * span, columns)
        if not in_reach:
            _transfer(work, new_state, number, head, column, columns, True)
    clear_padding(worker, tokens, out)


@inline
def _is_tiled(state: Tensor) -> bool:
    """Whether sweeps can read and write whole strips of this state where it lies."""
    return is_dense(row(state, 0, 0, 0)) and given(state) and not (state.shape[3] % STRIP or row(state, 0, 0).step % 4)


@inline
def _strip_of(state: Tensor, number: int, head: int, column: int) -> Strip:
    return Strip(floats(skip(row(state, number, head, 0), column).address), row(state, number, head).step >> 2)


@routine
def _transfer(work: Floats, state: Tensor, number: int, head: int, column: int, columns: int, outward: bool) -> None:
    key_dim = state.shape[2]
    for at in range(0, columns, STRIP):
        for channel in range(key_dim):
            place, elements = (
                work + (at * key_dim + channel * STRIP),
                skip(row(state, number, head, channel), column + at),
            )
            if outward:
                narrow(elements, place, min(STRIP, columns - at))
            else:
                widen(place, elements, min(STRIP, columns - at))


@inline
def _stage(
    block: Block,
    inputs: Inputs,
    options: Options,
    sequence: Sequence,
    first: int,
    count: int,
    head: int,
    column: int,
    columns: int,
    owed: float,
) -> float:
    """Fill `block`. The true state is `owed` times the stored one; returns that factor after these tokens."""
    (q, k, v, beta, gate), key_dim, b = inputs, block.key_dim, sequence.row
    key_head = head // (v.shape[2] // k.shape[2])
    for index in range(count):
        t, at = time_of(sequence, first + index), index * block.key_pitch
        widen(block.queries + at, row(q, b, t, key_head), key_dim)
        widen(block.keys + at, row(k, b, t, key_head), key_dim)
        widen(block.values + index * block.value_pitch, skip(row(v, b, t, head), column), columns)
        if gate.shape[3]:
            widen(block.decays + at, row(gate, b, t, head), key_dim)

    for index in range(count):
        t, at = time_of(sequence, first + index), index * block.key_pitch
        if gate.shape[3]:
            for channel in range(at, at + key_dim, LANES):
                decay = load(block.decays + channel)
                decay = exp(decay) if options.gate_is_log else decay
                store(block.decays + channel, decay)
                store(block.readers + channel, decay * load(block.keys + channel))
        elif given(gate):
            value = float_at(row(gate, b, t), head)
            owed *= first_lane(exp(splat(value))) if options.gate_is_log else value

        key_norm = _inverse_norm(block.keys + at, key_dim) if options.normalise else 1.0
        query_norm = _inverse_norm(block.queries + at, key_dim) if options.normalise else 1.0
        factors = block.factors + index * _FACTORS
        factors[_ON_READ], factors[_DECAYS] = -owed * key_norm, gate.shape[3]
        if owed != 1 and (first + index + 1 == sequence.count or not 1 / _OWED_RANGE < abs(owed) < _OWED_RANGE):
            for channel in range(at, at + key_dim, LANES):
                store(block.decays + channel, splat(owed))
            factors[_DECAYS], owed = 1, 1.0
        factors[_ON_WRITE] = float_at(row(beta, b, t), head) * key_norm / owed
        factors[_ON_OUTPUT] = options.scale * query_norm * owed
    return owed


@inline
def _inverse_norm(x: Floats, count: int) -> float:
    squares = splat(0)
    for at in range(0, count, LANES):
        squares = fma(load(x + at), load(x + at), squares)
    return 1 / math.sqrt(lane_sum(squares) + L2_EPSILON)


@routine
def _advance(block: Block, count: int, column: int, before: Strip, home: Strip, after: Strip) -> None:
    """Take a strip from `before` to `after` through `count` tokens, keeping it at `home` in between."""
    read = splat_strip(0)
    for channel in range(block.key_dim):
        read = fma(block.readers[channel], load_strip(before.start + channel * before.pitch), read)
    for index in range(count):
        factors, value = block.factors + index * _FACTORS, block.values + (index * block.value_pitch + column)
        write = fma(factors[_ON_READ], read, load_strip(value)) * factors[_ON_WRITE]
        source, target = before if index == 0 else home, after if index == count - 1 else home
        at, following = index * block.key_pitch, min(index + 1, count - 1) * block.key_pitch
        if factors[_DECAYS]:
            output, read = _sweep(block, at, following, source, target, write, block.decays + at)
        else:
            output, read = _sweep(block, at, following, source, target, write, None)
        store(value, output * factors[_ON_OUTPUT])


@inline
def _sweep(
    block: Block, at: int, following: int, source: Strip, target: Strip, write: Vec, decays: Floats | None
) -> tuple[Vec, Vec]:
    key, query, reader = block.keys + at, block.queries + at, block.readers + following
    output, read = splat_strip(0), splat_strip(0)
    for channel in range(block.key_dim):
        state = load_strip(source.start + channel * source.pitch)
        if decays is not None:
            state = state * decays[channel]
        state = fma(key[channel], write, state)
        store(target.start + channel * target.pitch, state)
        output, read = fma(query[channel], state, output), fma(reader[channel], state, read)
    return output, read
