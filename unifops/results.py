"""What an implementation returns, for a tracer that must know before anything has run."""

from typing import Any, TypeAlias

from unifops.plugin import Call

Result: TypeAlias = tuple[tuple[int, ...], str]
"""An array's shape and dtype."""

DONATED = {"causal_conv1d": ("state",), "gated_delta": ("state",), "rope_attention": ("past.keys", "past.values")}
"""The arguments that results 1, 2 and so on may overwrite."""


def results(call: Call, args: Any) -> list[Result]:
    shape, dtype = tuple(call.like.shape), call.dtype
    match call.op:
        case "causal_conv1d":
            history = (args.weight.shape[1] - 1) * args.dilation
            return [(shape, dtype), ((args.tokens.sequences, history, shape[2]), dtype)]
        case "gated_delta":
            state = args.tokens.sequences, args.v.shape[2], shape[3], args.v.shape[3]
            return [(tuple(args.v.shape), dtype), (state, "float64" if dtype == "float64" else "float32")]
        case "fp8_quantize":
            return [(shape, args.blocks.format.code_dtype(call.framework)), (args.blocks.grid(shape), "float32")]
        case "fp8_dequantize":
            return [(shape, args.dtype)]
        case "fp8_linear":
            return [((*shape[:-1], args.weight.codes.shape[0]), dtype)]
        case "linear":
            return [((*shape[:-1], args.weight.shape[0]), dtype)]
        case "attention":
            return [((*shape[:3], args.v.shape[3]), dtype)]
        case "rope_attention":
            slots, value_dim = (args.tokens.sequences, args.k.shape[2], args.past.capacity), args.v.shape[3]
            return [((*shape[:3], value_dim), dtype), ((*slots, shape[3]), dtype), ((*slots, value_dim), dtype)]
    return [(shape, dtype)]
