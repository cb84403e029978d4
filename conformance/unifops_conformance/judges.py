"""What the contract demands of each op's result, given the arguments of the call. All arrays are NumPy's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from . import oracle
from .comparisons import require, require_close, require_form, require_identical, require_within
from .oracle import PADDINGS, Array, KVCache, Padding
from .tolerances import TOLERANCES


def judge(op: str, result: Any, arguments: dict[str, Any]) -> None:
    """Raise ``MismatchError`` unless ``result`` is right."""
    # Donation must change nothing that a caller can see in the result.
    _JUDGES[op](result, **{name: value for name, value in arguments.items() if name != "donate"})


def _causal_conv1d(result: tuple[Array, Array], x: Array, **options: Any) -> None:
    out, state = oracle.causal_conv1d(x, **options)
    _output("causal_conv1d", result[0], out, x, options)
    require_identical("state", result[1], state.astype(x.dtype))


def _gated_delta(result: tuple[Array, Array], q: Array, **options: Any) -> None:
    out, state = oracle.gated_delta(q, **options)
    state_dtype = oracle.accumulator(q.dtype)
    _output("gated_delta", result[0], out, q, options)
    require_close("state", result[1], state, state_dtype, TOLERANCES["gated_delta"])
    for n, _, tokens in Padding(q.shape, **_only(options, *PADDINGS)).sequences:
        if not tokens.size:
            require_identical(f"idle state[{n}]", result[1][n], state[n].astype(state_dtype))


def _fp8_quantize(result: tuple[Array, Array], **arguments: Any) -> None:
    (codes, scales), (right_codes, right_scales) = result, oracle.fp8_quantize(**arguments)
    if "scales" in arguments and scales.size == 1:  # a given per-tensor scale may keep its shape
        scales = scales.reshape(right_scales.shape)
    require_identical("scales", scales, right_scales)
    require_identical("codes", codes.view(right_codes.dtype) if codes.dtype == np.uint8 else codes, right_codes)


def _rope_attention(
    result: tuple[Array, KVCache],
    q: Array,
    k: Array,
    v: Array,
    rope: oracle.Rope | oracle.RopeTable | None,
    cache: KVCache | None = None,
    grow: bool = True,
    **options: Any,
) -> None:
    out, returned = result
    require(isinstance(returned, KVCache), "the cache is not a unifops.KVCache")
    expected = oracle.append_to_cache(k, v, rope, cache=cache, **_only(options, "positions", *PADDINGS))
    capacity = (returned if grow or cache is None else cache).keys.shape[2]
    for name, stored, new in (("keys", returned.keys, k), ("values", returned.values, v)):
        require_form(f"cache.{name}", stored, (len(expected.lengths), new.shape[2], capacity, new.shape[3]), new.dtype)
    _counts("cache.lengths", returned.lengths, expected.lengths)
    _counts("cache.offsets", returned.offsets, expected.offsets)
    for n, length in enumerate(expected.lengths):
        filled, old = np.s_[n, :, :length], np.s_[n, :, : 0 if cache is None else cache.lengths[n]]
        require_identical(f"cache.values[{n}]", returned.values[filled], expected.values[filled].astype(v.dtype))
        require_identical(f"old cache.keys[{n}]", returned.keys[old], expected.keys[old].astype(k.dtype))
        require_close(
            f"cache.keys[{n}]", returned.keys[filled], expected.keys[filled], k.dtype, TOLERANCES["apply_rope"]
        )
    # A rotated key near a tie may rightly round either way. Attending to the keys as they were stored, now that they
    # have been checked, spares the output a tolerance as wide as a 16-bit rounding of every key.
    _output("rope_attention", out, oracle.attend_to_cache(q, rope, returned, **options), q, options)


def _counts(name: str, actual: Array | None, expected: Array | None) -> None:
    if actual is None or expected is None:
        require(actual is expected, f"{name} is {actual}, expected {expected}")
    else:
        require(actual.dtype.kind in "iu", f"{name} has dtype {actual.dtype}, expected integers")
        require_identical(name, actual.astype(np.int64), expected.astype(np.int64))


def _output(op: str, out: Array, expected: Array, first: Array, options: dict[str, Any]) -> None:
    require_close("out", out, expected, first.dtype, TOLERANCES[op])
    if padding := _only(options, *PADDINGS):
        padded = Padding(out.shape, **padding).padded
        require_within("out[padding]", out[padded], expected[padded], 0.0)


def _rounded(op: str, first: str, out: Array, **arguments: Any) -> None:
    _output(op, out, getattr(oracle, op)(**arguments), arguments[first], arguments)


def _exact(op: str, out: Array, **arguments: Any) -> None:
    require_identical("out", out, getattr(oracle, op)(**arguments))


def _only(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


_JUDGES: dict[str, Callable[..., None]] = {
    "causal_conv1d": _causal_conv1d,
    "gated_delta": _gated_delta,
    "fp8_quantize": _fp8_quantize,
    "fp8_dequantize": partial(_exact, "fp8_dequantize"),
    "fp8_linear": partial(_rounded, "fp8_linear", "x"),
    "fp8_fake_quantize": partial(_exact, "fp8_fake_quantize"),
    "pack_ue8m0": partial(_exact, "pack_ue8m0"),
    "unpack_ue8m0": partial(_exact, "unpack_ue8m0"),
    "apply_rope": partial(_rounded, "apply_rope", "x"),
    "attention": partial(_rounded, "attention", "q"),
    "rope_attention": _rope_attention,
    "linear": partial(_rounded, "linear", "x"),
    "rms_norm": partial(_rounded, "rms_norm", "x"),
}
