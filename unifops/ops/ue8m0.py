import numpy as np

from unifops.checks import Checker
from unifops.entry import through_framework
from unifops.float8 import E8M0_BIAS
from unifops.plugin import Array
from unifops.reference.scales import decode_scales, pack_scales


@through_framework
def pack_ue8m0(scales: Array) -> Array:
    """Pack the exponents of four scales into each int32 along the last axis: first in the low byte, zero filled.

    Args:
        scales: `(..., count)`, powers of two from 2^-127 to 2^127. Anything else is an error.

    Returns:
        `(..., ceil(count / 4))`.
    """
    check = Checker("pack_ue8m0")
    check.array("scales", scales, None)
    if not scales.ndim:
        raise check.wrong_value("scales", "(..., count)", ())
    if check.framework.readable(scales):
        values = check.framework.to_numpy(scales).astype(np.float64)
        mantissas, exponents = np.frexp(values)
        if (unfit := (mantissas != 0.5) | (abs(exponents - 1) > E8M0_BIAS)).any():
            raise check.wrong_value("scales", "powers of two from 2^-127 to 2^127", f"{values[unfit][0]:.9g}")
    return pack_scales(check.framework, scales)


@through_framework
def unpack_ue8m0(packed: Array, count: int) -> Array:
    """The first `count` scales along the last axis of `packed`, as float32. The inverse of `pack_ue8m0`."""
    check = Checker("unpack_ue8m0")
    check.array("packed", packed, None, ("int32",))
    if not packed.ndim:
        raise check.wrong_value("packed", "(..., ceil(count / 4))", ())
    return decode_scales(check.framework, packed, check.integer("count", count, 0, 4 * packed.shape[-1]))
