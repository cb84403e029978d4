"""The functions of the causal-conv1d package, on torch tensors. Channels come before time."""

import numpy as np

import unifops
from unifops.checks import Checker
from unifops.compat.history import advance, last_inputs, our_activation
from unifops.plugin import INTEGERS, Array

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states"]


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    seq_idx: Array | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    final_states_out: Array | None = None,
    activation: str | None = None,
) -> Array | tuple[Array, Array]:
    """Convolve `x`, `(batch, channels, time)`. States are `(batch, channels, width - 1)`.

    `seq_idx`, `(batch, time)`, numbers each token's sequence and is negative at padding. It excludes states.
    """
    check, activation = Checker("causal_conv1d_fn"), our_activation(activation)
    check.array("x", x, ("batch", "channels", "time"))
    check.array("weight", weight, ("channels", "width"))
    check.sizes["width - 1"] = weight.shape[1] - 1
    for name, states in (("initial_states", initial_states), ("final_states_out", final_states_out)):
        if states is not None:
            check.array(name, states, ("batch", "channels", "width - 1"))
    if final_states_out is not None and not return_final_states:
        raise check.wrong_value("return_final_states", "True beside final_states_out", return_final_states)

    if seq_idx is not None:
        if initial_states is not None or return_final_states:
            raise check.wrong_value("seq_idx", "None beside initial_states or return_final_states", "an array")
        return _laid_out_like(x, _by_sequence(check, x.mT, weight, bias, activation, seq_idx).mT)

    state = None if initial_states is None else initial_states.mT
    out, final = unifops.causal_conv1d(x.mT, weight, bias, state=state, activation=activation)
    out = _laid_out_like(x, out.mT)
    if not return_final_states:
        return out
    return out, final.mT if final_states_out is None else final_states_out.copy_(final.mT)


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Array | None = None,
    conv_state_indices: Array | None = None,
) -> Array:
    """Convolve `x`, `(batch, channels)` or `(batch, channels, time)`, and update `conv_state` in place.

    Args:
        conv_state: `(batch, channels, length)`, at least `width - 1` long.
        cache_seqlens: Makes each state a ring, in which `x` lands at `cache_seqlens % length`.
        conv_state_indices: Each row's slot in a larger `conv_state`. A row with a negative one gives zeros.
    """
    check = Checker("causal_conv1d_update")
    check.array("x", x, ("batch", "channels") if getattr(x, "ndim", 0) == 2 else ("batch", "channels", "time"))
    check.array("weight", weight, ("channels", "width"))
    check.array("conv_state", conv_state, ("batch" if conv_state_indices is None else "slots", "channels", "length"))
    if conv_state.shape[2] < weight.shape[1] - 1:
        raise check.wrong_value("length of conv_state", f"at least {weight.shape[1] - 1}", conv_state.shape[2])
    for name, indices in (("cache_seqlens", cache_seqlens), ("conv_state_indices", conv_state_indices)):
        if indices is not None:
            check.array(name, indices, ("batch",), INTEGERS)

    if conv_state_indices is not None:
        live = conv_state_indices >= 0
        slots = conv_state_indices[live].long()
        if (beyond := slots >= len(conv_state)).any():
            raise check.wrong_value("conv_state_indices", f"below slots={len(conv_state)}", int(slots[beyond][0]))
        out, states = check.framework.xp.zeros_like(x), conv_state[slots]
        seen = None if cache_seqlens is None else cache_seqlens[live]
        out[live] = causal_conv1d_update(x[live], states, weight, bias, activation, seen)
        conv_state[slots] = states
        return out

    tokens = x[:, None] if x.ndim == 2 else x.mT
    if cache_seqlens is None or not conv_state.shape[2]:
        out = advance(check, tokens, conv_state, weight, bias, activation)
    else:
        out = _advance_ring(check, tokens, conv_state.mT, weight, bias, activation, cache_seqlens)
    return out[:, 0] if x.ndim == 2 else _laid_out_like(x, out.mT)


def causal_conv1d_varlen_states(x: Array, cu_seqlens: Array, state_len: int) -> Array:
    """Each sequence's last inputs, `(sequences, channels, state_len)`, from a packed `x`, `(tokens, channels)`."""
    check = Checker("causal_conv1d_varlen_states")
    check.array("x", x, ("tokens", "channels"))
    return last_inputs(x.detach()[None], check.integer("state_len", state_len, 0), cu_seqlens=cu_seqlens)


def _laid_out_like(x: Array, out: Array) -> Array:
    return out if x.stride(1) == 1 else out.contiguous()


def _by_sequence(
    check: Checker, x: Array, weight: Array, bias: Array | None, activation: str | None, seq_idx: Array
) -> Array:
    """Pack the batch into one row, in which every run of equal numbers is a sequence."""
    check.array("seq_idx", seq_idx, ("batch", "time"), INTEGERS)
    numbers = check.framework.to_numpy(seq_idx)
    opens = np.ones(numbers.shape, bool)
    opens[:, 1:] = numbers[:, 1:] != numbers[:, :-1]
    for gap in range(2, weight.shape[1]):  # the peer's taps would reach across the other tokens
        resumes = (opens & (numbers >= 0))[:, gap:] & (numbers[:, gap:] == numbers[:, :-gap])
        if resumes.any():
            expected = "one unbroken run for each sequence"
            raise check.wrong_value("seq_idx", expected, f"a break in {numbers[:, gap:][resumes][0]}")

    def cleared(array: Array) -> Array:
        return array.masked_fill(seq_idx[..., None] < 0, 0) if (numbers < 0).any() else array

    row, offsets = cleared(x).flatten(0, 1)[None], np.append(np.flatnonzero(opens), opens.size)
    return cleared(unifops.causal_conv1d(row, weight, bias, activation=activation, cu_seqlens=offsets)[0].view(x.shape))


def _advance_ring(
    check: Checker, x: Array, ring: Array, weight: Array, bias: Array | None, activation: str | None, seen: Array
) -> Array:
    xp, (batch, time, _), length = check.framework.xp, x.shape, ring.shape[1]
    rows, kept = xp.arange(batch, device=x.device)[:, None], max(time - length, 0)

    def places(start: int, stop: int) -> Array:
        return (seen[:, None] + xp.arange(start, stop, device=x.device)) % length

    state = ring[rows, places(1 - weight.shape[1], 0)]
    out, _ = unifops.causal_conv1d(x, weight, bias, state=state, activation=our_activation(activation), donate=True)
    ring[rows, places(kept, time)] = x[:, kept:].detach().to(ring.dtype)
    return out
