"""Causal conv1d. A task takes some channels through some tokens, and reads each tap's input where it lies.

Rows that are not dense, or are shorter than a vector, are copied to a ring first.
"""

from collections.abc import Callable
from typing import NamedTuple

from unifops.cpu.kernels.codecs import INPUTS
from unifops.cpu.kernels.columns import copy_column, densified, is_transposed
from unifops.cpu.kernels.native import (
    I64,
    Floats,
    Ints,
    Variable,
    inline,
    loop,
    primitive,
    read,
    routine,
    shuffle,
    switch,
)
from unifops.cpu.kernels.simd import fma, load, minimum, silu, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import (
    Row,
    Tensor,
    address_of,
    copy_row,
    given,
    integers,
    is_dense,
    item_size,
    prefetch_line,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, locate, sequence_at, time_of, tokens_before
from unifops.cpu.target import LANES

_CHANNELS = 512  # with four taps, a task's inputs and taps then fit the first-level cache
_TOKENS = 64
_AHEAD = 4
_USUAL_WIDTH = 4


class Filter(NamedTuple):
    """One task's channels. `taps` holds rows `pitch` apart, and `sources` the address of each one's input."""

    width: int
    pitch: int
    taps: Floats
    bias: Floats
    sources: Ints


@kernel
def causal_conv1d(
    worker: Worker,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensor,
    out: Tensor,
    new_state: Tensor,
    tokens: Tokens,
    dilation: int,
    activate: bool,
) -> None:
    channels, width, history, size = weight.shape[0], weight.shape[1], new_state.shape[1], item_size(x)
    pitch, groups = min(_CHANNELS, ceil_to(channels, LANES)), ceil_div(channels, _CHANNELS)
    conv = Filter(
        width, pitch, scratch(worker, width * pitch), scratch(worker, pitch), integers(scratch(worker, 2 * width))
    )
    ring, recent = scratch(worker, (history + 1) * pitch), integers(scratch(worker, 2 * (history + 1)))
    transposed = is_transposed(x) and tokens.time >= LANES // 2
    result, turned = (
        Row(address_of(scratch(worker, LANES)), x.kind, size),
        scratch(worker, _TOKENS * pitch if transposed else 0),
    )
    total, block, loaded = tokens_before(tokens, tokens.sequences), max(_TOKENS, 4 * history), -1

    for task in tasks(worker, ceil_div(total, block) * groups):
        channel, first = task % groups * _CHANNELS, task // groups * block
        count, last = min(_CHANNELS, channels - channel), min(first + block, total)
        if channel != loaded:
            _load_taps(conv, weight, channel, count)
            widen(conv.bias, skip(row(bias), channel), count)
            loaded = channel
        while first < last:
            sequence, start = locate(tokens, first)
            stop = min(sequence.count, start + last - first)
            slot, dense, turned_from = 0, x, -_TOKENS
            for rank in range(start - history, stop):
                source = skip(_input(x, state, sequence, rank, history), channel)
                in_place = given(source) and is_dense(source) and count >= LANES
                if transposed and rank >= start:
                    t = time_of(sequence, rank)
                    if t >= turned_from + _TOKENS:
                        turned_from, rows = t, min(_TOKENS, time_of(sequence, stop - 1) + 1 - t)
                        dense = densified(x, sequence.row, t, rows, channel, count, turned)
                    source = skip(row(dense, sequence.row, t), channel)
                recent[slot] = source.address if in_place else address_of(ring + slot * pitch)
                if not in_place:
                    copy_column(Row(recent[slot], x.kind, size), source, count)
                slot = 0 if slot == history else slot + 1
                if rank < start:
                    continue
                for tap in range(width):
                    at = slot + tap * dilation
                    conv.sources[tap] = recent[at - history - 1 if at > history else at]
                target = skip(row(out, sequence.row, time_of(sequence, rank)), channel)
                ahead = skip(_input(x, state, sequence, min(rank + _AHEAD, stop - 1), history), channel).address
                _convolve(conv, target if count >= LANES else result, max(count, LANES), activate, ahead)
                if count < LANES:
                    copy_row(target, result, count)
            first += stop - start

    # A phase of its own, since a donated state is read above. Copying oldest first shifts it safely in place.
    for task in tasks(worker, groups * tokens.sequences):
        sequence, channel = sequence_at(tokens, task % tokens.sequences), task // tokens.sequences * _CHANNELS
        if sequence.count or new_state.address != state.address:
            for slot in range(history):
                source = skip(_input(x, state, sequence, sequence.count - history + slot, history), channel)
                copy_column(
                    skip(row(new_state, sequence.number, slot), channel), source, min(_CHANNELS, channels - channel)
                )
    clear_padding(worker, tokens, out)


@inline
def _input(x: Tensor, state: Tensor, sequence: Sequence, rank: int, history: int) -> Row:
    """Negative ranks reach into the state."""
    return row(x, sequence.row, time_of(sequence, rank)) if rank >= 0 else row(state, sequence.number, history + rank)


def _convolver(width: int | None, activate: bool) -> Callable[[Filter, Row, int, int], None]:
    """A `width` that is known now is unrolled."""

    @primitive
    def convolve(conv: Filter, target: Row, count: int, ahead: int) -> None:
        known = [read(conv.sources + tap, I64) for tap in range(width or 0)]
        for codec in switch(target.kind, INPUTS):
            for step in loop(0, count, LANES):
                at = minimum(step, count - LANES)  # the last vector overlaps the one before
                prefetch_line(codec.at(ahead, at))
                total = Variable(load(conv.bias + at))
                for tap in range(width) if width else loop(0, conv.width):
                    source = known[tap] if width else read(conv.sources + tap, I64)
                    values = codec.load(codec.at(source, at), LANES)
                    total.set(fma(load(conv.taps + (tap * conv.pitch + at)), values, total.get()))
                codec.store_flushing(codec.at(target.address, at), silu(total.get()) if activate else total.get())

    return convolve


_usual, _activated, _plain = _convolver(_USUAL_WIDTH, True), _convolver(None, True), _convolver(None, False)


@routine
def _convolve(conv: Filter, target: Row, count: int, activate: bool, ahead: int) -> None:
    if not activate:
        _plain(conv, target, count, ahead)
    elif conv.width == _USUAL_WIDTH:
        _usual(conv, target, count, ahead)
    else:
        _activated(conv, target, count, ahead)


@routine
def _load_taps(conv: Filter, weight: Tensor, channel: int, count: int) -> None:
    """Transpose the weight. For one token this is much of the work, so the usual layout gets shuffles."""
    source, size = row(weight, channel), item_size(weight)
    usual = conv.width == _USUAL_WIDTH and is_dense(source) and row(weight).step == _USUAL_WIDTH * size and size <= 4
    dealt = count & -LANES if usual else 0
    _deal(conv, source, dealt)
    for tap in range(conv.width if dealt < count else 0):
        column = Row(skip(row(weight, channel + dealt), tap).address, source.kind, row(weight).step)
        widen(conv.taps + (tap * conv.pitch + dealt), column, count - dealt)


@primitive
def _deal(conv: Filter, source: Row, count: int) -> None:
    for codec in switch(source.kind, INPUTS):
        for at in loop(0, count, LANES):
            mixed = codec.load(codec.at(source.address, at * _USUAL_WIDTH), _USUAL_WIDTH * LANES)
            for tap in range(_USUAL_WIDTH):
                store(conv.taps + (tap * conv.pitch + at), shuffle(mixed, range(tap, mixed.lanes, _USUAL_WIDTH)))
