"""Attention's gradients, through the rotation and the cache. Query heads are folded into rows, as in `attention`.

A block of rows keeps its scores for all the keys that it sees, so it needs nothing from the forward pass, and takes
five products. A task is a key head, whose blocks add to the keys' gradients in order. If that would idle threads,
blocks of rows and then spans of keys are the tasks, which takes seven products and gives the same bits.
"""

import math
from typing import NamedTuple

from unifops.cpu.kernels.attention import Rules, visible_span
from unifops.cpu.kernels.attention_adjoint import (
    KEYS,
    ROWS,
    Block,
    Held,
    Patch,
    Totals,
    new_block,
    pull,
    score,
    total_up,
    weigh,
)
from unifops.cpu.kernels.matrices import add_line, clear, corner, flip, line, pitch_for, scale_line
from unifops.cpu.kernels.native import Floats, Ints, inline, primitive, routine
from unifops.cpu.kernels.rope import Angles, Turn, aim, new_turn, rotate
from unifops.cpu.kernels.rope_backward import aim_back
from unifops.cpu.kernels.simd import all_finite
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
from unifops.cpu.kernels.tensors import (
    Row,
    Tensor,
    address_of,
    fill_zeros,
    float_at,
    given,
    integer_at,
    integers,
    item_size,
    narrow,
    prefetch,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import Matrix
from unifops.cpu.kernels.tokens import Sequence, Tokens, bisect, clear_padding, sequence_at, time_of
from unifops.cpu.target import LANES

_SPAN = 3 * KEYS
_APART_COST = 1.6  # seven products for five, and loading the rows again
_AHEAD = 8


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    old_keys: Tensor
    old_values: Tensor


class Flow(NamedTuple):
    """The call's arrays, its results' cotangents, and the gradients that are wanted. `lengths` are the old cache's."""

    inputs: Inputs
    d_out: Tensor
    d_keys: Tensor
    d_values: Tensor
    d_inputs: Inputs
    d_sinks: Tensor
    queries: Tokens
    keys: Tokens
    lengths: Tensor
    angles: Angles
    rules: Rules


class Head(NamedTuple):
    """One key head of a sequence. Its `keys` are the `cached` ones and then the `fresh` tokens of this call."""

    queries: Sequence
    fresh: Sequence
    keys: Sequence
    cached: int
    number: int
    group: int
    rows: int


class Space(NamedTuple):
    """`totals` has a line for each block of rows, and `block_starts` says where each sequence's blocks start."""

    block: Block
    turn: Turn
    spare: Floats
    totals: Matrix
    block_starts: Ints


@kernel
def attend(worker: Worker, flow: Flow) -> None:
    flush_subnormals()
    (_, _, heads, dim), value_dim, sequences = flow.inputs.k.shape, flow.inputs.v.shape[3], flow.queries.sequences
    block_starts, span_starts = integers(scratch(worker, 2 * sequences)), integers(scratch(worker, 2 * sequences))
    held_starts, size = integers(scratch(worker, 2 * sequences)), _held_size(dim, value_dim)
    most, work, heaviest, window = 0, 0.0, 1.0, flow.rules.window
    for number in range(sequences):
        head = _head(flow, number * heads)
        block_starts[number + 1] = block_starts[number] + heads * ceil_div(head.rows, ROWS)
        span_starts[number + 1] = span_starts[number] + heads * ceil_div(head.keys.count, _SPAN)
        held_starts[number + 1] = held_starts[number] + heads * ceil_to(head.keys.count * size, LANES)
        load = float(head.rows) * min(head.keys.count, window or head.keys.count)
        most, work, heaviest = max(most, head.keys.count), work + heads * load, max(heaviest, load)
    share = work / thread_count(worker)
    apart = share * _APART_COST < heaviest * math.ceil(share / heaviest) and thread_count(worker) > 1

    tallied = block_starts[sequences] * 4 * ROWS
    shared = shared_scratch(worker, tallied + held_starts[sequences] * apart)
    seen = min(most, window + ROWS) if window else most
    block = new_block(worker, dim, value_dim, seen, flow.rules.softcap, given(flow.rules.mask))
    spare = scratch(worker, max(dim, value_dim, 4 * ROWS))
    space = Space(block, new_turn(worker, flow.angles), spare, Matrix(shared, 4 * ROWS), block_starts)
    own = scratch(worker, 0 if apart else most * size)

    for task in tasks(worker, 0 if apart else sequences * heads):
        head = _head(flow, task)
        held = _held_at(own, head, block)
        _stage_keys(space, flow, head, held, 0, head.keys.count)
        for top in range(0, head.rows, ROWS):
            _by_rows(space, flow, head, held, top, True)
        _write_keys(space, flow, head, held, 0, head.keys.count)
    for phase in range(3 * apart):
        starts = block_starts if phase == 1 else span_starts
        for task in tasks(worker, starts[sequences]):
            number = bisect(starts, sequences, task)
            parts = (starts[number + 1] - starts[number]) // heads
            head, part = _head(flow, number * heads + (task - starts[number]) // parts), (task - starts[number]) % parts
            before = held_starts[number] + head.number * ceil_to(head.keys.count * size, LANES)
            held = _held_at(shared + (tallied + before), head, block)
            first, last = part * _SPAN, min((part + 1) * _SPAN, head.keys.count)
            if phase == 0:
                _stage_keys(space, flow, head, held, first, last)
            elif phase == 1:
                _by_rows(space, flow, head, held, (parts - 1 - part) * ROWS, False)  # the longest first
            else:
                _by_keys(space, flow, head, held, first, last)
                _write_keys(space, flow, head, held, first, last)

    for task in tasks(worker, sequences * heads + flow.d_sinks.shape[0]):
        if task < sequences * heads:
            _clear_unused(flow, _head(flow, task))
        else:
            _sum_sinks(space, flow, task - sequences * heads)
    for tokens, gradient in (
        (flow.queries, flow.d_inputs.q),
        (flow.keys, flow.d_inputs.k),
        (flow.keys, flow.d_inputs.v),
    ):
        clear_padding(worker, tokens, gradient)


@routine
def _head(flow: Flow, index: int) -> Head:
    heads = flow.inputs.k.shape[2]
    number, group = index // heads, flow.inputs.q.shape[2] // heads
    queries, fresh = sequence_at(flow.queries, number), sequence_at(flow.keys, number)
    cached = integer_at(row(flow.lengths), number) if given(flow.lengths) else 0
    keys = Sequence(number, fresh.row, cached + fresh.count, fresh.order, fresh.origin)
    return Head(queries, fresh, keys, cached, index % heads, group, queries.count * group)


def _held_pitches(dim: int, value_dim: int) -> tuple[int, ...]:
    """`rotate` writes back up to a vector past a key, which must not be the start of another thread's."""
    return (pitch_for(dim + LANES), pitch_for(value_dim)) * 2


@primitive
def _held_size(dim: int, value_dim: int) -> int:
    """Floats per key."""
    return sum(_held_pitches(dim, value_dim)) + 1


@primitive
def _held_at(start: Floats, head: Head, block: Block) -> Held:
    matrices = []
    for pitch in _held_pitches(block.dim, block.value_dim):
        matrices.append(Matrix(start, pitch))
        start = start + head.keys.count * pitch
    return Held._make((*matrices, start))


@inline
def _totals_of(space: Space, head: Head, top: int) -> Totals:
    before = space.block_starts[head.queries.number] + head.number * ceil_div(head.rows, ROWS)
    return _totals_at(line(space.totals, before + top // ROWS))


@primitive
def _totals_at(start: Floats) -> Totals:
    return Totals(*(start + at for at in range(0, 4 * ROWS, ROWS)))


@routine
def _key_row(new: Tensor, old: Tensor, head: Head, rank: int) -> Row:
    if rank < head.cached:
        return row(old, head.fresh.number, head.number, rank)
    return row(new, head.fresh.row, time_of(head.fresh, rank - head.cached), head.number)


@routine
def _query_row(source: Tensor, head: Head, index: int) -> Row:
    rank, member = divmod(min(index, head.rows - 1), head.group)
    return row(source, head.queries.row, time_of(head.queries, rank), head.number * head.group + member)


@routine
def _stage_keys(space: Space, flow: Flow, head: Head, held: Held, first: int, last: int) -> None:
    (_, k, v, old_keys, old_values), dim = flow.inputs, space.block.dim
    for rank in range(first, last):
        for new, old, target in ((k, old_keys, held.k), (v, old_values, held.v)):
            prefetch(_key_row(new, old, head, min(rank + _AHEAD, last - 1)), new.shape[3])
            widen(line(target, rank), _key_row(new, old, head, rank), new.shape[3])
        key = line(held.k, rank)
        if space.turn.pairs and rank >= head.cached:
            aim(space.turn, flow.angles, head.fresh, rank - head.cached)
            rotate(key, space.turn)
            cached = Row(address_of(space.spare), k.kind, item_size(k))  # queries saw it rounded
            narrow(cached, key, dim)
            widen(key, cached, dim)
        held.taints[rank] = 0 if all_finite(key, dim) else math.nan
        if held.taints[rank] != 0:
            clear(corner(held.k, rank, 0), 1)
    clear(corner(held.d_k, first, 0), last - first)
    clear(corner(held.d_v, first, 0), last - first)


@routine
def _write_keys(space: Space, flow: Flow, head: Head, held: Held, first: int, last: int) -> None:
    _, d_k, d_v, d_old_keys, d_old_values = flow.d_inputs
    parts = (d_k, d_old_keys, flow.d_keys, held.d_k), (d_v, d_old_values, flow.d_values, held.d_v)
    for rank in range(first, last):
        for part, (new, old, cotangent, sums) in enumerate(parts):
            size = space.block.value_dim if part else space.block.dim
            prefetch(_key_row(new, old, head, min(rank + _AHEAD, last - 1)), size)
            if given(cotangent):
                widen(space.spare, row(cotangent, head.fresh.number, head.number, rank), size)
                add_line(line(sums, rank), space.spare, size)
            if space.turn.pairs and rank >= head.cached and not part:
                aim_back(space.turn, flow.angles, head.fresh, rank - head.cached)
                rotate(line(sums, rank), space.turn)
            narrow(_key_row(new, old, head, rank), line(sums, rank), size)


@routine
def _reach(flow: Flow, head: Head, top: int) -> Patch:
    """The rows from `top`, and all the keys that they see."""
    rows = min(ROWS, head.rows - top)
    first, _ = visible_span(head.queries, head.keys, flow.rules, top // head.group)
    _, last = visible_span(head.queries, head.keys, flow.rules, (top + rows - 1) // head.group)
    return Patch(rows, first, last - first, 0)


@routine
def _load_rows(space: Space, flow: Flow, head: Head, top: int, rows: int) -> None:
    block, rules = space.block, flow.rules
    for index in range(rows):
        rank, member = divmod(top + index, head.group)
        for source, target in ((flow.inputs.q, block.q), (flow.d_out, block.d_out)):
            prefetch(_query_row(source, head, top + index + _AHEAD), source.shape[3])
            widen(line(target, index), _query_row(source, head, top + index), source.shape[3])
        if space.turn.pairs and (index == 0 or member == 0):
            aim(space.turn, flow.angles, head.queries, rank)
        rotate(line(block.q, index), space.turn)
        scale_line(line(block.q, index), line(block.q, index), rules.scale, block.dim)
        block.firsts[index], block.lasts[index] = visible_span(head.queries, head.keys, rules, rank)
        sink = head.number * head.group + member
        block.sinks[index] = float_at(row(rules.sinks), sink) if given(rules.sinks) else -math.inf
    flip(block.flipped_q, block.q, rows, block.dim)
    flip(block.flipped_d_out, block.d_out, rows, block.value_dim)


@routine
def _score(block: Block, rules: Rules, head: Head, held: Held, top: int, patch: Patch, tops: Floats) -> None:
    if given(rules.mask):
        start = time_of(head.keys, patch.first)
        run = patch.count if time_of(head.keys, patch.first + patch.count - 1) == start + patch.count - 1 else 1
        for index in range(patch.rows):
            t = time_of(head.queries, (top + index) // head.group)
            allowed = row(rules.mask, min(head.queries.row, rules.mask.shape[0] - 1), 0, t)
            for key in range(0, patch.count, run):
                widen(line(block.biases, index) + key, skip(allowed, time_of(head.keys, patch.first + key)), run)
        flip(block.flipped_biases, block.biases, patch.rows, patch.count)
    score(block, held, patch, rules.softcap, given(rules.mask), tops)


@inline
def _part(whole: Patch, at: int) -> Patch:
    return Patch(whole.rows, whole.first + at, min(KEYS, whole.count - at), at)


@routine
def _by_rows(space: Space, flow: Flow, head: Head, held: Held, top: int, to_keys: bool) -> None:
    block, whole, totals = space.block, _reach(flow, head, top), _totals_of(space, head, top)
    _load_rows(space, flow, head, top, whole.rows)
    scale_line(totals.shifts, block.sinks, 1.0, whole.rows)
    for at in range(0, whole.count, KEYS):
        _score(block, flow.rules, head, held, top, _part(whole, at), totals.shifts)
    total_up(block, whole, totals)
    clear(block.d_q, whole.rows)
    for at in range(0, whole.count, KEYS):
        pull(block, held, _part(whole, at), totals, flow.rules.softcap, given(flow.d_inputs.q), to_keys)
    for index in range(whole.rows):
        prefetch(_query_row(flow.d_inputs.q, head, top + index + _AHEAD), block.dim)
        if space.turn.pairs and (index == 0 or (top + index) % head.group == 0):
            aim_back(space.turn, flow.angles, head.queries, (top + index) // head.group)
        rotate(line(block.d_q, index), space.turn)
        scale_line(line(block.d_q, index), line(block.d_q, index), flow.rules.scale, block.dim)
        narrow(_query_row(flow.d_inputs.q, head, top + index), line(block.d_q, index), block.dim)


@inline
def _by_keys(space: Space, flow: Flow, head: Head, held: Held, first: int, last: int) -> None:
    block, unused = space.block, _totals_at(space.spare)
    for top in range(0, head.rows, ROWS):
        whole, totals = _reach(flow, head, top), _totals_of(space, head, top)
        start, stop = max(first, whole.first), min(last, whole.first + whole.count)
        if start < stop:
            _load_rows(space, flow, head, top, whole.rows)
        for at in range(start, stop, KEYS):
            patch = Patch(whole.rows, at, min(KEYS, stop - at), 0)
            _score(block, flow.rules, head, held, top, patch, unused.shifts)
            weigh(block, patch, totals.shifts, unused)
            pull(block, held, patch, totals, flow.rules.softcap, False, True)


@inline
def _clear_unused(flow: Flow, head: Head) -> None:
    for old in (flow.d_inputs.old_keys, flow.d_inputs.old_values):
        if given(old):
            slots = row(old, head.fresh.number, head.number)
            fill_zeros(skip(slots, head.cached).address, (old.shape[2] - head.cached) * old.shape[3] * item_size(old))


@inline
def _sum_sinks(space: Space, flow: Flow, sink: int) -> None:
    heads, total = flow.inputs.k.shape[2], 0.0
    group = flow.inputs.q.shape[2] // heads
    for number in range(flow.queries.sequences):
        head = _head(flow, number * heads + sink // group)
        for index in range(sink % group, head.rows, group):
            total += _totals_of(space, head, index).d_sinks[index % ROWS]
    space.spare[0] = total
    narrow(skip(row(flow.d_sinks), sink), space.spare, 1)
