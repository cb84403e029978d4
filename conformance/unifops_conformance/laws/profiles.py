"""All that the laws know of each op: how to draw a valid call, and which arguments go with tokens or with rows.

``trial.choose`` takes its first option unless Hypothesis is searching, so the first ones make a call that hides little:
heads are grouped and not square, and no size is a multiple of a vector.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import oracle
from ..cases import attention, conv, delta, fp8, linear, norm, rope, rope_attention
from ..cases.batches import Batch
from ..cases.catalog import Arguments
from ..oracle import PADDINGS
from ..oracle.fp8 import Block
from ..trial import Trial

_SIZES = (19, 1, 2, 7, 16, 24, 33, 64, 96, 128, 130)


@dataclass(frozen=True)
class Profile:
    """
    Attributes:
        draw: Makes the arguments for an unpadded batch.
        per_token: Arguments whose first axes are batch and time. The first result then has those too.
        per_row: Other arguments whose first axis is the batch.
        results: The name of each result.
        carry: The argument that takes the last result back.
        paddings: The forms of padding that the op takes.
        splits: Whether a sequence can be fed in pieces.
        smooth: The op in float64, if it has a derivative.
        constants: Float arguments whose gradients are not promised.
        refused: Values that an option must not take.
    """

    op: str
    draw: Callable[[Trial, Batch], Arguments]
    per_token: tuple[str, ...] = ()
    per_row: tuple[str, ...] = ()
    results: tuple[str, ...] = ("out",)
    carry: str | None = None
    paddings: tuple[str, ...] = ()
    splits: bool = False
    smooth: Callable[..., Any] | None = None
    constants: tuple[str, ...] = ()
    refused: tuple[tuple[str, object], ...] = ()


def _maybe_without(trial: Trial, arguments: Arguments, *optional: str) -> Arguments:
    omitted = [name for name in optional if trial.choose(f"omit {name}", False, True)]
    return {name: value for name, value in arguments.items() if name not in omitted}


def _conv(trial: Trial, batch: Batch) -> Arguments:
    arguments = conv.draw(
        trial,
        batch,
        channels=trial.choose("channels", *_SIZES, 1100),
        width=trial.choose("width", 4, 1, 2, 3, 5, 8),
        dilation=trial.choose("dilation", 1, 2, 3),
    )
    return _maybe_without(trial, arguments, "bias", "state", "activation")


def _heads(trial: Trial) -> tuple[int, int]:
    """A count of key heads, and a multiple of it."""
    few = trial.choose("key heads", 2, 1)
    return few, few * trial.choose("heads per key head", 2, 1, 3, 5)


def _dims(trial: Trial) -> tuple[int, int]:
    return trial.choose("key size", 22, *_SIZES[2:]), trial.choose("value size", *_SIZES)


def _delta(trial: Trial, batch: Batch) -> Arguments:
    gate = trial.choose("gate", ("log_decay", -0.3, 0), ("log_decay", -30, 0), ("decay", -1, 1), None)
    per_channel = trial.choose("gate per channel", False, True)
    arguments = delta.draw(trial, batch, heads=_heads(trial), dims=_dims(trial), gate=gate, per_channel=per_channel)
    # Short random keys are often longer than 1, and the recurrence then amplifies its rounding errors.
    arguments["qk_l2norm"] = arguments["k"].shape[3] < 16 or trial.choose("qk_l2norm", False, True)
    return _maybe_without(trial, arguments, "state")


def _scoring(trial: Trial, heads: int) -> Arguments:
    options = {
        **trial.choose("reach", {}, {"window": 1}, {"window": 4}, {"window": 100}, {"causal": False}),
        **trial.choose("scores", {}, {"scale": 0.05}, {"softcap": 2.0}),
    }
    return options | ({"sinks": trial.normal(heads)} if trial.choose("sinks", False, True) else {})


def _attention(trial: Trial, batch: Batch) -> Arguments:
    key_heads, heads = _heads(trial)
    tokens = attention.draw_tokens(trial, batch, batch, heads=(heads, key_heads), dims=_dims(trial))
    return tokens | _scoring(trial, heads)


def _rotation(trial: Trial, batch: Batch, dim: int) -> Arguments:
    pairs = max(dim // trial.choose("rotated part", 2, 4, 5), 1)
    interleaved = trial.choose("interleaved", False, True)
    kind = trial.choose("rope", "plain", "table", *(rope.ROPES if dim >= 16 else ()))
    if kind == "table":
        return {"rope": rope.draw_table(trial, *batch.shape, pairs, interleaved=interleaved)}
    embedding = rope.ROPES.get(kind) or oracle.Rope(2 * pairs, interleaved=interleaved)
    return {"rope": embedding, "positions": trial.random.integers(200, size=batch.shape)}


def _apply_rope(trial: Trial, batch: Batch) -> Arguments:
    dim = _dims(trial)[0]
    return {"x": trial.normal(*batch.shape, trial.choose("heads", 3, 1, 8), dim), **_rotation(trial, batch, dim)}


def _rope_attention(trial: Trial, batch: Batch) -> Arguments:
    (key_heads, heads), dims = _heads(trial), _dims(trial)
    cached, spare = trial.choose("cached", (6, 0, 3), (0,), (63, 300)), trial.choose("spare slots", 12, 0, 160)
    arguments = rope_attention.draw(trial, batch, cached=cached, spare=spare, heads=(heads, key_heads), dims=dims)
    arguments |= _rotation(trial, batch, dims[0]) | _scoring(trial, heads)
    if not trial.choose("positions", False, True):
        arguments.pop("positions", None)
    return _maybe_without(trial, arguments, "cache")


def _cached_attention(q: Any, k: Any, v: Any, rope: Any, cache: Any = None, **options: Any) -> Any:
    placement = {name: options[name] for name in ("positions", *PADDINGS) if name in options}
    cache = oracle.append_to_cache(k, v, rope, cache=cache, **placement)
    return oracle.attend_to_cache(q, rope, cache, **options), cache


def _columns(trial: Trial) -> int:
    return trial.choose("columns", 70, *_SIZES, 300, 1024)


def _block(trial: Trial) -> Block:
    return trial.choose("block rows", 2, 1, 128, 5, None), trial.choose("block columns", 32, 128, 1, 16, 50, None)


def _format(trial: Trial) -> str:
    return trial.choose("format", *oracle.FORMATS)


def _quantize(trial: Trial, batch: Batch) -> Arguments:
    x = fp8.draw_values(trial, *batch.shape, _columns(trial))
    return {"x": x, "block": _block(trial), "format": _format(trial), "pow2": trial.choose("pow2", False, True)}


def _weight(trial: Trial, *shape: int) -> Arguments:
    packed = trial.choose("packed scales", False, True)
    weight = fp8.draw_weight(trial, shape, _block(trial), _format(trial), pow2=packed)
    return weight | {"scales": oracle.pack_ue8m0(weight["scales"])} if packed else weight


def _dequantize(trial: Trial, batch: Batch) -> Arguments:
    return _weight(trial, *batch.shape, _columns(trial)) | {"dtype": trial.dtype}


def _linear(trial: Trial, batch: Batch) -> Arguments:
    rows, columns = trial.choose("outputs", *_SIZES, 300), _columns(trial)
    weight = (_weight if trial.op == "fp8_linear" else linear.draw_weight)(trial, rows, columns)
    arguments = {"x": trial.normal(*batch.shape, columns), **weight, "bias": trial.normal(rows)}
    return _maybe_without(trial, arguments, "bias")


def _rms_norm(trial: Trial, batch: Batch) -> Arguments:
    return _maybe_without(trial, norm.draw(trial, *batch.shape, _columns(trial)), "gate", "offset")


_BAD_SCORING = ("window", 0), ("softcap", 0.0), ("scale", np.nan)
_BAD_CODING = ("block", (0, 32)), ("block", 32), ("format", "e3m4")

PROFILES = (
    Profile(
        "causal_conv1d",
        _conv,
        per_token=("x",),
        results=("out", "state"),
        carry="state",
        paddings=PADDINGS,
        splits=True,
        smooth=oracle.causal_conv1d,
        refused=(("activation", "gelu"), ("dilation", 0)),
    ),
    Profile(
        "gated_delta",
        _delta,
        per_token=delta.PER_TOKEN,
        results=("out", "state"),
        carry="state",
        paddings=PADDINGS,
        splits=True,
        smooth=oracle.gated_delta,
        refused=(("scale", np.inf),),
    ),
    Profile("fp8_quantize", _quantize, per_row=("x",), results=("codes", "scales"), refused=_BAD_CODING),
    Profile("fp8_dequantize", _dequantize, per_row=("codes", "scales"), refused=(*_BAD_CODING, ("dtype", "int8"))),
    Profile(
        "fp8_linear",
        _linear,
        per_token=("x",),
        splits=True,
        smooth=oracle.fp8_linear,
        constants=("scales",),
        refused=_BAD_CODING,
    ),
    Profile("fp8_fake_quantize", _quantize, per_row=("x",), smooth=lambda x, **coding: x, refused=_BAD_CODING),
    Profile(
        "apply_rope",
        _apply_rope,
        per_token=("x", "rope", "positions"),
        splits=True,
        smooth=oracle.apply_rope,
        refused=(("rope", oracle.Rope(1024)),),
    ),
    Profile(
        "attention",
        _attention,
        per_token=("q", "k", "v"),
        paddings=("mask",),
        smooth=oracle.attention,
        refused=_BAD_SCORING,
    ),
    Profile(
        "rope_attention",
        _rope_attention,
        per_token=("q", "k", "v", "rope", "positions"),
        results=("out", "cache"),
        carry="cache",
        paddings=PADDINGS,
        splits=True,
        smooth=_cached_attention,
        refused=_BAD_SCORING,
    ),
    Profile("linear", _linear, per_token=("x",), splits=True, smooth=oracle.linear, refused=(("weight", None),)),
    Profile("rms_norm", _rms_norm, per_token=("x", "gate"), splits=True, smooth=oracle.rms_norm, refused=(("eps", 0),)),
)
