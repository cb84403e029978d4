"""The convolution's gradients, from `slopes`, the cotangent of its sums.

An input's gradient is the same convolution run backwards in time. A weight's is a sum over all tokens: each program
adds up a fixed share of the tiles, so that no atomics are needed and every run gives the same bits.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.conv import clear_padding, filtered, pointers_to, repeated, run_starts, tile_at, window
from unifops.cuda.kernels.language import at, helper, load, store


@helper
def _write_gradients(weight, slopes, state_cotangent, d_x, d_state, strip, first, plan: tl.constexpr):
    """For the tile of ranks from `first` on, either in `d_x` or, if that is None, in `d_state`."""
    sums = filtered(slopes, weight, None, None, strip, run_starts(first, plan), plan)
    for token in tl.static_range(plan.run):
        gradient, ranks = sums[token], run_starts(first, plan) + token
        if state_cotangent is not None:
            slots = ranks - strip.length + plan.history
            kept = (slots >= 0) & (slots < plan.history) & strip.inside
            gradient += load(at(state_cotangent, strip.sequence, slots, strip.channels), kept)
        if d_x is None:
            pointers, real = at(d_state, strip.sequence, ranks + plan.history, strip.channels), ranks < 0
        else:
            pointers, real = pointers_to(d_x, strip, ranks)
        store(pointers, gradient, real & strip.inside)


@triton.jit(do_not_specialize=["batch"])
def of_inputs(weight, slopes, state_cotangent, d_x, d_state, tokens, batch, plan: tl.constexpr):
    size: tl.constexpr = plan.rows * plan.run
    index = tl.program_id(0) // plan.blocks
    strip, first = tile_at(tokens, index, tl.program_id(0) % plan.blocks, plan)
    if first + size + plan.history <= strip.length:
        _write_gradients(weight, slopes, None, d_x, None, strip, first, plan)
    elif first < strip.length:
        _write_gradients(weight, slopes, state_cotangent, d_x, None, strip, first, plan)
    clear_padding(d_x, strip, batch, index, first, plan)
    if d_state is not None:
        for slot in range(0, tl.where(first == 0, plan.history, 0), size):
            _write_gradients(weight, slopes, state_cotangent, None, d_state, strip, slot - plan.history, plan)


@helper
def _add_tile(totals, x, state, slopes, strip, first, first_tap, plan: tl.constexpr):
    """`totals` has one for each of some taps, and then the bias's."""
    ranks, updated = run_starts(first, plan), ()
    inputs = window(x, state, strip, ranks - plan.history + first_tap * plan.dilation, plan.taps, plan)
    own = window(slopes, None, strip, ranks, 1, plan)
    for tap in tl.static_range(plan.taps + 1):
        total = totals[tap]
        for token in tl.static_range(plan.run):
            term = own[token] * inputs[token + tap] if tap < plan.taps else own[token]
            total = tl.where(ranks + token < strip.length, total + term, total)
        updated += (total,)
    return updated


@triton.jit(do_not_specialize=["tiles", "shares"])
def of_weights(x, state, slopes, parts, tokens, tiles, shares, plan: tl.constexpr):
    """`parts[share, tap]` gets that share of a tap's gradient, with the bias as one more tap."""
    block, share = tl.program_id(0) % plan.blocks, tl.program_id(0) // plan.blocks % shares
    first_tap = tl.program_id(0) // plan.blocks // shares * plan.taps
    totals = repeated(tl.zeros((plan.rows, plan.columns), tl.float32), plan.taps + 1)
    for index in range(share, tiles, shares):
        strip, first = tile_at(tokens, index, block, plan)
        if state is None or first >= plan.history:
            totals = _add_tile(totals, x, None, slopes, strip, first, first_tap, plan)
        else:
            totals = _add_tile(totals, x, state, slopes, strip, first, first_tap, plan)

    channels = block * plan.columns + tl.arange(0, plan.columns)
    inside = channels < plan.channels
    for tap in tl.static_range(plan.taps):
        if first_tap + tap < plan.width:
            tl.store(at(parts, share, first_tap + tap, channels), tl.sum(totals[tap], 0), inside)
    if first_tap == 0:
        tl.store(at(parts, share, plan.width, channels), tl.sum(totals[plan.taps], 0), inside)
