"""How each dtype's bits become float32 lanes, and back. Every narrowing rounds to nearest even."""

import math
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.native import F16, F32, F64, I8, I16, I32, Scalar, Vec, constant, read
from unifops.cpu.kernels.simd import maximum, minimum, where
from unifops.cpu.target import IS_X86, has
from unifops.float8 import E4M3, E5M2, NAN_CODE, Format

# Without F16C, LLVM converts halves by a call that the JIT cannot resolve.
_NATIVE_HALF = has("f16c") or not IS_X86
_SIZE, _INFINITY = 0x7FFFFFFF, 0x7F800000


class Codec(NamedTuple):
    """`decode` gives each value divided by `gain`, which a hot loop can apply once to its sum."""

    element: ir.Type
    decode: Callable[[Vec], Vec]
    encode: Callable[[Vec], Vec] = lambda x: x
    gain: float = 1.0

    def load(self, address: Scalar, lanes: int) -> Vec:
        values = self.decode(read(address, self.element, lanes))
        return values if self.gain == 1 else values * self.gain


def _to_bfloat16(x: Vec) -> Vec:
    bits = x.view(I32)
    return (where(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)


def _from_half(bits: Vec) -> Vec:
    if _NATIVE_HALF:
        return bits.view(F16).to(F32)
    size = (bits & 0x7FFF).to(I32)
    normal = (size << 13) + (112 << 23)
    finite = where(size < 0x400, (size.to(F32) * 2.0**-24).view(I32), normal)
    return (where(size >= 0x7C00, normal | _INFINITY, finite) | bits.to(I32) & ~_SIZE).view(F32)


def _to_small_float(x: Vec, element: ir.Type, mantissa_bits: int, bias: int, overflow: int, nan: int) -> Vec:
    bits, dropped = x.view(I32), 23 - mantissa_bits
    size, smallest_normal = bits & _SIZE, (128 - bias) << 23
    # Adding this power of two makes the processor round at the last bit that is kept, subnormals included.
    rounder = maximum(size & _INFINITY, smallest_normal) + (dropped << 23)
    steps = (size.view(F32) + rounder.view(F32)).view(I32) - rounder
    code = steps + ((rounder - (smallest_normal + (dropped << 23))) >> dropped)
    code = where(size >= (129 + bias) << 23, constant(overflow, I32, x.lanes), minimum(code, overflow))
    return where(x != x, nan, code | (bits >> 31) << (element.width - 1)).to(element)


def _to_half(x: Vec) -> Vec:
    return x.to(F16).view(I16) if _NATIVE_HALF else _to_small_float(x, I16, 10, 15, 0x7C00, 0x7E00)


def _from_e4m3(codes: Vec) -> Vec:
    """Shifted into a half, a code keeps its value but for the exponent bias. NaN's carry sets the top exponent bit."""
    half = codes.to(I16) << 7 & ~0x4000
    return _from_half(half | (half + 0x80) & 0x4000)


def _fp8(format: Format, decode: Callable[[Vec], Vec]) -> Codec:
    def encode(x: Vec) -> Vec:
        return _to_small_float(x, I8, format.mantissa_bits, format.bias, format.overflow_code, NAN_CODE)

    return Codec(I8, decode, encode, gain=2.0 ** (15 - format.bias))


def _from_e8m0(exponents: Vec) -> Vec:
    bits = exponents.to(I32, signed=False) << 23
    return where(bits == 0, 2.0**-127, where(bits == _INFINITY, math.nan, bits.view(F32)))


_CODECS = {
    "float32": Codec(F32, lambda x: x),
    "float64": Codec(F64, lambda x: x.to(F32), lambda x: x.to(F64)),
    "bfloat16": Codec(I16, lambda bits: (bits.to(I32, signed=False) << 16).view(F32), _to_bfloat16),
    "float16": Codec(I16, _from_half, _to_half),
    E4M3.dtype: _fp8(E4M3, _from_e4m3),
    E5M2.dtype: _fp8(E5M2, lambda codes: _from_half(codes.to(I16, signed=False) << 8)),
    "float8_e8m0fnu": Codec(I8, _from_e8m0),
    "bool": Codec(I8, lambda flags: where(flags != 0, constant(0.0, F32, flags.lanes), -math.inf)),  # as a score mask
}


def codecs(*dtypes: str) -> dict[int, Codec]:
    """The cases for a `switch` on a tensor's kind."""
    return {KINDS[dtype]: _CODECS[dtype] for dtype in dtypes}
