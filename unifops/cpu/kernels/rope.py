"""Rotation, alone and on the way into a cache."""

from typing import Any, NamedTuple

from unifops.cpu.kernels.native import F32, Floats, Vec, constant, inline, primitive, routine, shuffle
from unifops.cpu.kernels.simd import cos_and_sin, fma, lanes_below, load, store, where
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import Row, Tensor, copy_row, doubles, given, integer_at, narrow, row, widen
from unifops.cpu.kernels.tokens import Sequence, Tokens, locate, sequence_at, time_of, tokens_before
from unifops.cpu.target import LANES

_TOKENS = 16
_SLOTS = 256


class Angles(NamedTuple):
    """Either `cos` and `sin` are given, or `frequencies` `(sequences or 1, pairs)` is. No pairs means no rotation.

    Positions come from `positions` `(axes, batch or 1, time)`, or else count up from each sequence's `firsts`.
    """

    pairs: int
    interleaved: bool
    magnitude: float
    cos: Tensor
    sin: Tensor
    frequencies: Tensor
    axes: Tensor
    positions: Tensor
    firsts: Tensor


class Turn(NamedTuple):
    """One token's angles."""

    pairs: int
    interleaved: bool
    cos: Floats
    sin: Floats
    radians: Any


@inline
def new_turn(worker: Worker, angles: Angles) -> Turn:
    pairs = angles.pairs
    return Turn(
        pairs, angles.interleaved, scratch(worker, pairs), scratch(worker, pairs), doubles(scratch(worker, 2 * pairs))
    )


@routine
def aim(turn: Turn, angles: Angles, sequence: Sequence, rank: int) -> None:
    """Set `turn` to the angles of one token."""
    t, positions = time_of(sequence, rank), angles.positions
    if given(angles.cos):
        widen(turn.cos, row(angles.cos, min(sequence.row, angles.cos.shape[0] - 1), t), turn.pairs)
        widen(turn.sin, row(angles.sin, min(sequence.row, angles.sin.shape[0] - 1), t), turn.pairs)
        return
    frequencies = doubles(row(angles.frequencies, min(sequence.number, angles.frequencies.shape[0] - 1)).address)
    b = min(sequence.row, positions.shape[1] - 1)
    if given(angles.axes):
        for pair in range(turn.pairs):
            turn.radians[pair] = frequencies[pair] * integer_at(
                row(positions, integer_at(row(angles.axes), pair), b), t
            )
    else:
        first = integer_at(row(angles.firsts), sequence.number) if given(angles.firsts) else 0
        position = integer_at(row(positions, 0, b), t) if given(positions) else first + rank
        for pair in range(turn.pairs):
            turn.radians[pair] = frequencies[pair] * position
    for pair in range(0, turn.pairs, LANES):
        cos, sin = cos_and_sin(turn.radians + pair, angles.magnitude)
        store(turn.cos + pair, cos)
        store(turn.sin + pair, sin)


@routine
def rotate(x: Floats, turn: Turn) -> None:
    """Rotate a head in place. Lanes past the rotated channels are written back as they were."""
    pairs = turn.pairs
    if turn.interleaved:
        for pair in range(0, pairs, LANES // 2):
            both = load(x + 2 * pair)
            turned = _turn_neighbours(both, load(turn.cos + pair), load(turn.sin + pair))
            store(x + 2 * pair, where(lanes_below(2 * (pairs - pair)), turned, both))
        return
    for pair in range(0, pairs, LANES):
        a, b, live = load(x + pair), load(x + (pairs + pair)), lanes_below(pairs - pair)
        cos, sin = load(turn.cos + pair), load(turn.sin + pair)
        store(x + pair, where(live, a * cos - b * sin, a))
        store(x + (pairs + pair), where(live, fma(b, cos, a * sin), b))


@primitive
def _turn_neighbours(x: Vec, cos: Vec, sin: Vec) -> Vec:
    twice = [lane // 2 for lane in range(LANES)]
    partners = shuffle(x, [lane ^ 1 for lane in range(LANES)]) * constant([-1.0, 1.0] * (LANES // 2), F32, LANES)
    return fma(x, shuffle(cos, twice), partners * shuffle(sin, twice))


@kernel
def apply_rope(worker: Worker, x: Tensor, out: Tensor, tokens: Tokens, angles: Angles) -> None:
    batch, time, heads, dim = x.shape
    turn, head_values = new_turn(worker, angles), scratch(worker, dim)
    for task in tasks(worker, ceil_div(batch * time, _TOKENS)):
        for index in range(task * _TOKENS, min((task + 1) * _TOKENS, batch * time)):
            sequence, t = locate(tokens, index)
            aim(turn, angles, sequence, t)
            for head in range(heads):
                widen(head_values, row(x, sequence.row, t, head), dim)
                rotate(head_values, turn)
                narrow(row(out, sequence.row, t, head), head_values, dim)


@kernel
def append(
    worker: Worker,
    k: Tensor,
    v: Tensor,
    old_keys: Tensor,
    old_values: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    tokens: Tokens,
    angles: Angles,
) -> None:
    """Put the real tokens' rotated keys and their values after the `lengths` that the old cache holds."""
    sequences, heads, capacity, dim = keys.shape
    turn, key = new_turn(worker, angles), scratch(worker, dim)
    blocks = (
        ceil_div(capacity, _SLOTS) if keys.address != old_keys.address or values.address != old_values.address else 0
    )
    for task in tasks(worker, sequences * heads * blocks):
        number, head, first = task // (heads * blocks), task // blocks % heads, task % blocks * _SLOTS
        length, count = integer_at(row(lengths), number), sequence_at(tokens, number).count
        for slot in range(first, min(first + _SLOTS, capacity)):
            if not length <= slot < length + count:
                _carry_over(keys, old_keys, number, head, slot)
                _carry_over(values, old_values, number, head, slot)

    total = tokens_before(tokens, sequences)
    for task in tasks(worker, ceil_div(total, _TOKENS)):
        for index in range(task * _TOKENS, min((task + 1) * _TOKENS, total)):
            sequence, rank = locate(tokens, index)
            t, slot = time_of(sequence, rank), integer_at(row(lengths), sequence.number) + rank
            aim(turn, angles, sequence, rank)
            for head in range(heads):
                widen(key, row(k, sequence.row, t, head), dim)
                rotate(key, turn)
                narrow(row(keys, sequence.number, head, slot), key, dim)
                copy_row(row(values, sequence.number, head, slot), row(v, sequence.row, t, head), values.shape[3])


@inline
def _carry_over(new: Tensor, old: Tensor, number: int, head: int, slot: int) -> None:
    """Slots that the old cache lacks are zeroed, so that a saved cache never holds stray process memory."""
    source = row(old, number, head, slot)
    copy_row(row(new, number, head, slot), source if slot < old.shape[2] else Row(0, 0, 0), new.shape[3])
