"""Conv states as torch libraries keep them: `(sequences, channels, length)`, often longer than the conv needs."""

import unifops
from unifops.checks import Checker
from unifops.plugin import Array


def our_activation(name: str | None) -> str | None:
    return "silu" if name == "swish" else name


def last_inputs(x: Array, length: int, state: Array | None = None, cu_seqlens: Array | None = None) -> Array:
    """The state after `x`, `(batch, time, channels)`: that of a conv with one tap more than `length`."""
    x, taps = x[:, -length:] if cu_seqlens is None else x, x.new_zeros(x.shape[-1], length + 1)
    return unifops.causal_conv1d(x, taps, state=None if state is None else state.mT, cu_seqlens=cu_seqlens)[1].mT


def advance(check: Checker, x: Array, state: Array, weight: Array, bias: Array | None, activation: str | None) -> Array:
    """Convolve `x`, `(batch, time, channels)`, and shift it into `state` in place."""
    time, length, needed = x.shape[1], state.shape[2], weight.shape[1] - 1
    state, spare = state.detach().mT, length - needed
    if spare:  # what moves into the slots that the op does not see
        pieces = state[:, time : time + spare], x[:, max(time - length, 0) : max(time - needed, 0)].detach()
        older = pieces[0].clone() if time <= needed else check.framework.xp.concat(pieces, axis=1)
    recent = state[:, spare:]
    out, new = unifops.causal_conv1d(x, weight, bias, state=recent, activation=our_activation(activation), donate=True)
    if new is not recent:
        recent.copy_(new.detach())
    if spare:
        state[:, :spare] = older
    return out
