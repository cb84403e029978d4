"""Each op's backward pass. It is given the op's arguments and its results' cotangents, and recomputes the rest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unifops.arguments import ApplyRope, Attention, Conv, Delta, Linear, Norm, Quantize, RopeAttention, WideLinear
from unifops.buffers import numpy_buffer
from unifops.cpu.fp8 import multiply
from unifops.cpu.frames import KINDS, Table, View
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, merged
from unifops.cpu.rope import Angles, angles
from unifops.padding import Tokens
from unifops.plugin import Array, Call
from unifops.reference.scales import decode_scales

Cotangents = tuple[Array | None, ...]
Gradients = dict[str, Array]


def causal_conv1d(call: Call, args: Conv, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    inputs = {"x": args.x, "weight": args.weight, "bias": args.bias, "state": args.state}
    found, tokens = _room(call, inputs, wanted), args.tokens
    work = (tokens.batch * tokens.time + tokens.sequences) * math.prod(args.weight.shape) // 4
    flow = *inputs.values(), *cotangents, *map(found.get, inputs), args.dilation, args.silu
    launch("conv_backward.causal_conv1d", bridge(call), work, *flow, tokens)
    return found


def gated_delta(call: Call, args: Delta, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    inputs = {"q": args.q, "k": args.k, "v": args.v, "beta": args.beta, "gate": args.gate, "state": args.state}
    found, (batch, time, heads, value_dim) = _room(call, inputs, wanted), args.v.shape
    work = (batch * time + args.tokens.sequences) * heads * (args.q.shape[3] + 32) * (value_dim + 32) // 8
    flow = *inputs.values(), *cotangents, *map(found.get, inputs), args.scale, args.gate_is_log, args.qk_l2norm
    launch("delta_backward.gated_delta", bridge(call), work, *flow, args.tokens)
    return found


def apply_rope(call: Call, args: ApplyRope, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    found, (batch, time, heads, dim) = _room(call, {"x": args.x}, wanted), args.x.shape
    tokens, work = Tokens(batch, time, batch), batch * time * (heads + 2) * dim // 4
    turns = angles(args.rotation, tokens, None)
    launch("rope_backward.apply_rope", bridge(call), work, *cotangents, found.get("x"), tokens, *turns)
    return found


def attention(call: Call, args: Attention, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    places = args.query_tokens, args.key_tokens, None, *Angles()
    return _attend(call, args, (None, None), (*cotangents, None, None), wanted, places, args.k.shape[1], args.attn_mask)


def rope_attention(call: Call, args: RopeAttention, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    past, tokens = args.past, args.tokens
    turns = angles(args.rotation, tokens, past.lengths if past.offsets is None else past.lengths + past.offsets)
    places = tokens, tokens, Table(past.lengths), *turns
    return _attend(call, args, (past.keys, past.values), cotangents, wanted, places, past.filled, None)


def _attend(
    call: Call,
    args: Attention | RopeAttention,
    cache: tuple[Array | None, Array | None],
    cotangents: Cotangents,
    wanted: frozenset[str],
    places: tuple[Any, ...],
    keys: int,
    attn_mask: Array | None,
) -> Gradients:
    """`places` holds the kernel's tokens, lengths and angles. No sequence has more than `keys`."""
    (scale, causal, window, softcap, sinks), (batch, time, heads, dim) = args.scoring, args.q.shape
    inputs = {"q": args.q, "k": args.k, "v": args.v, "past.keys": cache[0], "past.values": cache[1]}
    if not (found := _room(call, inputs | {"scoring.sinks": sinks}, wanted)):
        return found
    work = batch * (time + 16) * heads * (min(keys, window or keys) + 16) * (dim + args.v.shape[3]) // 40
    flow = *inputs.values(), *cotangents, *map(found.get, (*inputs, "scoring.sinks")), *places
    rules = scale, causal, window or 0, softcap or 0.0, sinks, attn_mask
    launch("attention_backward.attend", bridge(call), work, *flow, *rules)
    return found


def rms_norm(call: Call, args: Norm, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    found = _room(call, {"x": args.x, "gate": args.gate, "weight": args.weight}, wanted)
    x, gate, d_out, d_x, d_gate = (
        None if each is None else merged(call, each, 1)
        for each in (args.x, args.gate, *cotangents, found.get("x"), found.get("gate"))
    )
    flow = x, gate, args.weight, d_out, d_x, d_gate, found.get("weight"), args.offset, args.eps
    launch("norm_backward.rms_norm", bridge(call), math.prod(args.x.shape) // 2, *flow)
    return found


def fake_quantize(call: Call, args: Quantize, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    return {"x": _only(call, cotangents, args.x.shape)}


def linear(call: Call, args: WideLinear, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    found = _room(call, args._asdict(), wanted)
    d_out = _project_back(call, found, cotangents, args.x, args.weight, None)
    if "weight" in found:
        x = _flipped(_stack(merged(call, args.x, 1)))
        multiply(call, merged(call, found["weight"], 1), _flipped(d_out), x)
    return found


def fp8_linear(call: Call, args: Linear, cotangents: Cotangents, wanted: frozenset[str]) -> Gradients:
    found, (codes, scales, blocks) = _room(call, {"x": args.x, "bias": args.bias}, wanted), args.weight
    if call.framework.dtype_names[scales.dtype] == "int32":  # packed along the other axis
        scales = decode_scales(call.framework, scales, blocks.grid(codes.shape)[1])
    coding = _flipped(merged(call, scales, 2)), blocks.columns, blocks.rows, KINDS[blocks.format.dtype]
    _project_back(call, found, cotangents, args.x, codes, coding)
    return found


def _project_back(
    call: Call, found: Gradients, cotangents: Cotangents, x: Array, weight: Array, coding: tuple[Any, ...] | None
) -> View:
    """Fill in the gradients of x and of the bias. Returns the cotangent as a matrix."""
    d_out = merged(call, _only(call, cotangents, (*x.shape[:-1], weight.shape[0])), 1)
    if "x" in found:
        multiply(call, merged(call, found["x"], 1), d_out, _flipped(merged(call, weight, 2)), None, coding)
    if "bias" in found:
        ones = np.ones((1, math.prod(x.shape[:-1])), np.float32)
        multiply(call, merged(call, found["bias"], 1), View(ones, numpy_buffer(ones)), _flipped(_stack(d_out)))
    return d_out


def _only(call: Call, cotangents: Cotangents, shape: Sequence[int]) -> Array:
    return call.framework.xp.zeros(shape, dtype=call.like.dtype) if cotangents[0] is None else cotangents[0]


def _flipped(view: View) -> View:
    """With its last two axes swapped."""
    address, dtype, shape, strides, unit = view.buffer
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (shape, strides))
    return View(view.base, (address, dtype, shape, strides, unit))


def _stack(view: View) -> View:
    address, dtype, shape, strides, unit = view.buffer
    return View(view.base, (address, dtype, (1, *shape), (0, *strides), unit))


def _room(call: Call, inputs: Mapping[str, Array], wanted: frozenset[str]) -> Gradients:
    """A new array for each of these gradients that is wanted."""
    names = call.framework.dtype_names
    return {name: empty(call, tuple(each.shape), names[each.dtype]) for name, each in inputs.items() if name in wanted}
