"""Attention with a running softmax, so that no time x time array exists.

The query heads that share a key head are folded into rows, `token * group + member`, so each key is read once for
all of them. A sequence with many rows gives one task per block of rows. One with few, as in decoding, gives one per
segment of keys, merged afterwards. Segments depend on that sequence alone, and so do the bits of its result.
"""

import math
from typing import NamedTuple

from unifops.cpu.kernels.key_blocks import (
    KEYS,
    SCORE_PITCH,
    Queries,
    Rows,
    is_readable,
    mix_few,
    mix_many,
    quarantine,
    score_few,
    score_many,
    staged,
)
from unifops.cpu.kernels.native import Floats, Ints, inline, routine
from unifops.cpu.kernels.pairs import HAS_PAIRS, stage_words
from unifops.cpu.kernels.rope import Angles, Turn, aim, new_turn, rotate
from unifops.cpu.kernels.simd import all_finite, load, store, tanh, where
from unifops.cpu.kernels.softmax import TOTALS, Running, merge, normalise, reset, weigh
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, shared_scratch, tasks, thread_count
from unifops.cpu.kernels.tensors import (
    BFLOAT16,
    Row,
    Tensor,
    float_at,
    given,
    integer_at,
    integers,
    narrow,
    prefetch,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import TILE_ROWS, Matrix
from unifops.cpu.kernels.tokens import Sequence, Tokens, bisect, clear_padding, sequence_at, time_of, tokens_before
from unifops.cpu.target import LANES, STRIP

_MANY_ROWS = 32 * TILE_ROWS
_FEW_ROWS = 16
_FEWEST_OF_MANY = 4 * TILE_ROWS
_MOST_SEGMENTS = 32
_ROWS_AHEAD, _BYTES_AHEAD = 8, 8192


class Keys(NamedTuple):
    """`k` and `v` are `(sequences, heads, slots, dim)`.

    A cache has `lengths`: what it held before this call's tokens. Otherwise `tokens` says which slots are real.
    """

    k: Tensor
    v: Tensor
    tokens: Tokens
    lengths: Tensor


class Rules(NamedTuple):
    """A `window` or `softcap` of 0 means none."""

    scale: float
    causal: bool
    window: int
    softcap: float
    sinks: Tensor
    mask: Tensor


class Task(NamedTuple):
    """Rows `top .. top + rows` of one key head, against the keys ranked `first .. last`.

    It splits into parts of `height` rows, or if it has few, into parts of `segment` keys.
    """

    queries: Sequence
    keys: Sequence
    head: int
    group: int
    top: int
    rows: int
    first: int
    last: int
    height: int
    segment: int


class Space(NamedTuple):
    """One thread's scratch. `sums` holds a `Running` per row, and `spans` each row's first and last key."""

    queries: Matrix
    sums: Matrix
    scores: Floats
    spans: Ints
    reach: Ints
    addresses: Ints
    stage: Floats
    panel: Floats
    bias: Floats


@kernel
def attend(worker: Worker, q: Tensor, out: Tensor, tokens: Tokens, angles: Angles, keys: Keys, rules: Rules) -> None:
    heads, sequences = keys.k.shape[1], tokens.sequences
    group, pitch = q.shape[2] // heads, ceil_to(out.shape[3], STRIP) + TOTALS

    # A window's blocks of keys start where a task's rows do, so there the height would show in the bits.
    share = tokens_before(tokens, sequences) * q.shape[2] // (thread_count(worker) * TILE_ROWS) * TILE_ROWS
    height = _MANY_ROWS if rules.window else min(max(share, _FEWEST_OF_MANY), _MANY_ROWS)

    # Where each sequence's tasks start, and where the partial results of its segments do.
    starts, partial_starts = integers(scratch(worker, 2 * sequences)), integers(scratch(worker, 2 * sequences))
    most_rows = 0
    for number in range(sequences):
        whole = _whole(tokens, keys, rules, number, group, height)
        parts, most_rows = _parts(whole), max(most_rows, whole.rows)
        starts[number + 1] = starts[number] + heads * parts
        partial_starts[number + 1] = partial_starts[number] + (heads * parts * whole.rows if _is_split(whole) else 0)
    partials = shared_scratch(worker, partial_starts[sequences] * pitch)
    space, turn = _new_space(worker, min(most_rows, height), keys, pitch), new_turn(worker, angles)

    for index in tasks(worker, starts[sequences]):
        number = bisect(starts, sequences, index)
        whole, index = _whole(tokens, keys, rules, number, group, height), index - starts[number]
        task = _part(whole, rules, index)
        few = whole.rows <= _FEW_ROWS
        # A rotated query has more bits than bfloat16 holds.
        paired = HAS_PAIRS and q.kind == BFLOAT16 and not (few or angles.pairs or q.shape[3] % 2)
        _load_queries(space, task, q, rules, angles, turn, paired)
        _accumulate(space, task, keys, rules, few, paired)
        if _is_split(whole):
            partial = partials + (partial_starts[number] + index * task.rows) * pitch
            for at in range(0, task.rows * pitch, LANES):
                store(partial + at, load(space.sums.start + at))
        else:
            _write(out, space.sums, task, rules.sinks)

    for index in tasks(worker, sequences * heads if partial_starts[sequences] else 0):
        whole = _whole(tokens, keys, rules, index // heads, group, height)
        if _is_split(whole):
            parts, width = _parts(whole), pitch - TOTALS
            sums = partials + (partial_starts[index // heads] + index % heads * parts * whole.rows) * pitch
            for other in range(whole.rows, parts * whole.rows):
                merge(Running(sums + other % whole.rows * pitch, width), Running(sums + other * pitch, width))
            _write(out, Matrix(sums, pitch), _part(whole, rules, index % heads * parts), rules.sinks)
    clear_padding(worker, tokens, out)


@inline
def _new_space(worker: Worker, rows: int, keys: Keys, sum_pitch: int) -> Space:
    dim, value_dim = keys.k.shape[3], keys.v.shape[3]
    many, rows, pitch = rows > _FEW_ROWS, rows + TILE_ROWS, ceil_to(dim, LANES) + LANES
    return Space(
        Matrix(scratch(worker, rows * pitch), pitch),
        Matrix(scratch(worker, rows * sum_pitch), sum_pitch),
        scratch(worker, rows * SCORE_PITCH),
        integers(scratch(worker, 4 * rows)),
        integers(scratch(worker, rows)),
        integers(scratch(worker, 4 * KEYS)),
        scratch(worker, min(KEYS, ceil_to(keys.k.shape[2], LANES)) * _stage_pitch(max(dim, value_dim))),
        scratch(worker, pitch * SCORE_PITCH if many else 0),
        scratch(worker, KEYS),
    )


@inline
def _stage_pitch(dim: int) -> int:
    return ceil_to(dim, STRIP) + LANES


@routine
def _whole(tokens: Tokens, keys: Keys, rules: Rules, number: int, group: int, height: int) -> Task:
    """All that one key head of a sequence has to do."""
    queries, real = sequence_at(tokens, number), sequence_at(keys.tokens, number)
    if given(keys.lengths):
        real = Sequence(number, number, integer_at(row(keys.lengths), number) + queries.count, 0, 0)
    first, _ = visible_span(queries, real, rules, 0)
    shortest = KEYS * min(max(keys.k.shape[1] // 2, 1), 4)  # fewer heads need more segments to fill a large machine
    segment = max(shortest, ceil_to(ceil_div(real.count - first, _MOST_SEGMENTS), KEYS))
    return Task(queries, real, 0, group, 0, queries.count * group, first, real.count, height, segment)


@inline
def visible_span(queries: Sequence, keys: Sequence, rules: Rules, rank: int) -> tuple[int, int]:
    """The ranks of the keys that a query may see. The real queries are the last real keys."""
    last = max(keys.count - queries.count + rank + 1, 0) if rules.causal else keys.count
    return max(last - rules.window, 0) if rules.window else 0, last


@inline
def _is_split(whole: Task) -> bool:
    return 0 < whole.rows <= _FEW_ROWS and whole.last - whole.first > whole.segment


@inline
def _parts(whole: Task) -> int:
    return ceil_div(whole.last - whole.first, whole.segment) if _is_split(whole) else ceil_div(whole.rows, whole.height)


@routine
def _part(whole: Task, rules: Rules, index: int) -> Task:
    queries, keys, _, group, top, rows, first, last, height, segment = whole
    head, part = divmod(index, _parts(whole))
    if _is_split(whole):
        first += part * segment
        last = min(first + segment, last)
    elif rows > height:
        top = (_parts(whole) - 1 - part) * height  # the longest first, to leave short ones for the end
        rows = min(height, rows - top)
        first, _ = visible_span(queries, keys, rules, top // group)
        _, last = visible_span(queries, keys, rules, (top + rows - 1) // group)
    return Task(queries, keys, head, group, top, rows, first, last, height, segment)


@inline
def _head_row(heads: Tensor, task: Task, index: int) -> Row:
    rank, member = divmod(task.top + index, task.group)
    return row(heads, task.queries.row, time_of(task.queries, rank), task.head * task.group + member)


@inline
def _load_queries(space: Space, task: Task, q: Tensor, rules: Rules, angles: Angles, turn: Turn, paired: bool) -> None:
    for index in range(task.rows):
        rank, member = divmod(task.top + index, task.group)
        if turn.pairs and (index == 0 or member == 0):
            aim(turn, angles, task.queries, rank)
        prefetch(_head_row(q, task, min(index + _ROWS_AHEAD, task.rows - 1)), q.shape[3])
        query = space.queries.start + index * space.queries.pitch
        stage_words(query, _head_row(q, task, index), q.shape[3], paired)
        rotate(query, turn)
        for at in range(0, 0 if paired else q.shape[3], LANES):
            store(query + at, load(query + at) * rules.scale)
        space.spans[2 * index], space.spans[2 * index + 1] = visible_span(task.queries, task.keys, rules, rank)


@routine
def _write(out: Tensor, sums: Matrix, task: Task, sinks: Tensor) -> None:
    for index in range(task.rows):
        prefetch(_head_row(out, task, min(index + _ROWS_AHEAD, task.rows - 1)), out.shape[3])
        head = task.head * task.group + (task.top + index) % task.group
        running = Running(sums.start + index * sums.pitch, sums.pitch - TOTALS)
        normalise(running, float_at(row(sinks), head) if given(sinks) else -math.inf)
        narrow(_head_row(out, task, index), running.sums, out.shape[3])


@routine
def _block(source: Tensor, task: Task, first: int, addresses: Ints) -> Rows:
    """The table runs on to a whole group of rows, by repeating the last."""
    slots, count = row(source, task.keys.row, task.head), min(KEYS, task.last - first)
    for index in range(ceil_to(count, LANES)):
        addresses[index] = skip(slots, time_of(task.keys, first + min(index, count - 1))).address
    step, dim = row(source, 0, 0, 0).step, source.shape[3]
    return Rows(addresses, count, source.kind, step, dim, _BYTES_AHEAD if slots.step == step * dim else 0)


@inline
def _accumulate(space: Space, task: Task, keys: Keys, rules: Rules, few: bool, paired: bool) -> None:
    """Run the softmax of every row over the task's keys. If that meets NaN or infinity, run it again with care."""
    sums, value_dim, tiles = space.sums, keys.v.shape[3], ceil_div(task.rows, TILE_ROWS)
    key_stage, value_stage = (
        Matrix(space.stage, _stage_pitch(keys.k.shape[3])),
        Matrix(space.stage, _stage_pitch(value_dim)),
    )
    for careful in range(2):
        for index in range(task.rows):
            reset(Running(sums.start + index * sums.pitch, sums.pitch - TOTALS))
        block = _block(keys.k, task, task.first, space.addresses)
        for first in range(task.first, task.last, KEYS):
            count = min(KEYS, task.last - first)
            for tile in range(tiles):
                start, stop = (
                    space.spans[2 * tile * TILE_ROWS],
                    space.spans[2 * min((tile + 1) * TILE_ROWS, task.rows) - 1],
                )
                space.reach[tile] = count if few else 0 if start >= first + count else min(max(stop - first, 0), count)

            values = _block(keys.v, task, first, space.addresses + KEYS)
            if few:
                block = block if is_readable(block) else staged(block, ceil_to(count, LANES), key_stage)
                score_few(space.scores, space.queries, task.rows, block)
            else:
                queries = Queries(space.queries, paired, rules.scale)
                score_many(space.scores, queries, space.reach, tiles, block, values, key_stage, space.panel)
            _weigh_rows(space, task, rules, first)

            block = _block(keys.k, task, first + KEYS, space.addresses)
            if careful or not (few and is_readable(values)):
                values = staged(values, count, value_stage)
            if careful:
                quarantine(sums, space.scores, task.rows, space.reach, value_stage, value_dim, count)
            if few:
                mix_few(sums, space.scores, task.rows, values)
            else:
                mix_many(sums, space.scores, space.reach, tiles, value_stage, value_dim, block)

        clean = True
        for index in range(task.rows):
            clean = clean and all_finite(sums.start + index * sums.pitch, value_dim)
        if clean:
            return


@routine
def _weigh_rows(space: Space, task: Task, rules: Rules, first: int) -> None:
    sums = space.sums
    for index in range(task.rows):
        scores, count = space.scores + index * SCORE_PITCH, space.reach[index // TILE_ROWS]
        if rules.softcap:
            for at in range(0, count, LANES):
                store(scores + at, tanh(load(scores + at) / rules.softcap) * rules.softcap)
        if given(rules.mask) and count:
            _add_mask(scores, count, space.bias, rules.mask, task, index, first)
        start, stop = max(space.spans[2 * index] - first, 0), min(space.spans[2 * index + 1] - first, count)
        weigh(
            Running(sums.start + index * sums.pitch, sums.pitch - TOTALS),
            scores,
            count,
            min(start, count),
            max(stop, 0),
        )


@inline
def _add_mask(scores: Floats, count: int, bias: Floats, mask: Tensor, task: Task, index: int, first: int) -> None:
    t = time_of(task.queries, (task.top + index) // task.group)
    allowed, start = row(mask, min(task.queries.row, mask.shape[0] - 1), 0, t), time_of(task.keys, first)
    if time_of(task.keys, first + count - 1) == start + count - 1:
        widen(bias, skip(allowed, start), count)
    else:
        for key in range(count):
            widen(bias + key, skip(allowed, time_of(task.keys, first + key)), 1)
    for at in range(0, count, LANES):
        added = load(bias + at)
        store(scores + at, where(added == -math.inf, added, load(scores + at) + added))
