"""Implementations on `mx.fast`, which are the default on a GPU."""

from typing import Any

import mlx.core as mx

from unifops import native
from unifops.arguments import Delta, Scoring
from unifops.plugin import Call, Implementation


def _delta(arrays: native.Arrays, args: Delta) -> tuple[mx.array, mx.array]:
    assert args.gate is not None
    assert args.state is not None
    decay = mx.exp(args.gate) if args.gate_is_log else args.gate
    out, state = mx.fast.gated_delta_update(args.q * args.scale, args.k, args.v, decay, args.beta, args.state.mT)
    return out, state.mT


def _turn(x: mx.array, radians: mx.array, interleaved: bool) -> mx.array:
    """`mx.fast.rope` multiplies position by frequency in float32, which is far off at large positions.

    So all the tokens of a head become one long token at position 1, whose frequencies are the exact angles.
    """
    batch, time, heads, dim = x.shape
    pairs, order = ((dim // 2, 2), (2, 0, 1, 3, 4)) if interleaved else ((2, dim // 2), (2, 3, 0, 1, 4))
    arranged = x.reshape(batch, time, heads, *pairs).transpose(order)
    periods = 1 / mx.broadcast_to(radians, (batch, time, dim // 2)).flatten()
    options: dict[str, Any] = {"traditional": interleaved, "base": None, "scale": 1.0, "offset": 1, "freqs": periods}
    turned = mx.fast.rope(arranged.reshape(1, heads, 1, -1), batch * time * dim, **options)
    return turned.reshape(arranged.shape).transpose([order.index(axis) for axis in range(5)]).reshape(x.shape)


def _attend(q: mx.array, k: mx.array, v: mx.array, mask: mx.array | None, scoring: Scoring) -> mx.array:
    rules: dict[str, Any] = {"mask": mask}
    if mask is None and scoring.causal:
        rules = {"mask": "causal", "window_size": scoring.window or -1}
    sinks = None if scoring.sinks is None else scoring.sinks.astype(q.dtype)
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scoring.scale, sinks=sinks, **rules)


def _declines(call: Call, arguments: Any) -> str | None:
    if reason := native.declines(call, arguments, packed_attention=True):
        return reason
    if call.op.endswith("attention") and arguments.scoring.softcap is not None:
        return "has no softcap"
    return None


def _held_back(call: Call, arguments: Any) -> str | None:
    return "is fused only on a GPU" if call.device == "cpu" else None


_NATIVES = native.Natives(turn=_turn, attend=_attend)

IMPLEMENTATIONS = tuple(
    Implementation(op, "mx.fast", native.runner(maths, _NATIVES), _declines, priority=-1, held_back=_held_back)
    for op, maths in (
        ("gated_delta", native.around_delta(_delta)),
        ("apply_rope", native.apply_rope),
        ("attention", native.attention),
        ("rope_attention", native.rope_attention),
    )
)
