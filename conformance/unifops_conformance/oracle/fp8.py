"""Block-scaled FP8, defined in float32. Codes are worked out from their bit fields, not by a library's cast."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .dtypes import Array

Block = tuple[int | None, int | None]


@dataclass(frozen=True)
class Format:
    dtype: str
    mantissa_bits: int
    min_exponent: int
    largest: float
    infinity: int  # the byte that an infinity becomes

    @cached_property
    def values(self) -> Array:
        """What each of the 256 bytes is worth."""
        exponent, mantissa = np.divmod(np.arange(128), 1 << self.mantissa_bits)
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        positive = significand * 2.0 ** (self.min_exponent + np.maximum(exponent - 1, 0))
        positive[positive > self.largest] = np.nan
        if self.infinity != _NAN:
            positive[self.infinity] = np.inf
        return np.array([*positive, *-positive], np.float32)

    def encode(self, x: Array) -> Array:
        """The byte nearest to each finite float32, with ties to even and saturation."""
        magnitude = np.fmin(np.abs(x), self.largest)
        exponent = np.frexp(np.maximum(magnitude, 2.0**self.min_exponent))[1] - 1
        steps = np.rint(np.ldexp(magnitude, self.mantissa_bits - exponent))
        # Bytes count steps from zero, so rounding up to the next power of two carries into the exponent field.
        byte = ((exponent - self.min_exponent) << self.mantissa_bits) + steps.astype(np.int32)
        return np.asarray(byte + np.signbit(x) * np.uint8(_SIGN), np.uint8)


_SIGN, _NAN = 0x80, 0x7F
FORMATS = {
    "e4m3": Format("float8_e4m3fn", mantissa_bits=3, min_exponent=-6, largest=448.0, infinity=_NAN),
    "e5m2": Format("float8_e5m2", mantissa_bits=2, min_exponent=-14, largest=57344.0, infinity=0x7C),
}


@np.errstate(over="ignore")
def fp8_quantize(
    x: Array, *, block: Block, format: str = "e4m3", pow2: bool = False, scales: Array | None = None
) -> tuple[Array, Array]:
    spec, grid = FORMATS[format], _Grid(x.shape, block)
    chosen = np.zeros(grid.shape, np.float32) if scales is None else scales.astype(np.float32).reshape(grid.shape)
    codes = np.zeros(x.shape, np.uint8)
    for band, rows in grid.bands():
        values = x[rows].astype(np.float32)
        if scales is None:
            magnitudes = np.where(np.isfinite(values), np.abs(values), 0).max(axis=0)
            chosen[band] = _scales_for(np.maximum.reduceat(magnitudes, grid.first_columns), spec, pow2)
        encoded = spec.encode(values / chosen[band][grid.block_of_column])
        infinite = np.isinf(values)
        encoded[infinite] = (encoded[infinite] & _SIGN) | spec.infinity
        encoded[np.isnan(values)] = _NAN
        codes[rows] = encoded
    return codes.view(spec.dtype), chosen


@np.errstate(over="ignore", invalid="ignore")
def fp8_dequantize(
    codes: Array, scales: Array, *, block: Block, format: str | None = None, dtype: DTypeLike = "float32"
) -> Array:
    spec = FORMATS[format] if format else next(spec for spec in FORMATS.values() if codes.dtype == spec.dtype)
    grid = _Grid(codes.shape, block)
    if scales.dtype == np.int32:
        scales = unpack_ue8m0(scales, grid.shape[-1])
    elif scales.dtype.name in ("uint8", "float8_e8m0fnu"):
        scales = _decode_e8m0(scales.view(np.uint8))
    scales = scales.astype(np.float32).reshape(grid.shape)
    out = np.zeros(codes.shape, dtype)
    for band, rows in grid.bands():
        out[rows] = spec.values.take(codes[rows].view(np.uint8)) * scales[band][grid.block_of_column]
    return out


def fp8_linear(
    x: Array, codes: Array, scales: Array, bias: Array | None = None, *, block: Block, format: str | None = None
) -> Array:
    return linear(x, fp8_dequantize(codes, scales, block=block, format=format, dtype="float64"), bias)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    out: Array = np.einsum("...k,nk->...n", x.astype(np.float64), weight.astype(np.float64))
    return out if bias is None else out + bias.astype(np.float64)


def fp8_fake_quantize(x: Array, *, block: Block, format: str = "e4m3", pow2: bool = False) -> Array:
    return fp8_dequantize(*fp8_quantize(x, block=block, format=format, pow2=pow2), block=block, dtype=x.dtype)


def pack_ue8m0(scales: Array) -> Array:
    count = scales.shape[-1]
    fields = np.zeros((*scales.shape[:-1], count + -count % 4), np.uint8)
    fields[..., :count] = np.frexp(scales.astype(np.float64))[1] + 126
    return fields.view("<i4").astype(np.int32)


def unpack_ue8m0(packed: Array, count: int) -> Array:
    return _decode_e8m0(np.ascontiguousarray(packed, "<i4").view(np.uint8)[..., :count])


def _decode_e8m0(fields: Array) -> Array:
    return np.where(fields == 255, np.nan, 2.0 ** (fields - 127.0)).astype(np.float32)


def _scales_for(largest: Array, spec: Format, pow2: bool) -> Array:
    """The scales of blocks whose largest finite magnitudes are given."""
    scales = np.maximum(largest / np.float32(spec.largest), np.float32(2.0**-126))
    if pow2:
        fraction, exponent = np.frexp(scales)
        scales = np.where(fraction == 0.5, scales, np.ldexp(np.float32(1), exponent))
    return np.where(largest == 0, np.float32(1), scales)


class _Grid:
    """How blocks tile the last two axes of an array."""

    def __init__(self, shape: tuple[int, ...], block: Block) -> None:
        *batch, rows, columns = shape
        self.height, width = block[0] or rows, block[1] or columns
        self.first_columns = np.arange(0, columns, width)
        self.block_of_column = np.arange(columns) // width
        self.shape = (*batch, -(-rows // self.height), len(self.first_columns))

    def bands(self) -> Iterator[tuple[Any, Any]]:
        """For each row of blocks, its index in the scales and its index in the array."""
        for *batch, band in np.ndindex(self.shape[:-1]):
            yield (*batch, band), (*batch, slice(band * self.height, (band + 1) * self.height))
