"""The convolution's gradients, from `slopes`, the cotangent of its sums.

An input's gradient is the same convolution run backwards in time. A weight's is a sum over all tokens: each program
adds up a fixed share of the tiles, so that no atomics are needed and every run gives the same bits.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.conv import clear_padding, inputs_at, pointers_to, tap_of, tile_at
from unifops.cuda.kernels.language import at, helper, load, store, widen


@helper
def _gradient_at(weight, slopes, state_cotangent, strip, ranks, plan: tl.constexpr):
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for tap in tl.range(plan.width, loop_unroll_factor=plan.taps):
        readers = ranks + plan.history - tap * plan.dilation
        total += tap_of(weight, strip, tap) * load(*pointers_to(slopes, strip, readers))
    if state_cotangent is not None:
        slots = ranks - strip.length + plan.history
        kept = (slots >= 0) & (slots < plan.history) & strip.inside
        total += load(at(state_cotangent, strip.sequence, slots, strip.channels), kept)
    return total


@triton.jit(do_not_specialize=["batch"])
def of_inputs(weight, slopes, state_cotangent, d_x, d_state, tokens, batch, plan: tl.constexpr):
    index, rows = tl.program_id(0) // plan.blocks, tl.arange(0, plan.rows)[:, None]
    strip, first = tile_at(tokens, index, tl.program_id(0) % plan.blocks, plan)
    if first < strip.length:
        pointers, real = pointers_to(d_x, strip, first + rows)
        store(pointers, _gradient_at(weight, slopes, state_cotangent, strip, first + rows, plan), real)
    clear_padding(d_x, strip, batch, index, first, plan)
    if d_state is not None:
        for oldest in range(0, tl.where(first == 0, plan.history, 0), plan.rows):
            slots = oldest + rows
            gradient = _gradient_at(weight, slopes, state_cotangent, strip, slots - plan.history, plan)
            store(at(d_state, strip.sequence, slots, strip.channels), gradient, (slots < plan.history) & strip.inside)


@triton.jit(do_not_specialize=["tiles", "shares"])
def of_weights(x, state, slopes, parts, tokens, tiles, shares, plan: tl.constexpr):
    """`parts[share, tap]` gets that share of a tap's gradient, with the bias as one more tap."""
    block, share = tl.program_id(0) % plan.blocks, tl.program_id(0) // plan.blocks % shares
    first_tap = tl.program_id(0) // plan.blocks // shares * plan.taps
    of_bias, of_taps = tl.zeros((plan.rows, plan.columns), tl.float32), ()
    for _ in tl.static_range(plan.taps):
        of_taps += (of_bias,)
    for index in range(share, tiles, shares):
        strip, first = tile_at(tokens, index, block, plan)
        ranks = first + tl.arange(0, plan.rows)[:, None]
        slope, updated = load(*pointers_to(slopes, strip, ranks)), ()
        for tap in tl.static_range(plan.taps):
            inputs = inputs_at(x, state, strip, ranks - plan.history + (first_tap + tap) * plan.dilation, plan)
            updated += (tl.where(ranks < strip.length, of_taps[tap] + slope * widen(inputs), of_taps[tap]),)
        of_bias, of_taps = of_bias + slope, updated

    channels = block * plan.columns + tl.arange(0, plan.columns)
    inside = channels < plan.channels
    for tap in tl.static_range(plan.taps):
        if first_tap + tap < plan.width:
            tl.store(at(parts, share, first_tap + tap, channels), tl.sum(of_taps[tap], 0), inside)
    if first_tap == 0:
        tl.store(at(parts, share, plan.width, channels), tl.sum(of_bias, 0), inside)
