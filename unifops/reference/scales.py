"""The forms that FP8 scales are stored in. The array API has no bit casts, so exponents go through a table."""

import numpy as np

from unifops.float8 import E8M0_BIAS
from unifops.plugin import FLOATS, Array, Framework
from unifops.reference.arrays import cast, look_up, pad

# Not an array, which `torch.compile` fails to guard in inference mode.
_E8M0_VALUES = *(2.0 ** (field - E8M0_BIAS) for field in range(255)), np.nan


def _from_fields(framework: Framework, fields: Array) -> Array:
    return look_up(framework, np.array(_E8M0_VALUES, np.float32), fields)


def as_bytes(framework: Framework, codes: Array) -> Array:
    return codes if codes.dtype == framework.xp.uint8 else framework.reinterpret(codes, "uint8")


def power_of_two(framework: Framework, exponents: Array) -> Array:
    """Exactly `2 ** exponents` in float32, for whole exponents from -127 to 127."""
    return _from_fields(framework, exponents + E8M0_BIAS)


def decode_scales(framework: Framework, scales: Array, count: int) -> Array:
    """Floats, E8M0 bytes or packed UE8M0, as float32 with `count` along the last axis."""
    xp, dtype = framework.xp, framework.dtype_names[scales.dtype]
    if dtype in FLOATS or (dtype == "float8_e8m0fnu" and not framework.reinterprets):
        return cast(xp, scales, xp.float32)
    if dtype != "int32":
        return _from_fields(framework, as_bytes(framework, scales))
    fields = xp.stack([xp.bitwise_and(scales >> shift, 0xFF) for shift in (0, 8, 16, 24)], axis=-1)
    return _from_fields(framework, xp.reshape(fields, (*scales.shape[:-1], 4 * scales.shape[-1]))[..., :count])


def pack_scales(framework: Framework, scales: Array) -> Array:
    xp, words = framework.xp, -(-scales.shape[-1] // 4)
    scales = cast(xp, framework.stop_gradient(scales), xp.float32)
    exponents = xp.round(xp.log2(xp.where(scales > 0, scales, 2.0**-E8M0_BIAS)))
    fields = xp.astype(xp.clip(exponents + E8M0_BIAS, 0, 2 * E8M0_BIAS), xp.int32)
    fields = xp.reshape(pad(framework, fields, -1, 4 * words), (*scales.shape[:-1], words, 4))
    return fields[..., 0] | fields[..., 1] << 8 | fields[..., 2] << 16 | fields[..., 3] << 24
