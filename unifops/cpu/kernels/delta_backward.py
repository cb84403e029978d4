"""The delta rule's gradients. A task runs a head forward again, keeping a record of each chunk, and then backward.

A long sequence is cut into segments, of which only the first states are kept until a segment's turn comes. The heads
that share a key head add up their gradients for it in order: in one task, or afterwards if that would idle threads.
"""

import math
from typing import NamedTuple

from unifops.cpu.kernels.delta import Inputs, Options
from unifops.cpu.kernels.delta_adjoint import CHUNK, Bench, Record, advance, new_bench, record_at, retreat
from unifops.cpu.kernels.matrices import add_line, clear, corner, line, scale_line
from unifops.cpu.kernels.native import Floats, inline, routine
from unifops.cpu.kernels.simd import dot, exp, fma, load, splat, store
from unifops.cpu.kernels.team import (
    Worker,
    ceil_div,
    ceil_to,
    flush_subnormals,
    kernel,
    scratch,
    shared_scratch,
    tasks,
    thread_count,
)
from unifops.cpu.kernels.tensors import Tensor, address_of, float_at, given, narrow, prefetch, row, skip, widen
from unifops.cpu.kernels.tile import Matrix
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, longest, sequence_at, time_of, tokens_before
from unifops.cpu.target import LANES
from unifops.reference.delta import L2_EPSILON

_RECORDED = 1 << 21  # floats per thread, or past that, about the square root of a sequence's
_AHEAD = 8


class Flow(NamedTuple):
    """The call's arrays, its results' cotangents, and the gradients that are wanted."""

    inputs: Inputs
    state: Tensor
    d_out: Tensor
    d_new_state: Tensor
    d_inputs: Inputs
    d_state: Tensor
    options: Options


class Head(NamedTuple):
    sequence: Sequence
    number: int
    key_head: int


class Tape(NamedTuple):
    """A line for each record of a segment of `length` tokens, and for each segment's first state."""

    length: int
    records: Matrix
    states: Matrix


