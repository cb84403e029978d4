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
def run_starts(first, plan: tl.constexpr):
    return first + tl.arange(0, plan.rows)[:, None] * plan.run


@helper
def repeated(x, count: tl.constexpr):
    copies = ()
    for _ in tl.static_range(count):
        copies += (x,)
    return copies


@helper
def window(x, state, strip, oldest, taps: tl.constexpr, plan: tl.constexpr):
    """What some taps read for runs of tokens: item `token + tap`. Only without dilation is a run longer than 1."""
    inputs = ()
    for lag in tl.static_range(taps + plan.run - 1):
        inputs += (widen(inputs_at(x, state, strip, oldest + lag * plan.dilation, plan)),)
    return inputs


@helper
def _add_taps(sums, x, weight, state, strip, oldest, first, taps: tl.constexpr, plan: tl.constexpr):
    inputs, weights, updated = window(x, state, strip, oldest + first * plan.dilation, taps, plan), (), ()
    for tap in tl.static_range(taps):
        place = plan.width - 1 - (first + tap) if plan.mirrored else first + tap
        weights += (load(at(weight, strip.channels, place), strip.inside),)
    for token in tl.static_range(plan.run):
        total = sums[token]
        for tap in tl.static_range(taps):
            total += weights[tap] * inputs[token + tap]
        updated += (total,)
    return updated


@helper
def filtered(x, weight, bias, state, strip, oldest, plan: tl.constexpr):
    """The sums for each token of some runs, given the ranks of the oldest inputs that those read."""
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    if bias is not None:
        total += load(at(bias, strip.channels), strip.inside)
    sums = repeated(total, plan.run)
    odd: tl.constexpr = plan.width % plan.taps
    if odd:
        sums = _add_taps(sums, x, weight, state, strip, oldest, 0, odd, plan)
    for first in range(odd, plan.width, plan.taps):
        sums = _add_taps(sums, x, weight, state, strip, oldest, first, plan.taps, plan)
    return sums


@helper
def _write_tile(x, weight, bias, state, cotangent, out, strip, first, plan: tl.constexpr):
    ranks = run_starts(first, plan)
    sums = filtered(x, weight, bias, state, strip, ranks - plan.history, plan)
    if cotangent is not None:  # no load would be moved ahead of a store
        slopes = window(cotangent, None, strip, ranks, 1, plan)
    for token in tl.static_range(plan.run):
        result = sums[token]
        if cotangent is not None:
            opening = sigmoid(result)
            result = slopes[token] * opening * (1 + result * (1 - opening))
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
