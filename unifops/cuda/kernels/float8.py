"""FP8 codes and their scales, by integer operations, which need no FP8 hardware and round alike everywhere."""

import triton.language as tl

from unifops import float8
from unifops.cuda.kernels.language import INTERPRETED, at, helper, load

NAN_CODE = tl.constexpr(float8.NAN_CODE)
SMALLEST_SCALE = tl.constexpr(float8.SMALLEST_SCALE)


@helper
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@helper
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@helper
def finite_size(x):
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@helper
def scale_for(size, format: tl.constexpr, pow2: tl.constexpr):
    """A block's scale, from the `finite_size` of its largest element."""
    scale = tl.where(size > 0, tl.maximum(tl.div_rn(size, format.largest), SMALLEST_SCALE), 1.0)
    return _float((_bits(scale) + 0x7FFFFF) & 0x7F800000) if pow2 else scale


@helper
def encode(x, scale, format: tl.constexpr, pow2: tl.constexpr, given: tl.constexpr):
    """A scale that was not `given` leaves every finite element within a rounding of the format's range."""
    dropped: tl.constexpr = 23 - format.mantissa_bits
    quotient = x * tl.div_rn(1.0, scale) if pow2 and not given else tl.div_rn(x, scale)
    size = _float(_bits(quotient) & 0x7FFFFFFF)
    if given:
        size = tl.where((size > format.largest) & (tl.abs(x) < float("inf")), format.largest, size)
    # Adding just under a half, and the last kept bit, rounds to nearest even. A carry moves into the exponent.
    rounding: tl.constexpr = (1 << dropped - 1) - 1 - (127 - format.bias << 23)
    normal = tl.minimum((_bits(size) + rounding + ((_bits(size) >> dropped) & 1)) >> dropped, format.overflow_code)
    # Beside a number whose last bit is worth the smallest code, a subnormal is rounded to a count of those.
    code = tl.where(size < 2.0 ** (1 - format.bias), _bits(size + 2.0 ** (dropped + 1 - format.bias)), normal)
    if format.overflow_code != NAN_CODE:
        code = tl.where(size == size, code, NAN_CODE)
    return (code | ((_bits(quotient) >> 24) & 0x80)).to(tl.uint8)


@helper
def decode(codes, format: tl.constexpr, capability: tl.constexpr):
    """In float16, which holds every code exactly."""
    if format.mantissa_bits == 2:
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif capability >= 89 and not INTERPRETED:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        bits = tl.where(wide & 0x7F == NAN_CODE, 0x7FFF, (wide + (wide & 0x80)) << 7).to(tl.uint16)
        return bits.to(tl.float16, bitcast=True) * 2.0 ** (15 - format.bias)


@helper
def load_scales(scales, matrix, down, across, mask):
    """The float32 scales of some blocks, from floats, E8M0 bytes or packed UE8M0."""
    stored: tl.constexpr = scales.data.dtype.element_ty
    if stored.is_floating():
        return load(at(scales, matrix, down, across), mask)
    else:
        if stored == tl.int32:
            words = tl.load(at(scales, matrix, down, across // 4), mask, other=0)
            exponents = (words >> tl.cast(across % 4 * 8, tl.int32)) & 0xFF
        else:
            exponents = tl.load(at(scales, matrix, down, across), mask, other=0).to(tl.int32)
        # The top bit of the mantissa makes 2 ** -127 of a zero exponent, and NaN of a full one.
        return _float((exponents << 23) | tl.where((exponents == 0) | (exponents == 0xFF), 1 << 22, 0))
