import math
from typing import Any

from unifops.arguments import Dequantize, Linear, Quantize, Quantized, WideLinear
from unifops.cpu.frames import KINDS, View
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, merged
from unifops.plugin import Array, Call

_MOST_SHARED = 1 << 23  # elements of x per launch, which bounds the copy that the threads share
_FEWEST_TOKENS, _MOST_TOKENS = 128, 1024  # per launch: enough to repay decoding, and sums that stay in cache


def quantize(call: Call, args: Quantize) -> tuple[Array, Array]:
    x, blocks, pow2, given = args
    shape = tuple(x.shape)
    codes = empty(call, shape, blocks.format.code_dtype(call.framework))
    scales = empty(call, blocks.grid(shape), "float32") if given is None else given
    stacks, work = (merged(call, array, 2) for array in (x, codes, scales)), math.prod(shape) // 6
    launch("fp8_quantize.quantize", bridge(call), work, *stacks, *_coding(args), given is None, pow2, None)
    return codes, scales


def dequantize(call: Call, args: Dequantize) -> Array:
    source = args.source
    out = empty(call, tuple(source.codes.shape), args.dtype)
    stacks = (merged(call, array, 2) for array in (out, source.codes, source.scales))
    launch("fp8.dequantize", bridge(call), math.prod(out.shape) // 6, *stacks, *_coding(source))
    return out


def fake_quantize(call: Call, args: Quantize) -> Array:
    out = empty(call, tuple(args.x.shape), call.dtype)
    operands = merged(call, args.x, 2), None, None, *_coding(args), True, args.pow2, merged(call, out, 2)
    launch("fp8_quantize.quantize", bridge(call), math.prod(out.shape) // 4, *operands)
    return out


def fp8_linear(call: Call, args: Linear) -> Array:
    x, weight, bias = args
    return _project(call, x, weight.codes, bias, (merged(call, weight.scales, 2), *_coding(weight)))


def linear(call: Call, args: WideLinear) -> Array:
    return _project(call, *args, None)


def _project(call: Call, x: Array, weight: Array, bias: Array | None, coding: tuple[Any, ...] | None) -> Array:
    out = empty(call, (*x.shape[:-1], weight.shape[0]), call.dtype)
    multiply(call, merged(call, out, 1), merged(call, x, 1), merged(call, weight, 2), bias, coding)
    return out


def multiply(
    call: Call, out: View, x: View, weight: View, bias: Array | None = None, coding: tuple[Any, ...] | None = None
) -> None:
    """`out = x @ weight.T + bias`, for a stack of one weight. An FP8 one has a `coding`: scales, block and format."""
    (_, dtype, (_, outputs, inputs), *_), tokens = weight.buffer, x.buffer[2][0]
    operands = x, weight, *(coding or (None, max(outputs, 1), max(inputs, 1), KINDS[dtype])), bias, out
    most = min(max(_MOST_SHARED // max(inputs, 1) // _FEWEST_TOKENS, 1) * _FEWEST_TOKENS, _MOST_TOKENS)
    for first in range(0, tokens, most):
        count = min(most, tokens - first)
        launch("linear.linear", bridge(call), (count + 6) * outputs * inputs // 200, *operands, first, count)


def _coding(record: Quantize | Quantized) -> tuple[int, int, int]:
    rows, columns, format = record.blocks
    return rows, columns, KINDS[format.dtype]
