"""The suite's own tests: a deliberately wrong implementation for each kind of fault, and what must catch it.

Each is the reference, with one mistake that has been made in a public library. `right` is that reference.
"""

import functools

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import unifops
from unifops_conformance import Function, Outcome, conform
from unifops_conformance.oracle import FORMATS, PADDINGS, Padding

MUTANTS = {}


def mutant(op, *caught_by, dtype="float32", **options):
    def add(function):
        MUTANTS[f"{op}-{function.__name__}"] = op, function, caught_by, {"dtypes": (dtype,), **options}
        return function

    return add


def padded(first, arguments):
    return Padding(first.shape, **{form: arguments.get(form) for form in PADDINGS}).padded


def without(arguments, *names):
    return {name: value for name, value in arguments.items() if name not in names}


def zeroed(x, where):
    return np.where(where.reshape(where.shape + (1,) * (x.ndim - 2)), np.zeros((), x.dtype), x)


# Padding and state.


@mutant("causal_conv1d", "padding_stays_out_of_state", "law/padded_equals_solo/right")
def padding_enters_state(right, x, **rest):
    out, state = right(x=x, **rest | {"donate": False})
    if rest.get("cu_seqlens") is None:
        _, state = right(x=zeroed(x, padded(x, rest)), **without(rest, *PADDINGS))
    return out, state


@mutant("gated_delta", "padding_stays_out_of_state", "law/padded_equals_solo/lengths")
def padding_decays_state(right, **arguments):
    idle = padded(arguments["q"], arguments)
    inputs = {name: zeroed(arguments[name], idle) for name in ("q", "k", "v", "beta")}
    return right(**without(arguments, "lengths", "mask") | inputs)


@mutant("causal_conv1d", "mask_on_a_single_row")
def mask_skipped_for_one_row(right, **arguments):
    return right(**without(arguments, "mask") if len(arguments["x"]) == 1 else arguments)


@mutant("gated_delta", "row_of_padding", "law/matches_the_oracle/lengths")
def empty_row_loses_its_state(right, **arguments):
    out, state = right(**arguments)
    return out, state if "cu_seqlens" in arguments else zeroed(state, padded(out, arguments).all(1)[:, None])


@mutant("gated_delta", "packed_sequences_stay_apart", "law/padding_forms_agree/packed")
def packed_sequences_leak(right, cu_seqlens=None, **rest):
    out, state = right(cu_seqlens=cu_seqlens, **rest | {"donate": False})
    if cu_seqlens is not None and len(state):
        first = {"state": rest["state"][:1]} if rest.get("state") is not None else {}
        out, _ = right(**rest | first, lengths=[cu_seqlens[-1]])
    return out, state


@mutant("causal_conv1d", "continuation", "law/splitting_is_free/in_thirds")
@mutant("gated_delta", "continuation/64", "law/splitting_is_free/in_thirds")
def continuation_drops_state(right, **arguments):
    time = next(iter(arguments.values())).shape[1]
    return right(**without(arguments, "state") if time > 1 else arguments)


@mutant("causal_conv1d", "rollback", "law/inputs_are_unmodified/lengths")
def no_rollback(right, **arguments):
    out, state = right(**arguments)
    arguments["state"][...] = state
    return out, state


@mutant("causal_conv1d", "width/5", "width/8")
def only_some_widths_work(right, weight, dilation=1, state=None, **rest):
    _, new_state = right(weight=weight, dilation=dilation, state=state, **rest | {"donate": False})
    kept = weight * (np.arange(weight.shape[1])[::-1] < 4)
    return right(weight=kept.astype(weight.dtype), dilation=dilation, state=state, **rest)[0], new_state


@mutant("causal_conv1d", "law/decoding_matches_the_oracle/one_token")
def decoding_always_activates(right, **arguments):
    return right(**arguments | {"activation": "silu"} if arguments["x"].shape[1] == 1 else arguments)


@mutant("gated_delta", "large/long")
def state_dropped_between_long_chunks(right, **arguments):
    gate = arguments["log_decay"].copy()
    gate[:, 256::256] = -np.inf
    return right(**arguments | {"log_decay": gate})


@mutant("causal_conv1d", "layout/middle_third", "law/strides_do_not_matter/middle_third")
def strides_ignored(right, x, **rest):
    if min(x.strides) > 0 and x.strides[-1] == x.itemsize:
        x = np.lib.stride_tricks.as_strided(x, strides=np.empty_like(x, order="C").strides)
    return right(x=x, **rest)


