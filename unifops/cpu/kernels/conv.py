"""Causal conv1d. A task streams some tokens of some channels through a ring of their recent inputs."""

from typing import NamedTuple

from unifops.cpu.kernels.columns import densified, is_transposed
from unifops.cpu.kernels.native import F32, Floats, Ints, inline, primitive, read, routine, shuffle
from unifops.cpu.kernels.simd import fma, load_strip, silu, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import (
    Row,
    Tensor,
    address_of,
    copy_row,
    fill_zeros,
    given,
    integers,
    narrow,
    prefetch,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, locate, sequence_at, time_of, tokens_before
from unifops.cpu.target import LANES, STRIP

_CHANNELS = 512  # with four taps, a task's ring and taps then fit the first-level cache
_TOKENS = 64
_AHEAD = 4
_USUAL_WIDTH = 4


class Filter(NamedTuple):
    """One task's channels. `taps` and `ring` hold rows `pitch` apart; `sources` is room for each tap's row."""

    width: int
    dilation: int
    pitch: int
    taps: Floats
    bias: Floats
    ring: Floats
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
    channels, width, history = weight.shape[0], weight.shape[1], new_state.shape[1]
    pitch, groups = min(_CHANNELS, ceil_to(channels, STRIP)), ceil_div(channels, _CHANNELS)
    taps, ring = scratch(worker, width * pitch), scratch(worker, (history + 1) * pitch)
    conv = Filter(width, dilation, pitch, taps, scratch(worker, pitch), ring, integers(scratch(worker, 2 * width)))
    transposed = is_transposed(x) and tokens.time >= LANES // 2
    result, turned = scratch(worker, pitch), scratch(worker, _TOKENS * pitch if transposed else 0)
    total, block = tokens_before(tokens, tokens.sequences), max(_TOKENS, 4 * history)

    for task in tasks(worker, ceil_div(total, block) * groups):
        channel, first = task % groups * _CHANNELS, task // groups * block
        count, last = min(_CHANNELS, channels - channel), min(first + block, total)
        _load_taps(conv, weight, channel, count)
        widen(conv.bias, skip(row(bias), channel), count)
        while first < last:
            sequence, start = locate(tokens, first)
            stop = min(sequence.count, start + last - first)
            slot, dense, turned_from = 0, x, -_TOKENS
            for rank in range(start - history, stop):
                if rank + _AHEAD < stop:
                    prefetch(skip(_input(x, state, sequence, rank + _AHEAD, history), channel), count)
                source = skip(_input(x, state, sequence, rank, history), channel)
                if transposed and rank >= start:
                    t = time_of(sequence, rank)
                    if t >= turned_from + _TOKENS:
                        turned_from, rows = t, min(_TOKENS, time_of(sequence, stop - 1) + 1 - t)
                        dense = densified(x, sequence.row, t, rows, channel, count, turned)
                    source = skip(row(dense, sequence.row, t), channel)
                if given(source):
                    widen(ring + slot * pitch, source, count)
                else:
                    fill_zeros(address_of(ring + slot * pitch), 4 * pitch)
                slot = 0 if slot == history else slot + 1
                if rank >= start:
                    _convolve(conv, slot, count, activate, result)
                    narrow(skip(row(out, sequence.row, time_of(sequence, rank)), channel), result, count)
            first += stop - start

    # A phase of its own, since a donated state is read above. Copying oldest first shifts it safely in place.
    for task in tasks(worker, tokens.sequences):
        sequence = sequence_at(tokens, task)
        if sequence.count or new_state.address != state.address:
            for slot in range(history):
                source = _input(x, state, sequence, sequence.count - history + slot, history)
                copy_row(row(new_state, task, slot), source, channels)
    clear_padding(worker, tokens, out)


@inline
def _input(x: Tensor, state: Tensor, sequence: Sequence, rank: int, history: int) -> Row:
    """Negative ranks reach into the state."""
    return row(x, sequence.row, time_of(sequence, rank)) if rank >= 0 else row(state, sequence.number, history + rank)


@inline
def _convolve(conv: Filter, oldest: int, count: int, activate: bool, result: Floats) -> None:
    slots = (conv.width - 1) * conv.dilation + 1
    for tap in range(conv.width):
        slot = oldest + tap * conv.dilation
        conv.sources[tap] = (slot - slots if slot >= slots else slot) * conv.pitch
    for channel in range(0, count, STRIP):
        total = load_strip(conv.bias + channel)
        for tap in range(conv.width):
            taps = load_strip(conv.taps + (tap * conv.pitch + channel))
            total = fma(taps, load_strip(conv.ring + (conv.sources[tap] + channel)), total)
        store(result + channel, silu(total) if activate else total)


@routine
def _load_taps(conv: Filter, weight: Tensor, channel: int, count: int) -> None:
    """Transpose the weight. For one token this is most of the work, so the usual layout gets shuffles."""
    source = row(weight, channel)
    if conv.width == _USUAL_WIDTH and weight.strides[0] == _USUAL_WIDTH * weight.strides[1]:
        widen(conv.ring, source, count * _USUAL_WIDTH)
        for at in range(0, count, LANES):
            _deal(conv.taps + at, conv.pitch, conv.ring + at * _USUAL_WIDTH)
    else:
        for tap in range(conv.width):
            widen(conv.taps + tap * conv.pitch, Row(skip(source, tap).address, source.kind, row(weight).step), count)


@primitive
def _deal(target: Floats, pitch: int, source: Floats) -> None:
    mixed = read(source, F32, _USUAL_WIDTH * LANES)
    for tap in range(_USUAL_WIDTH):
        store(target + tap * pitch, shuffle(mixed, range(tap, mixed.lanes, _USUAL_WIDTH)))
