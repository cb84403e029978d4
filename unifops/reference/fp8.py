"""FP8 by float32 arithmetic. Frameworks' own casts disagree about overflow and NaN, so they are given neither."""

import math

from unifops.arguments import Blocks, Dequantize, Linear, Quantize, Quantized, WideLinear
from unifops.float8 import FORMATS, NAN_CODE, SMALLEST_SCALE, Format
from unifops.plugin import Array, Framework
from unifops.reference.arrays import Arrays, cast, look_up, pad
from unifops.reference.linear import linear
from unifops.reference.scales import as_bytes, decode_scales, power_of_two

_VALUES = {name: format.values() for name, format in FORMATS.items()}


def quantize(arrays: Arrays, args: Quantize) -> tuple[Array, Array]:
    framework, format, (codes, scales) = arrays.framework, args.blocks.format, _to_bytes(arrays, args)
    if format.code_dtype(framework) == "uint8":
        return codes, scales
    if framework.reinterprets:
        return framework.reinterpret(codes, format.dtype), scales
    return arrays.xp.astype(_decode(framework, codes, format), framework.dtypes[format.dtype]), scales


def _to_bytes(arrays: Arrays, args: Quantize) -> tuple[Array, Array]:
    framework, xp, format = arrays.framework, arrays.xp, args.blocks.format
    x = _in_blocks(framework, cast(xp, framework.stop_gradient(args.x), xp.float32), args.blocks)
    finite = None if arrays.surely_finite(x) else xp.isfinite(x)
    scales = args.scales
    if scales is None:
        maxima = xp.max(xp.abs(x) if finite is None else xp.where(finite, xp.abs(x), 0.0), axis=(-3, -1))
        scales = _scales_for(framework, maxima, format, args.pow2)
    quotients = xp.divide(x, framework.stop_gradient(scales)[..., :, None, :, None])
    if finite is None and format.dtype in framework.dtypes and (args.scales is None or arrays.surely_finite(quotients)):
        # Our own scales leave quotients within a rounding of the range.
        quotients = quotients if args.scales is None else xp.clip(quotients, -format.largest, format.largest)
        codes = as_bytes(framework, xp.astype(quotients, framework.dtypes[format.dtype]))
    else:
        codes = _encode(framework, quotients, finite, format)
    return _from_blocks(framework, codes, args.x.shape), scales


def dequantize(arrays: Arrays, args: Dequantize) -> Array:
    framework, (codes, scales, blocks) = arrays.framework, args.source
    values = _in_blocks(framework, _decode(framework, codes, blocks.format), blocks)
    values = values * decode_scales(framework, scales, values.shape[-2])[..., :, None, :, None]
    return cast(arrays.xp, _from_blocks(framework, values, codes.shape), framework.dtypes[args.dtype])


def fp8_linear(arrays: Arrays, args: Linear) -> Array:
    return linear(arrays, WideLinear(args.x, dequantize(arrays, Dequantize(args.weight, "float32")), args.bias))


def fake_quantize(arrays: Arrays, args: Quantize) -> Array:
    xp = arrays.xp
    rounded = dequantize(arrays, Dequantize(Quantized(*_to_bytes(arrays, args), args.blocks), arrays.call.dtype))
    if not (arrays.call.needs_grad or arrays.call.traced):
        return rounded
    x, rounded = arrays.widen(args.x), arrays.widen(rounded)
    # Subtracting a zero that depends on x passes the gradient and keeps every bit, the sign of -0 included.
    # ONNX Runtime's `where` keeps that sign only in its last argument.
    return arrays.narrow(
        xp.where(xp.abs(x) == math.inf, rounded + x, rounded - (arrays.framework.stop_gradient(x) - x))
    )


def _scales_for(framework: Framework, maxima: Array, format: Format, pow2: bool) -> Array:
    xp = framework.xp
    # `divide`, and by an array: some frameworks turn division by a number into an inexact multiplication.
    scales = xp.where(
        maxima > 0, xp.clip(xp.divide(maxima, xp.full_like(maxima, format.largest)), SMALLEST_SCALE, None), 1.0
    )
    if not pow2:
        return scales
    nearest = power_of_two(framework, xp.round(xp.log2(scales)))
    return xp.where(nearest < scales, 2 * nearest, nearest)


def _decode(framework: Framework, codes: Array, format: Format) -> Array:
    if not (framework.reinterprets or codes.dtype == framework.xp.uint8):
        return framework.xp.astype(codes, framework.xp.float32)
    return look_up(framework, _VALUES[format.name], as_bytes(framework, codes))


def _encode(framework: Framework, values: Array, saturate: Array | None, format: Format) -> Array:
    """A value past the range gets the largest code where `saturate` holds, or everywhere if that is None."""
    xp, lowest = framework.xp, 1 - format.bias
    nan = xp.isnan(values)
    size = xp.clip(xp.where(nan, 0.0, xp.abs(values)), 0.0, format.largest)
    # log2 may land on the wrong side of a power of two, but then both exponents give the same code.
    exponent = xp.clip(xp.floor(xp.log2(xp.clip(size, 2.0**lowest, None))), lowest, None)
    steps = xp.round(size * power_of_two(framework, format.mantissa_bits - exponent))
    codes = (exponent - lowest) * 2**format.mantissa_bits + steps
    codes = codes if saturate is None else xp.where(saturate, codes, float(format.overflow_code))
    return xp.astype(xp.where(nan, float(NAN_CODE), xp.where(xp.signbit(values), codes + 128, codes)), xp.uint8)


def _in_blocks(framework: Framework, x: Array, blocks: Blocks) -> Array:
    """`(..., block rows, rows, block columns, columns)`, with short edge blocks filled out by zeros."""
    *leading, down, across = blocks.grid(x.shape)
    x = pad(framework, pad(framework, x, -2, down * blocks.rows), -1, across * blocks.columns)
    return framework.xp.reshape(x, (*leading, down, blocks.rows, across, blocks.columns))


def _from_blocks(framework: Framework, x: Array, shape: tuple[int, ...]) -> Array:
    x = framework.xp.reshape(x, (*shape[:-2], math.prod(x.shape[-4:-2]), math.prod(x.shape[-2:])))
    return x[..., : shape[-2], : shape[-1]]
