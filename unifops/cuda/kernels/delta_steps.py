"""The delta rule a token at a time, for decoding.

The columns of a state never meet, so a program keeps a few of them in registers for all of a sequence's tokens. The
state is read once and written once, by that program alone, and so may be updated in place.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.delta_tokens import (
    clear_padding,
    key_places,
    load_betas,
    load_decays,
    load_state,
    norm_factor,
    own_columns,
    store_state,
    token_at,
    value_places,
)
from unifops.cuda.kernels.language import at, helper, load, store


@helper
def _take_steps(inputs, head, columns, initial, out, final, plan: tl.constexpr):
    """Tokens are loaded as vectors: a loaded column would impose its layout on the state, with sums across lanes."""
    channels = tl.arange(0, plan.channels)
    state = load_state(initial, head, channels, columns, plan)
    for rank in range(head.length):
        token = token_at(head, rank)
        q, k = load(*key_places(inputs.q, token, channels, plan)), load(*key_places(inputs.k, token, channels, plan))
        v, beta = load(*value_places(inputs.v, token, columns, plan)), load_betas(inputs, token)
        decays = load_decays(inputs, token, channels, plan)
        q, k = (q * norm_factor(tl.sum(q * q), plan))[:, None], (k * norm_factor(tl.sum(k * k), plan))[:, None]
        state *= decays[:, None] if plan.per_channel else decays
        state += k * (beta * (v - tl.sum(k * state, 0)))[None, :]
        if plan.key_dim < plan.channels:  # or an infinite write would leave NaN in the spare ones
            state = tl.where(channels[:, None] < plan.key_dim, state, 0)
        pointers, inside = value_places(out, token, columns, plan)
        store(pointers, tl.sum(q * state, 0) * inputs.scale, inside)
    tl.debug_barrier()  # several threads may hold one element of a small state
    store_state(final, state, head, channels, columns, plan)


@triton.jit(do_not_specialize=["batch"])
def step(inputs, initial, out, final, batch, plan: tl.constexpr):
    head, columns = own_columns(inputs.tokens, plan)
    if (head.length > 0) | (not plan.in_place):
        _take_steps(inputs, head, columns, initial, out, final, plan)
    clear_padding(out, head, batch, columns, plan)


@triton.jit(do_not_specialize=["batch"])
def finish(inputs, initial, out, final, spoiled, batch, plan: tl.constexpr):
    """Follows a forward sweep, on its grid, with what it has no registers for."""
    head, columns = own_columns(inputs.tokens, plan)
    if tl.load(at(spoiled, tl.program_id(0))) != 0:
        _take_steps(inputs, head, columns, initial, out, final, plan)
    clear_padding(out, head, batch, columns, plan)