@kernel
def gated_delta(worker: Worker, flow: Flow, tokens: Tokens) -> None:
    flush_subnormals()
    (_, _, key_heads, key_dim), (_, _, heads, value_dim) = flow.inputs.k.shape, flow.inputs.v.shape
    group, pitch, most = heads // key_heads, ceil_to(key_dim, LANES), longest(tokens)
    apart = group > 1 and thread_count(worker) > 1 and tokens.sequences * key_heads < 4 * thread_count(worker)
    bench = new_bench(worker, key_dim, value_dim)
    tape, own = _new_tape(worker, bench, most), Matrix(scratch(worker, 0 if apart else 2 * most * pitch), pitch)
    total = tokens_before(tokens, tokens.sequences)
    shared, members = Matrix(shared_scratch(worker, 2 * total * heads * pitch * apart), pitch), 1 if apart else group

    for task in tasks(worker, tokens.sequences * heads // members):
        head, sums = _head(tokens, task * members, heads, group), own
        if apart:
            sums = _sums_of(shared, tokens, head, heads)
        for member in range(members):
            _run(bench, tape, flow, Head(head.sequence, head.number + member, head.key_head), sums)
        if not apart:
            _finish(bench, flow, head, sums, group // members)
    for task in tasks(worker, tokens.sequences * key_heads * apart):
        head = _head(tokens, task * group, heads, group)
        _finish(bench, flow, head, _sums_of(shared, tokens, head, heads), group)
    for gradient in flow.d_inputs:
        clear_padding(worker, tokens, gradient)


@inline
def _head(tokens: Tokens, index: int, heads: int, group: int) -> Head:
    return Head(sequence_at(tokens, index // heads), index % heads, index % heads // group)


@inline
def _sums_of(shared: Matrix, tokens: Tokens, head: Head, heads: int) -> Matrix:
    before = tokens_before(tokens, head.sequence.number) * heads + head.number * head.sequence.count
    return corner(shared, 2 * before, 0)


@inline
def _new_tape(worker: Worker, bench: Bench, tokens: int) -> Tape:
    size = (address_of(record_at(bench.d_betas, bench).betas + CHUNK) - address_of(bench.d_betas)) // 4
    chunks, state = max(ceil_div(tokens, CHUNK), 1), bench.key_dim * bench.state.pitch
    kept = min(chunks, max(_RECORDED // size, int(math.sqrt(chunks))))
    records, states = scratch(worker, kept * size), scratch(worker, (chunks - 1) // kept * state)
    return Tape(kept * CHUNK, Matrix(records, size), Matrix(states, state))


@inline
def _run(bench: Bench, tape: Tape, flow: Flow, head: Head, sums: Matrix) -> None:
    count, state = head.sequence.count, bench.state.start
    _load_state(bench, bench.state, flow.state, head)
    _load_state(bench, bench.gradient, flow.d_new_state, head)
    # Out through the segments and back. They are aligned to the end, so that the one which is run only once is whole.
    chunks, kept = ceil_div(count, CHUNK), tape.length // CHUNK
    last = ceil_div(chunks, kept) - 1
    for turn in range(2 * last + 1):
        segment = min(turn, 2 * last - turn)
        stop = (chunks - (last - segment) * kept) * CHUNK
        start = max(stop - tape.length, 0)
        if turn != last:
            mark = line(tape.states, segment)
            scale_line(mark if turn < last else state, state if turn < last else mark, 1.0, tape.states.pitch)
        for first in range(start, stop, CHUNK):
            record = record_at(line(tape.records, (first - start) // CHUNK if turn >= last else 0), bench)
            _stage(record, flow, head, first, min(CHUNK, count - first))
            advance(bench, record, min(CHUNK, count - first))
        for first in range(stop - CHUNK, start - 1 if turn >= last else stop, -CHUNK):
            record = record_at(line(tape.records, (first - start) // CHUNK), bench)
            _pull(bench, record, flow, head, first, corner(sums, 2 * first, 0))
    for channel in range(bench.key_dim):
        target = row(flow.d_state, head.sequence.number, head.number, channel)
        narrow(target, line(bench.gradient, channel), bench.value_dim)


@routine
def _load_state(bench: Bench, target: Matrix, state: Tensor, head: Head) -> None:
    clear(target, bench.key_dim)
    for channel in range(bench.key_dim):
        widen(line(target, channel), row(state, head.sequence.number, head.number, channel), bench.value_dim)


@routine
def _stage(record: Record, flow: Flow, head: Head, first: int, count: int) -> None:
    (q, k, v, beta, gate), options, sequence = flow.inputs, flow.options, head.sequence
    b, key_dim, value_dim = sequence.row, k.shape[3], v.shape[3]
    for index in range(count):
        t = time_of(sequence, min(first + index + CHUNK, sequence.count - 1))
        for source, number in ((q, head.key_head), (k, head.key_head), (v, head.number), (gate, head.number)):
            prefetch(row(source, b, t, number), source.shape[3])
        t = time_of(sequence, first + index)
        for part, source in enumerate((k, q)):
            x = line(record.heads, 2 * index + part)
            widen(x, row(source, b, t, head.key_head), key_dim)
            scale_line(x, x, _inverse_norm(x, key_dim, options) * (options.scale if part else 1.0), key_dim)
        widen(line(record.errors, index), row(v, b, t, head.number), value_dim)
        record.betas[index], decay = float_at(row(beta, b, t), head.number), line(record.decays, index)
        widen(decay, row(gate, b, t, head.number), gate.shape[3])
        same = splat(float_at(row(gate, b, t), head.number) if given(gate) else 1.0)
        for at in range(0, key_dim, LANES):
            lanes = load(decay + at) if gate.shape[3] else same
            store(decay + at, exp(lanes) if options.gate_is_log else lanes)


@inline
def _inverse_norm(x: Floats, count: int, options: Options) -> float:
    return 1 / math.sqrt(dot(x, x, count) + L2_EPSILON) if options.normalise else 1.0


@routine
def _pull(bench: Bench, record: Record, flow: Flow, head: Head, first: int, sums: Matrix) -> None:
    sequence, (_, _, d_v, d_beta, d_gate), key_dim = head.sequence, flow.d_inputs, bench.key_dim
    b, count, value_dim = sequence.row, min(CHUNK, sequence.count - first), bench.value_dim
    for index in range(count):
        t = time_of(sequence, first + index)
        widen(line(bench.cotangents, 2 * index + 1), row(flow.d_out, b, t, head.number), value_dim)
        prefetch(row(d_v, b, t, head.number), value_dim)
    retreat(bench, record, count, sums)
    for index in range(count):
        prefetch(row(flow.d_out, b, time_of(sequence, max(first + index - CHUNK, 0)), head.number), value_dim)
        t, d_value, d_decay = time_of(sequence, first + index), line(bench.writes, index), line(bench.d_decays, index)
        scale_line(d_value, line(bench.cotangents, 2 * index), -1.0, value_dim)
        narrow(row(d_v, b, t, head.number), d_value, value_dim)
        narrow(skip(row(d_beta, b, t), head.number), bench.d_betas + index, 1)
        slopes = line(record.decays, index) if flow.options.gate_is_log else bench.since.start
        if d_gate.shape[3]:
            for at in range(0, key_dim, LANES):
                store(d_decay + at, load(d_decay + at) * load(slopes + at))
        else:
            d_decay[0] = dot(d_decay, slopes, key_dim)
        narrow(row(d_gate, b, t, head.number), d_decay, max(d_gate.shape[3], 1))


@routine
def _finish(bench: Bench, flow: Flow, head: Head, sums: Matrix, parts: int) -> None:
    """Add up the parts of a key head's gradients, undo the norm and the scale, and leave the first part zero."""
    sequence, options, key_dim, x = head.sequence, flow.options, bench.key_dim, bench.d_since
    for index in range(2 * sequence.count):
        source, target = (flow.inputs.q, flow.d_inputs.q) if index & 1 else (flow.inputs.k, flow.d_inputs.k)
        t = time_of(sequence, min(index // 2 + _AHEAD, sequence.count - 1))
        prefetch(row(source, sequence.row, t, head.key_head), key_dim * options.normalise)
        prefetch(row(target, sequence.row, t, head.key_head), key_dim)
        t, total, factor = time_of(sequence, index // 2), line(sums, index), options.scale if index & 1 else 1.0
        for part in range(1, parts):
            add_line(total, line(sums, 2 * part * sequence.count + index), key_dim)
        if options.normalise:
            widen(x, row(source, sequence.row, t, head.key_head), key_dim)
            inverse = _inverse_norm(x, key_dim, options)
            along, factor = splat(-dot(x, total, key_dim) * inverse * inverse), factor * inverse
            for at in range(0, key_dim, LANES):
                store(total + at, fma(load(x + at), along, load(total + at)))
        scale_line(total, total, factor, key_dim)
        narrow(row(target, sequence.row, t, head.key_head), total, key_dim)
        clear(corner(sums, index, 0), 1)
