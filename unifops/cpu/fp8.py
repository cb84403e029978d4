import math

from unifops.arguments import Dequantize, Linear, Quantize, Quantized
from unifops.cpu.frames import KINDS, tensor
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty
from unifops.plugin import Array, Call

_TOKENS_PER_LAUNCH = 1020  # bounds the copy of x that the threads share


def quantize(call: Call, args: Quantize) -> tuple[Array, Array]:
    x, blocks, pow2, given = args
    shape = tuple(x.shape)
    codes = empty(call, shape, blocks.format.code_dtype(call.framework))
    scales = empty(call, blocks.grid(shape), "float32") if given is None else given
    x, *quantized = (_stacked(call, array) for array in (x, codes, scales))
    launch("fp8.quantize", bridge(call), math.prod(shape) // 4, x, *quantized, *_coding(args), given is None, pow2)
    return codes, scales


def dequantize(call: Call, args: Dequantize) -> Array:
    source = args.source
    out = empty(call, tuple(source.codes.shape), args.dtype)
    stacks = (_stacked(call, array) for array in (out, source.codes, source.scales))
    launch("fp8.dequantize", bridge(call), math.prod(out.shape) // 6, *stacks, *_coding(source))
    return out


def fake_quantize(call: Call, args: Quantize) -> Array:
    return dequantize(call, Dequantize(Quantized(*quantize(call, args), args.blocks), call.dtype))


def linear(call: Call, args: Linear) -> Array:
    (x, weight, bias), host, xp = args, bridge(call), call.framework.xp
    (outputs, inputs), tokens = weight.codes.shape, math.prod(x.shape[:-1])
    out = empty(call, (*x.shape[:-1], outputs), call.dtype)
    x_rows, out_rows = (each if x.ndim == 2 else xp.reshape(each, (tokens, each.shape[-1])) for each in (x, out))
    operands = x_rows, _stacked(call, weight.codes), _stacked(call, weight.scales), *_coding(weight), bias, out_rows
    for first in range(0, tokens, _TOKENS_PER_LAUNCH):
        count = min(_TOKENS_PER_LAUNCH, tokens - first)
        launch("fp8_linear.linear", host, (count + 6) * outputs * inputs // 100, *operands, first, count)
    return out


def _coding(record: Quantize | Quantized) -> tuple[int, int, int]:
    rows, columns, format = record.blocks
    return rows, columns, KINDS[format.dtype]


def _stacked(call: Call, array: Array) -> Array:
    """`array` as a stack of matrices, `(count, rows, columns)`. A contiguous array is never copied."""
    shape = array.shape
    if len(shape) > 2:
        return call.framework.xp.reshape(array, (math.prod(shape[:-2]), *shape[-2:]))
    address, dtype, _, strides, unit = bridge(call).buffer(array)
    return tensor((address, dtype, (1, *shape), (0, *strides), unit))
