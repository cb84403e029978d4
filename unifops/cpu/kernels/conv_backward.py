"""Causal conv1d's gradients. A task takes some channels through some tokens, with the recent rows in two rings.

A sequence's state and tokens are one stream, in which the state has the negative ranks. An input's gradient is known
`history` ranks later. The filter's is summed per block of tokens, and then over the blocks in order.
"""

from typing import NamedTuple

from unifops.cpu.kernels.columns import densified, is_transposed
from unifops.cpu.kernels.matrices import add_line, clear, corner, line, pitch_for
from unifops.cpu.kernels.native import Floats, Ints, inline, routine
from unifops.cpu.kernels.simd import fma, load_strip, silu_and_slope, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, shared_scratch, tasks
from unifops.cpu.kernels.tensors import (
    CACHE_LINE,
    Row,
    Tensor,
    given,
    integers,
    item_size,
    narrow,
    prefetch_line,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import Matrix
from unifops.cpu.kernels.tokens import Sequence, Tokens, clear_padding, locate, sequence_at, time_of, tokens_before
from unifops.cpu.target import STRIP

_CHANNELS = 512
_TOKENS = 128
_SHORT_HISTORY = 16  # a longer one takes a strip of channels at a time
_TURNED = 64  # tokens of a transposed array that are turned at once
_AHEAD = 4


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    state: Tensor


class Flow(NamedTuple):
    """The call's arrays, its results' cotangents, and the gradients that are wanted."""

    inputs: Inputs
    d_out: Tensor
    d_new_state: Tensor
    d_inputs: Inputs
    dilation: int
    activate: bool


class Space(NamedTuple):
    """`taps` has the bias as its last line. `d_sums` holds gradients from before the activation.

    `slots` has, for each tap, the line of the rings with that tap's input. `ahead` has the addresses of a later token's
    input, cotangent and gradient.
    """

    span: int
    taps: Matrix
    inputs: Matrix
    d_sums: Matrix
    slots: Ints
    ahead: Ints
    result: Floats
    spare: Floats
    turned: Matrix


@kernel
def causal_conv1d(worker: Worker, flow: Flow, tokens: Tokens) -> None:
    (x, weight, _, _), (d_x, d_weight, d_bias, d_state) = flow.inputs, flow.d_inputs
    channels, width, total = weight.shape[0], weight.shape[1], tokens_before(tokens, tokens.sequences)
    history, turns = (width - 1) * flow.dilation, is_transposed(x) or is_transposed(flow.d_out)
    span = min(_CHANNELS if history <= _SHORT_HISTORY else STRIP, ceil_to(max(channels, 1), STRIP))
    pitch, groups, block = pitch_for(span), ceil_div(channels, span), max(_TOKENS, 8 * history)
    space = Space(
        span,
        Matrix(scratch(worker, (width + 1) * pitch), pitch),
        Matrix(scratch(worker, (history + 1) * pitch), pitch),
        Matrix(scratch(worker, (history + 1) * pitch), pitch),
        integers(scratch(worker, 2 * width)),
        integers(scratch(worker, 6)),
        scratch(worker, span),
        scratch(worker, span),
        Matrix(scratch(worker, 2 * _TURNED * span * turns), _TURNED * span * turns),
    )
    blocks = ceil_div(total, block)
    partials = Matrix(shared_scratch(worker, max(blocks, 1) * groups * (width + 1) * pitch), pitch)

    for task in tasks(worker, (blocks + tokens.sequences * given(d_state)) * groups):
        part, channel = task // groups, task % groups * span
        _load_taps(space.taps, flow.inputs, channel, min(span, channels - channel))
        if part >= blocks:
            _pull(space, flow, sequence_at(tokens, part - blocks), -history, 0, channel, partials)
        first = part * block
        while first < min((part + 1) * block, total):
            sequence, start = locate(tokens, first)
            stop = min(sequence.count, start + (part + 1) * block - first)
            _pull(space, flow, sequence, start, stop, channel, corner(partials, task * (width + 1), 0))
            first += stop - start

    for task in tasks(worker, groups * (width + 1)):
        channel, tap, sums = task // (width + 1) * span, task % (width + 1), line(partials, task)
        for part in range(1, blocks):
            add_line(sums, line(partials, part * groups * (width + 1) + task), span)
        target = _column(d_weight, tap) if tap < width else row(d_bias)
        narrow(skip(target, channel), sums, min(span, channels - channel))
    clear_padding(worker, tokens, d_x)


@inline
def _column(weight: Tensor, tap: int) -> Row:
    return Row(skip(row(weight, 0), tap).address, weight.kind, row(weight).step)


@inline
def _load_taps(taps: Matrix, inputs: Inputs, channel: int, count: int) -> None:
    width = inputs.weight.shape[1]
    for tap in range(width + 1):
        widen(line(taps, tap), skip(_column(inputs.weight, tap) if tap < width else row(inputs.bias), channel), count)


@routine
def _pull(space: Space, flow: Flow, sequence: Sequence, start: int, stop: int, channel: int, d_taps: Matrix) -> None:
    """Write the gradients of the inputs ranked `start .. stop`, and add those outputs' share to `d_taps`."""
    (x, weight, _, state), (d_x, _, _, d_state), d_out = flow.inputs, flow.d_inputs, flow.d_out
    b, width, count = sequence.row, weight.shape[1], min(space.span, weight.shape[0] - channel)
    history, slot, turned_until = (width - 1) * flow.dilation, 0, 0
    end = min(stop + history, sequence.count)
    for rank in range(max(start, 0) - history, stop + history):
        slot = 0 if slot == history else slot + 1
        for tap in range(width):
            at = slot + 1 + tap * flow.dilation
            space.slots[tap] = at - history - 1 if at > history else at
        if 0 <= rank < end:
            t, later = time_of(sequence, rank), time_of(sequence, min(rank + _AHEAD, end - 1))
            if t >= turned_until:
                turned_until = min(t + _TURNED, time_of(sequence, end - 1) + 1)
                x = densified(flow.inputs.x, b, t, turned_until - t, channel, count, line(space.turned, 0))
                d_out = densified(flow.d_out, b, t, turned_until - t, channel, count, line(space.turned, 1))
            for index, each in enumerate((x, d_out, d_x)):
                space.ahead[index] = skip(row(each, b, later), channel).address
            widen(line(space.inputs, slot), skip(row(x, b, t), channel), count)
            widen(space.spare, skip(row(d_out, b, t), channel), count)
        elif rank < 0:
            clear(corner(space.inputs, slot, 0), 1)
            widen(line(space.inputs, slot), skip(row(state, sequence.number, history + rank), channel), count)
        if max(start, 0) <= rank < end and given(d_out):
            _through_output(space, flow, count, rank < stop, d_taps)
        else:
            clear(corner(space.d_sums, slot, 0), 1)

        done = rank - history
        if done >= start:
            _through_taps(space, width, count)
            if rank >= sequence.count and given(flow.d_new_state):
                kept = row(flow.d_new_state, sequence.number, rank - sequence.count)
                widen(space.spare, skip(kept, channel), count)
                add_line(space.result, space.spare, count)
            target = row(d_x, b, time_of(sequence, done)) if done >= 0 else row(d_state, sequence.number, rank)
            narrow(skip(target, channel), space.result, count)


@inline
def _through_output(space: Space, flow: Flow, count: int, is_own: bool, d_taps: Matrix) -> None:
    """From the cotangent in `spare`."""
    width, size = flow.inputs.weight.shape[1], item_size(flow.inputs.x)
    for at in range(0, count, STRIP):
        for offset in range(at * size, (at + STRIP) * size, CACHE_LINE):  # the processor drops a long burst of these
            for index in range(3):
                prefetch_line(space.ahead[index] + offset)
        d_sum = load_strip(space.spare + at)
        if flow.activate:
            total = load_strip(line(space.taps, width) + at)
            for tap in range(width):
                source = load_strip(line(space.inputs, space.slots[tap]) + at)
                total = fma(load_strip(line(space.taps, tap) + at), source, total)
            d_sum = d_sum * silu_and_slope(total)[1]
        store(line(space.d_sums, space.slots[width - 1]) + at, d_sum)
        if is_own:
            for tap in range(width):
                place = line(d_taps, tap) + at
                store(place, fma(load_strip(line(space.inputs, space.slots[tap]) + at), d_sum, load_strip(place)))
            store(line(d_taps, width) + at, load_strip(line(d_taps, width) + at) + d_sum)


@inline
def _through_taps(space: Space, width: int, count: int) -> None:
    for at in range(0, count, STRIP):
        total = load_strip(space.taps.start + at) * load_strip(line(space.d_sums, space.slots[width - 1]) + at)
        for tap in range(1, width):
            d_sum = load_strip(line(space.d_sums, space.slots[width - 1 - tap]) + at)
            total = fma(load_strip(line(space.taps, tap) + at), d_sum, total)
        store(space.result + at, total)
