"""Each op's backward pass. It is given the op's arguments and its results' cotangents, and recomputes the rest."""

import math
from collections.abc import Mapping

from unifops.arguments import Conv, Delta
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty
from unifops.plugin import Array, Call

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


def _room(call: Call, inputs: Mapping[str, Array], wanted: frozenset[str]) -> Gradients:
    """A new array for each of these gradients that is wanted."""
    names = call.framework.dtype_names
    return {name: empty(call, tuple(each.shape), names[each.dtype]) for name, each in inputs.items() if name in wanted}
