"""How each dtype's bits become float32 lanes, and back. Every narrowing rounds to nearest even."""

import math
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.native import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    Scalar,
    Value,
    Vec,
    bits_of,
    builder,
    constant,
    pointer,
    read,
    write,
)
from unifops.cpu.kernels.simd import magnitude, maximum, minimum, where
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
    flushing: Callable[[Vec], Vec] | None = None
    """A quicker `encode`, which turns subnormal float32 values into zeros."""

    @property
    def size(self) -> int:
        return bits_of(self.element) // 8

    def load(self, address: Scalar, lanes: int) -> Vec:
        values = self.decode(read(address, self.element, lanes))
        return values if self.gain == 1 else values * self.gain

    def store_flushing(self, address: Scalar, values: Vec) -> None:
        write(address, (self.flushing or self.encode)(values))

    def at(self, address: Scalar, index: Scalar) -> Scalar:
        """The place of an element in a dense row."""
        return pointer(address, self.element) + index


def _to_bfloat16(x: Vec) -> Vec:
    bits = x.view(I32)
    return (where(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(I16)


def _to_bfloat16_natively(x: Vec) -> Vec:
    narrowed = builder().fptrunc(x.ir, ir.VectorType(BF16, x.lanes))
    return Value(builder().bitcast(narrowed, ir.VectorType(I16, x.lanes)))


def _from_half(bits: Vec) -> Vec:
    if _NATIVE_HALF:
        return bits.view(F16).to(F32)
    size = (bits & 0x7FFF).to(I32)
    normal = (size << 13) + (112 << 23)
    finite = where(size < 0x400, (size.to(F32) * 2.0**-24).view(I32), normal)
    return (where(size >= 0x7C00, normal | _INFINITY, finite) | bits.to(I32) & ~_SIZE).view(F32)


def _to_small_float(size: Vec, signs: Vec, width: int, mantissa_bits: int, bias: int) -> Vec:
    """The code of each magnitude, which must have one, with the sign of `signs`, in the low `width` bits."""
    dropped, smallest_normal = 23 - mantissa_bits, (128 - bias) << 23
    binade = maximum(size.view(I32) & _INFINITY, smallest_normal)
    # Adding this makes the processor round at the last bit that is kept, and leaves the code in the low bits.
    rounder = binade + (binade >> dropped) + ((dropped << 23) - (smallest_normal >> dropped))
    return (size + rounder.view(F32)).view(I32) | (signs.view(I32) >> (32 - width)) & (1 << (width - 1))


def _to_half(x: Vec) -> Vec:
    if _NATIVE_HALF:
        return x.to(F16).view(I16)
    return where(x != x, 0x7E00, _to_small_float(minimum(magnitude(x), 2.0**16), x, 16, 10, 15)).to(I16)


def in_range_to_fp8(x: Vec, format: Format) -> Vec:
    return _to_small_float(magnitude(x), x, 8, format.mantissa_bits, format.bias).to(I8)


def to_fp8(x: Vec, saturate: Vec, format: Format) -> Vec:
    """Lanes that do not `saturate` overflow to infinity, or to NaN in a format without one."""
    past_largest = format.largest + math.ulp(format.largest) * 2 ** (52 - format.mantissa_bits)
    size = minimum(magnitude(x), where(saturate, constant(format.largest, F32, x.lanes), past_largest))
    return where(x != x, NAN_CODE, _to_small_float(size, x, 8, format.mantissa_bits, format.bias)).to(I8)


def _from_e4m3(codes: Vec) -> Vec:
    """Shifted into a half, a code keeps its value but for the exponent bias. NaN's carry sets the top exponent bit."""
    half = codes.to(I16) << 7 & ~0x4000
    return _from_half(half | (half + 0x80) & 0x4000)


def _from_e8m0(exponents: Vec) -> Vec:
    bits = exponents.to(I32, signed=False) << 23
    return where(bits == 0, 2.0**-127, where(bits == _INFINITY, math.nan, bits.view(F32)))


_CODECS = {
    "float32": Codec(F32, lambda x: x),
    "float64": Codec(F64, lambda x: x.to(F32), lambda x: x.to(F64)),
    "bfloat16": Codec(
        I16,
        lambda bits: (bits.to(I32, signed=False) << 16).view(F32),
        _to_bfloat16,
        flushing=_to_bfloat16_natively if has("avx512bf16") else None,
    ),
    "float16": Codec(I16, _from_half, _to_half),
    E4M3.dtype: Codec(I8, _from_e4m3, gain=2.0 ** (15 - E4M3.bias)),
    E5M2.dtype: Codec(I8, lambda codes: _from_half(codes.to(I16, signed=False) << 8)),
    "float8_e8m0fnu": Codec(I8, _from_e8m0),
    "bool": Codec(I8, lambda flags: where(flags != 0, constant(0.0, F32, flags.lanes), -math.inf)),  # as a score mask
}


def codecs(*dtypes: str) -> dict[int, Codec]:
    """The cases for a `switch` on a tensor's kind."""
    return {KINDS[dtype]: _CODECS[dtype] for dtype in dtypes}


INPUTS = codecs("float32", "bfloat16", "float16")
"""The dtypes that a kernel's first argument may have."""