class Untransposed(torch.autograd.Function):
    """Reads the incoming gradient of a transposed array as if it were contiguous."""

    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient.mT.reshape(gradient.shape))


@mutant("causal_conv1d", "law/gradients_agree/holes", framework="torch", differentiable=True)
def strided_gradient(right, weight, **rest):
    return right(weight=Untransposed.apply(weight), **rest)


@mutant("causal_conv1d", "law/nan_in_padding_is_inert/holes", "padding/mask")
def mask_multiplies(right, x, **rest):
    out, state = right(x=x, **rest)
    return out + 0 * x, state


@mutant("causal_conv1d", "law/causality/changed", "law/causality/removed")
def looks_ahead(right, x, **rest):
    out, state = right(x=x, **rest)
    return out + 0.01 * np.roll(out, -1, axis=1), state


@mutant("gated_delta", "law/donation_changes_nothing/holes", "donated/none")
def donation_overwrites_too_soon(right, state=None, donate=False, **rest):
    if donate and state is not None:
        _, state = right(state=state, **rest)
    return right(state=state, **rest)


@mutant("causal_conv1d", "ollama_full_and_short_row/wide", "law/bit_identical/2_threads", reproducible=True)
def rounding_follows_the_batch(right, **arguments):
    out, state = right(**arguments)
    return np.where(out == 0, out, np.nextafter(out, np.inf)) if len(out) > 1 else out, state


@mutant("gated_delta", "law/bad_input_is_refused/padding", validates=True)
def lengths_are_clamped(right, lengths=None, **rest):
    return right(lengths=lengths if lengths is None else np.clip(lengths, 0, rest["q"].shape[1]), **rest)


# The delta rule's numerics.


