"""Implementations on ONNX Runtime's fused nodes. Other runtimes lack those, so they are used only on request.

Conv has none here: in our layout, `CausalConvWithState` is slower than the standard ops.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from unifops import RopeTable, native, use
from unifops.arguments import Delta, Scoring
from unifops.plugin import Call, Implementation
from unifops.sizes import Size, larger
from unifops.symbolic import Symbol


def fused_nodes() -> AbstractContextManager[None]:
    """A context in which the ops become ONNX Runtime's own nodes where they can, as under `torch.onnx.export`."""
    return use("fused", fallback=True)


def _fused(op: str, inputs: list[Any], results: list[tuple[Any, ...]], **attributes: Any) -> list[Symbol]:
    raws = inputs[0].graph.custom("com.microsoft", op, inputs, results, **attributes)
    return [inputs[0].derived(raw, shape) for raw, shape in zip(raws, results, strict=True)]


def _merged(x: Symbol) -> Symbol:
    return x if x.ndim == 3 else x.reshape((*x.shape[:2], x.shape[2] * x.shape[3]))


def _delta(arrays: native.Arrays, args: Delta) -> tuple[Symbol, Symbol]:
    assert args.gate is not None
    assert args.state is not None
    q, k, v, gate = (_merged(x) for x in (args.q, args.k, args.v, args.gate))
    heads = {"q_num_heads": args.q.shape[2], "kv_num_heads": args.v.shape[2]}
    inputs, results = [q, k, v, args.state, gate, args.beta], [v.shape, args.state.shape]
    out, state = _fused("LinearAttention", inputs, results, scale=args.scale, update_rule="gated_delta", **heads)
    return out.reshape(args.v.shape), state


def _rotate(x: Symbol, table: RopeTable) -> Symbol:
    """Every token is given a position of its own, in a table of the call's angles."""
    xp, (batch, time, heads, _), pairs = x.unifops_framework.xp, x.shape, table.cos.shape[2]
    cos, sin = (xp.broadcast_to(each, (batch, time, pairs)).reshape((batch * time, pairs)) for each in table[:2])
    inputs = [_merged(x), xp.arange(batch * time).reshape((batch, time)), cos, sin]
    (out,) = _fused("RotaryEmbedding", inputs, [inputs[0].shape], interleaved=table.interleaved, num_heads=heads)
    return out.reshape(x.shape)


def _attend(arrays: native.Arrays, qkv: Any, cache: Any, lengths: Symbol, counts: Symbol, scoring: Scoring) -> Any:
    dim, value_dim, capacity = qkv[0].shape[3], qkv[2].shape[3], cache[2]
    size = -(-max(dim, value_dim) // 8) * 8  # the node takes one size for keys and values, a multiple of 8
    q, k, v, keys, values = (native.pad(arrays.framework, x, 3, size) for x in (*qkv, *cache[:2]))
    xp, sinks = arrays.xp, None if scoring.sinks is None else arrays.widen(scoring.sinks)
    counts = xp.maximum(counts, 1 - lengths)  # it wants a token in every row's cache
    options = {"scale": scoring.scale, "softcap": scoring.softcap or 0.0, "local_window_size": scoring.window or -1}
    options |= {"num_heads": q.shape[2], "kv_num_heads": k.shape[2]}

    def attend(room: Any) -> tuple[Symbol, Symbol, Symbol]:
        last, total, real = (xp.asarray(each).astype("int32") for each in (lengths + counts - 1, room, counts))
        inputs: list[Any] = [*map(_merged, (q, k, v)), keys, values, last, total, *[None] * 4, sinks, *[None] * 4, real]
        held = *keys.shape[:2], room, size
        out, new_keys, new_values = _fused("GroupQueryAttention", inputs, [inputs[0].shape, held, held], **options)
        return out, new_keys[:, :, :capacity, :dim], new_values[:, :, :capacity, :value_dim]

    # It wants room for padding too. A cache that has it is passed straight through, so that it can be bound in place.
    ample = partial(attend, larger(keys.shape[2] + q.shape[1], capacity))
    if capacity == keys.shape[2]:
        fits = xp.max(lengths) + q.shape[1] <= capacity
        out, *caches = q.unifops_framework.branch(fits, partial(attend, capacity), ample)
    else:
        out, *caches = ample()
    return out.reshape(q.shape)[..., :value_dim], *caches


def _declines(call: Call, args: Any) -> str | None:
    if reason := native.declines(call, args):
        return reason
    heads = [call.like] if call.op == "apply_rope" else [args.q, args.k, args.v]
    if any(isinstance(size, Size) for x in heads for size in x.shape[2:]):
        return "needs fixed head sizes, which unifops_onnx.reshape keeps"
    if call.op == "apply_rope":
        return None
    if call.op == "rope_attention" and not args.scoring.causal:
        return "takes causal attention only"
    if call.op == "gated_delta":
        return "takes a logarithmic gate" if args.gate is not None and not args.gate_is_log else _zero_scale(args.scale)
    return _zero_scale(args.scoring.scale)


def _zero_scale(scale: float) -> str | None:
    return None if scale else "reads a scale of 0 as the default"


IMPLEMENTATIONS = tuple(
    Implementation(
        op,
        "fused",
        native.runner(maths, native.Natives(rotate=_rotate)),
        _declines,
        held_back=lambda call, args: "runs on ONNX Runtime only",
    )
    for op, maths in (
        ("gated_delta", native.around_delta(_delta)),
        ("apply_rope", native.apply_rope),
        ("rope_attention", native.around_cached_attention(_attend)),
    )
)
