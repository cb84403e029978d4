"""Rotation, alone and on the way into a cache."""

from typing import Any, NamedTuple

from unifops.cpu.kernels.codecs import INPUTS
from unifops.cpu.kernels.native import (
    F32,
    Floats,
    Vec,
    constant,
    inline,
    loop,
    primitive,
    routine,
    shuffle,
    switch,
)
from unifops.cpu.kernels.simd import cos_and_sin, fma, lanes_below, load, store, where
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import (
    Row,
    Tensor,
    copy_row,
    doubles,
    given,
    integer_at,
    is_dense,
    narrow,
    row,
    skip,
    widen,
)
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
        first, second = _turn_halves(a, b, load(turn.cos + pair), load(turn.sin + pair))
        store(x + pair, where(live, first, a))
        store(x + (pairs + pair), where(live, second, b))


@routine
def _rotate_heads(target: Row, head_step: int, source: Tensor, b: int, t: int, turn: Turn, spare: Floats) -> None:
    """Rotate one token's heads into `target` and the rows that follow it at `head_step` bytes."""
    _, _, heads, dim = source.shape
    rotated = 2 * turn.pairs
    direct = is_dense(row(source, 0, 0, 0)) and (rotated if turn.interleaved else turn.pairs) % LANES == 0
    for head in range(heads):
        old, new = row(source, b, t, head), Row(target.address + head * head_step, target.kind, target.step)
        if not (direct and is_dense(new)):
            widen(spare, old, dim)
            rotate(spare, turn)
            narrow(new, spare, dim)
            continue
        if turn.interleaved:
            _move_neighbours(new, old, turn)
        else:
            _move_halves(new, old, turn)
        if rotated < dim:
            copy_row(skip(new, rotated), skip(old, rotated), dim - rotated)


@primitive
def _move_halves(target: Row, source: Row, turn: Turn) -> None:
    for codec in switch(source.kind, INPUTS):
        for pair in loop(0, turn.pairs, LANES):
            places = pair, turn.pairs + pair
            a, b = (codec.load(codec.at(source.address, at), LANES) for at in places)
            for at, half in zip(places, _turn_halves(a, b, load(turn.cos + pair), load(turn.sin + pair)), strict=True):
                codec.store_flushing(codec.at(target.address, at), half)


@primitive
def _move_neighbours(target: Row, source: Row, turn: Turn) -> None:
    for codec in switch(source.kind, INPUTS):
        for pair in loop(0, turn.pairs, LANES // 2):
            both = codec.load(codec.at(source.address, 2 * pair), LANES)
            turned = _turn_neighbours(both, load(turn.cos + pair), load(turn.sin + pair))
            codec.store_flushing(codec.at(target.address, 2 * pair), turned)


@primitive
def _turn_halves(a: Vec, b: Vec, cos: Vec, sin: Vec) -> tuple[Vec, Vec]:
    return a * cos - b * sin, fma(b, cos, a * sin)


@primitive
def _turn_neighbours(x: Vec, cos: Vec, sin: Vec) -> Vec:
    twice = [lane // 2 for lane in range(LANES)]
    partners = shuffle(x, [lane ^ 1 for lane in range(LANES)]) * constant([-1.0, 1.0] * (LANES // 2), F32, LANES)
    return fma(x, shuffle(cos, twice), partners * shuffle(sin, twice))


@kernel
def apply_rope(worker: Worker, x: Tensor, out: Tensor, tokens: Tokens, angles: Angles) -> None:
    batch, time, _, dim = x.shape
    turn, head_values = new_turn(worker, angles), scratch(worker, dim)
    for task in tasks(worker, ceil_div(batch * time, _TOKENS)):
        for index in range(task * _TOKENS, min((task + 1) * _TOKENS, batch * time)):
            sequence, t = locate(tokens, index)
            aim(turn, angles, sequence, t)
            _rotate_heads(row(out, sequence.row, t, 0), row(out, 0, 0).step, x, sequence.row, t, turn, head_values)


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
            _rotate_heads(row(keys, sequence.number, 0, slot), row(keys, 0).step, k, sequence.row, t, turn, key)
            for head in range(heads):
                copy_row(row(values, sequence.number, head, slot), row(v, sequence.row, t, head), values.shape[3])


@inline
def _carry_over(new: Tensor, old: Tensor, number: int, head: int, slot: int) -> None:
    """Slots that the old cache lacks are zeroed, so that a saved cache never holds stray process memory."""
    source = row(old, number, head, slot)
    copy_row(row(new, number, head, slot), source if slot < old.shape[2] else Row(0, 0, 0), new.shape[3])
