"""The causal convolution, in one pass over its input and one launch.

A program has a tile of a sequence's tokens and of the channels. Each row of the tile is a run of neighbouring tokens,
which share their inputs in registers. Negative ranks are the state, which only the first tiles look at.

A sequence's first tile also writes its new state. That may be the old one's memory only if no other tile reads it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from unifops.cuda.kernels.language import at, helper, load, sigmoid, store, widen
from unifops.cuda.kernels.tokens import locate, padding, span, tile_of


class Strip(NamedTuple):
    """Some channels of one sequence. `channels` is a row, and `inside` marks those that exist."""

    tokens: Any
    sequence: Any
    start: Any
    length: Any
    channels: Any
    inside: Any


@helper
def tile_at(tokens, index, block, plan: tl.constexpr):
    """The strip of a tile and a block of channels, and the tile's first rank."""
    sequence, first = tile_of(tokens, index, plan.rows * plan.run)
    start, length = span(tokens, sequence)
    channels = (block * plan.columns + tl.arange(0, plan.columns))[None, :]
    return Strip(tokens, sequence, start, length, channels, channels < plan.channels), first


@helper
def pointers_to(array, strip, ranks):
    """Where a column of ranks lies in an array of tokens, and which of them are real."""
    real = (ranks >= 0) & (ranks < strip.length)
    row, times = locate(strip.tokens, strip.sequence, strip.start, ranks, real)
    return at(array, row, times, strip.channels), real & strip.inside


@helper
def inputs_at(x, state, strip, ranks, plan: tl.constexpr):
    """In their own dtype, so that a copy keeps every bit."""
    pointers, real = pointers_to(x, strip, ranks)
    inputs = tl.load(pointers, real, other=0)
    if state is not None:
        slots = at(state, strip.sequence, ranks + plan.history, strip.channels)
        inputs = tl.where(ranks < 0, tl.load(slots, (ranks < 0) & strip.inside, other=0), inputs)
    return inputs


@helper
def tap_of(weight, strip, tap):
    return load(at(weight, strip.channels, tap), strip.inside)


@helper
def clear_padding(out, strip, batch, index, first, plan: tl.constexpr):
    """The tiles share out the padding as they do the tokens."""
    if strip.tokens.starts is not None:
        ranks = tl.arange(0, plan.rows * plan.run)[:, None]
        if strip.tokens.packed is None:
            row, ranks = strip.sequence, first + ranks
        else:
            row, ranks = 0, index.to(tl.int64) * (plan.rows * plan.run) + ranks
        times, exists = padding(strip.tokens, row, batch, ranks)
        tl.store(at(out, row, times, strip.channels), 0, exists & strip.inside)


@helper
def _sums(x, weight, bias, state, strip, ranks, plan: tl.constexpr):
    """The output before its activation, for each token of the runs that start at `ranks`."""
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    if bias is not None:
        total += load(at(bias, strip.channels), strip.inside)
    if plan.run == 1:
        for tap in tl.range(plan.width, loop_unroll_factor=plan.taps):
            inputs = inputs_at(x, state, strip, ranks - plan.history + tap * plan.dilation, plan)
            total += tap_of(weight, strip, tap) * widen(inputs)
        return (total,)
    else:
        window, taps, sums = (), (), ()
        for lag in tl.static_range(plan.history + plan.run):
            window += (widen(inputs_at(x, state, strip, ranks + (lag - plan.history), plan)),)
        for tap in tl.static_range(plan.width):
            taps += (tap_of(weight, strip, tap),)
        for token in tl.static_range(plan.run):
            own = total
            for tap in tl.static_range(plan.width):
                own += taps[tap] * window[token + tap]
            sums += (own,)
        return sums


@helper
def _write_tile(x, weight, bias, state, cotangent, out, strip, first, plan: tl.constexpr):
    ranks = first + tl.arange(0, plan.rows)[:, None] * plan.run
    sums = _sums(x, weight, bias, state, strip, ranks, plan)
    for token in tl.static_range(plan.run):
        result = sums[token]
        if cotangent is not None:
            opening = sigmoid(result)
            result = load(*pointers_to(cotangent, strip, ranks + token)) * opening * (1 + result * (1 - opening))
        elif plan.silu:
            result *= sigmoid(result)
        pointers, real = pointers_to(out, strip, ranks + token)
        store(pointers, result, real)


@helper
def _write_state(x, state, new_state, strip, plan: tl.constexpr):
    """Oldest first: a slot only ever comes from a later one."""
    for first in range(0, plan.history, plan.slots):
        slots = first + tl.arange(0, plan.slots)[:, None]
        kept = inputs_at(x, state, strip, strip.length - plan.history + slots, plan)
        tl.debug_barrier()  # other threads may still be reading these slots
        tl.store(at(new_state, strip.sequence, slots, strip.channels), kept, (slots < plan.history) & strip.inside)


@triton.jit(do_not_specialize=["batch"])
def convolve(x, weight, bias, state, cotangent, out, new_state, tokens, batch, plan: tl.constexpr):
    """Given the output's `cotangent`, `out` gets that of SiLU's input instead."""
    index = tl.program_id(0) // plan.blocks
    strip, first = tile_at(tokens, index, tl.program_id(0) % plan.blocks, plan)
    if first < strip.length:
        if state is None or first >= plan.history:
            _write_tile(x, weight, bias, None, cotangent, out, strip, first, plan)
        else:
            _write_tile(x, weight, bias, state, cotangent, out, strip, first, plan)
    clear_padding(out, strip, batch, index, first, plan)
    if new_state is not None:  # noqa: SIM102 (only the outer test is a constant)
        if (first == 0) & ((strip.length > 0) | (not plan.in_place)):
            _write_state(x, state, new_state, strip, plan)