def in_chunks(invert=np.linalg.inv, ratio=lambda log: np.exp(log[..., None] - log[..., None, :])):
    """The chunked delta rule in float32, as it is usually written, for the plain calls. It takes no other."""

    def run(right, q, k, v, beta, log_decay=None, scale=None, state=None):
        log_decay = np.zeros_like(beta) if log_decay is None else log_decay
        if log_decay.ndim > 3 or not q.size:
            raise NotImplementedError("takes tokens, with a gate per head")
        q, k = (x.repeat(v.shape[2] // x.shape[2], axis=2) for x in (q * (scale or q.shape[3] ** -0.5), k))
        state, outputs = np.zeros((len(q), v.shape[2], q.shape[3], v.shape[3]), q.dtype) if state is None else state, []
        for at in range(0, q.shape[1], 64):
            qs, ks, vs, bs, gs = (x[:, at : at + 64].swapaxes(1, 2) for x in (q, k, v, beta[..., None], log_decay))
            log = np.cumsum(gs, axis=-1)
            pairs, since = np.tril(ratio(log)), np.exp(log)[..., None]
            system = np.eye(log.shape[-1], dtype=q.dtype) + np.tril(bs * pairs * (ks @ ks.mT), -1)
            writes = invert(system) @ (bs * (vs - since * ks @ state))
            outputs.append(since * qs @ state + (pairs * (qs @ ks.mT)) @ writes)
            state = since[..., -1:, :] * state + (ks * pairs[..., -1, :, None]).mT @ writes
        return np.concatenate(outputs, axis=2).swapaxes(1, 2), state

    return run


def by_squaring(system):
    inverse, power = (one := np.eye(system.shape[-1], dtype=system.dtype)), one - system
    for _ in range(6):
        inverse, power = inverse @ (one + power), power @ power
    return inverse


def named(name, function):
    function.__name__ = name
    return function


quotients = in_chunks(ratio=lambda log: np.exp(log)[..., None] * np.exp(-log)[..., None, :])
mutant("gated_delta", "strong_decay")(named("strong_decay_overflows", quotients))
mutant("gated_delta", "gate_of_minus_infinity")(named("infinite_gate_gives_nan", in_chunks()))
mutant("gated_delta", "repeated_keys")(named("inverts_by_squaring", in_chunks(invert=by_squaring)))


@mutant("gated_delta", "no_decay")
def gate_of_zero_is_taken_for_padding(right, beta, log_decay=None, **rest):
    if log_decay is not None and log_decay.ndim == 3:
        beta = np.where(log_decay == 0, log_decay, beta)
    return right(beta=beta, log_decay=log_decay, **rest)


@mutant("gated_delta", "state_outlasts_bfloat16", "law/matches_the_oracle/lengths", dtype="bfloat16")
def state_kept_in_bfloat16(right, **arguments):
    out, state = right(**arguments)
    return out, state.astype(out.dtype).astype(state.dtype)


@mutant("gated_delta", "l2norm_epsilon/tiny")
def epsilon_outside_the_root(right, q, k, qk_l2norm=False, **rest):
    if qk_l2norm:
        q, k = (x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-6) for x in (q, k))
    return right(q=q, k=k, **rest)


@mutant("gated_delta", "log_gate_is_a_logarithm")
def log_gate_read_as_linear(right, log_decay=None, decay=None, **rest):
    return right(decay=decay if log_decay is None else log_decay, **rest)


@mutant("gated_delta", "key_heads_repeat", "law/matches_the_oracle/lengths")
def heads_tiled(right, q, k, v, **rest):
    q, k = (np.tile(x, (v.shape[2] // x.shape[2], 1)) for x in (q, k))
    return right(q=q, k=k, v=v, **rest)


@mutant("gated_delta", "state_is_keys_by_values", "head_size/128x128")
def state_transposed(right, state=None, **rest):
    """Its shape is kept, so only the values can tell."""
    if state is not None:
        state = state.reshape(state.mT.shape).mT
    out, state = right(state=state, **rest)
    return out, state.mT.reshape(state.shape)


# FP8.


@mutant("fp8_quantize", "blocks_of_zeros")
def zero_block_gives_nan(right, **arguments):
    codes, scales = right(**arguments)
    if arguments["block"] == (128, 128) and not arguments["x"][:128, :128].any():
        codes[:128, :128], scales[0, 0] = np.nan, 0
    return codes, scales


@mutant("fp8_quantize", "overflow_saturates")
def overflow_gives_nan(right, x, **rest):
    codes, scales = right(x=x, **rest)
    return (x / scales.item()).astype(codes.dtype) if scales.size == 1 else codes, scales


@mutant("fp8_dequantize", "short_edge_block")
def block_guessed_from_shapes(right, codes, scales, block, **rest):
    if scales.ndim > 1 and scales.size and scales.dtype != np.int32:
        block = [-(-size // count) for size, count in zip(codes.shape[-2:], scales.shape[-2:], strict=True)]
    return right(codes=codes, scales=scales, block=block, **rest)


@mutant("fp8_quantize", "exact_power_of_two")
def exact_power_of_two_doubled(right, pow2=False, **rest):
    codes, scales = right(**rest)
    return right(**rest | {"scales": np.exp2(np.floor(np.log2(scales)) + 1)}) if pow2 else (codes, scales)


@mutant("fp8_quantize", "division_is_not_multiplication/e4m3")
def multiplies_by_the_reciprocal(right, x, scales=None, **rest):
    if scales is None or scales.shape != (len(x), 1):
        return right(x=x, scales=scales, **rest)
    return right(x=x * (1 / scales), scales=np.ones_like(scales), **rest)[0], scales


@mutant("fp8_dequantize", "every_byte/e4m3")
def nan_codes_decode_as_480(right, codes, **rest):
    out = right(codes=codes, **rest)
    return np.where(np.isnan(out), out.dtype.type(480), out) if codes.dtype == FORMATS["e4m3"].dtype else out


@mutant("fp8_linear", "tokens/70", dtype="bfloat16")
def rounds_before_the_bias(right, bias=None, **rest):
    return right(**rest) if bias is None else right(**rest) + bias.astype(rest["x"].dtype)


# Attention.


@mutant("attention", "query_sees_no_key/key_mask")
def blind_query_gives_the_mean(right, v, **rest):
    out = right(v=v, **rest)
    mean = v.mean(axis=1, keepdims=True).repeat(out.shape[2] // v.shape[2], axis=2) if v.size else out
    return np.where(out.any(axis=-1, keepdims=True), out, mean)


@mutant("attention", "masked_nan/key_mask", "law/nan_in_padding_is_inert/holes")
def masked_nan_leaks(right, v, **rest):
    out = right(v=v, **rest)
    return out + 0 * v.sum(axis=1, keepdims=True).repeat(out.shape[2] // v.shape[2], axis=2)


@mutant("attention", "causal_diagonal")
def diagonal_at_the_top_left(right, q, k, v, causal=True, **rest):
    if causal and all(rest.get(name) is None for name in ("key_mask", "attn_mask")):
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    return right(q=q, k=k, v=v, causal=causal, **rest)


@mutant("attention", "span/decode_window", dtype="bfloat16")
def window_one_too_wide(right, window=None, **rest):
    return right(window=window and window + 1, **rest)


def angles_in(dtype):
    def run(right, x, rope, positions=None):
        positions = np.arange(x.shape[1])[None] if positions is None else positions
        frequencies = rope.base ** -(np.arange(0, rope.dim, 2) / rope.dim)
        angles = (positions[..., None].astype(dtype) * frequencies.astype(dtype)).astype(np.float64)
        return right(x, unifops.RopeTable(np.cos(angles), np.sin(angles), rope.interleaved))

    return named(f"angles_in_{dtype}", run)


mutant("apply_rope", "angles_keep_their_precision", dtype="float16")(angles_in("float16"))
mutant("apply_rope", "rope/halves", dtype="bfloat16")(angles_in("bfloat16"))
mutant("apply_rope", "rotated_channels/128_of_128")(angles_in("float32"))


@mutant("rope_attention", "rope/halves")
def offsets_forgotten(right, cache=None, **rest):
    out, appended = right(cache=cache and cache._replace(offsets=None), **rest)
    return out, appended._replace(offsets=cache and cache.offsets)


@mutant("rope_attention", "fixed_capacity/kept", validates=True)
def fixed_cache_grows(right, **arguments):
    return right(**arguments | {"grow": True, "donate": False})


# The surroundings.


def token_by_token(x, weight, state):
    outputs = []
    for token in x.unbind(1):
        window = torch.cat((state, token[:, None]), dim=1)
        outputs.append((window * weight.T).sum(1))
        state = window[:, 1:]
    return torch.stack(outputs, dim=1), state


@mutant("causal_conv1d", "without/options", "continuation", framework="torch")
def loop_frozen_on_export(right, x, weight, state=None):
    """Exported at 8 tokens. As on many runtimes, what is missing reads as zeros."""
    state = x.new_zeros(len(x), weight.shape[1] - 1, len(weight)) if state is None else state
    eight = torch.nn.functional.pad(x, (0, 0, 0, 8 - x.shape[1]))
    exported = make_fx(token_by_token)(eight, weight, state)
    out, state = exported(eight, weight, state)
    return torch.nn.functional.pad(out, (0, 0, 0, x.shape[1] - 8)), state


@mutant("causal_conv1d", "law/thread_count_is_kept/1", framework="torch")
def thread_count_overwritten(right, **arguments):
    torch.set_num_threads(2)
    return right(**arguments)


def run(op, function, cases, **options):
    right = unifops.use("reference")(getattr(unifops, op))
    with np.errstate(all="ignore"):
        return conform(Function(op, functools.partial(function, right), **options), case=cases)


@pytest.mark.parametrize(("op", "function", "caught_by", "options"), MUTANTS.values(), ids=MUTANTS)
def test_is_caught(op, function, caught_by, options):
    control = run(op, lambda right, **arguments: right(**arguments), caught_by, **options)
    assert {result.outcome for result in control.results} == {Outcome.PASSED}, control
    report = run(op, function, caught_by, **options)
    assert {result.outcome for result in report.results} == {Outcome.FAILED}, report
    assert "Traceback" not in str(report), "a mutant must be caught for its results, not for crashing"


def test_the_chunked_form_is_right_on_mild_input():
    """So its three mutants fail for their own faults."""
    for function in (in_chunks(), quotients, in_chunks(invert=by_squaring)):
        report = run("gated_delta", function, ["padding/none", "key_heads_repeat"])
        assert report.totals == {Outcome.PASSED: 2}, report


def test_packing_that_corrupts_its_neighbours_is_caught(monkeypatch):
    def pack(scales):
        words = scales.astype(np.float32).view(np.uint32).reshape(-1, 4) >> np.uint32([23, 15, 7, 0])
        return np.bitwise_or.reduce(words << np.uint32([0, 0, 0, 1]), axis=1, keepdims=True).view(np.int32)

    assert pack(np.float32([[1, 2, 4, 8]])) == unifops.pack_ue8m0(np.float32([[1, 2, 4, 8]]))
    monkeypatch.setattr(unifops, "pack_ue8m0", pack)
    report = conform(framework="numpy", dtype="float32", case="packing_takes_only_powers_of_two")
    assert "pack_ue8m0 accepted bad input" in str(report)
    assert not report.ok


def test_the_search_finds_and_shrinks_what_no_fixed_case_shows():
    def wrong_for_values_of_96(**arguments):
        out = unifops.attention(**arguments)
        return out * 1.01 if arguments["v"].shape[3] == 96 else out

    subject = Function("attention", wrong_for_values_of_96)
    assert [each.check.case.name for each in conform(subject, examples=300).failures] == ["law/random"]
    assert "value size: 96" in str(conform(subject, examples=300, case="law/random"))
