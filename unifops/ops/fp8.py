import math
from typing import Any, TypeAlias

import numpy as np

from unifops.arguments import Blocks, Dequantize, Linear, Quantize, Quantized
from unifops.checks import Checker, either
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.float8 import FORMATS, Format
from unifops.ops.linear import read_features
from unifops.plugin import FLOATS, Array
from unifops.reference.scales import decode_scales
from unifops.sizes import differ, larger

Block: TypeAlias = tuple[int | None, int | None]

_FORMAT_OF = {each.dtype: each for each in FORMATS.values()}
_CODE_DTYPES = (*_FORMAT_OF, "uint8")
_SCALE_DTYPES = (*FLOATS, "float8_e8m0fnu", "uint8", "int32")


@replayable
def fp8_quantize(
    x: Array, *, block: Block, format: str = "e4m3", pow2: bool = False, scales: Array | None = None
) -> tuple[Array, Array]:
    """Quantize to FP8 with one scale per block, rounding to nearest even and saturating.

    Args:
        x: `(..., rows, columns)`. NaN stays NaN and an infinity stays non-finite; neither affects a scale.
        block: Rows and columns per block; None spans the whole axis. Edge blocks may be short.
        format: "e4m3" or "e5m2".
        pow2: Round each computed scale up to a power of two.
        scales: Use these, in any form that `fp8_dequantize` takes, instead of computing scales.

    Returns:
        The codes, in the framework's float8 dtype or else uint8, and the float32 scales,
        `(..., ceil(rows / block[0]), ceil(columns / block[1]))`.
    """
    check = Checker("fp8_quantize")
    check.array("x", x, None)
    blocks = _read_blocks(check, "x", x, block, _read_format(check, format))
    if scales is not None:
        grid = blocks.grid(x.shape)
        scales = decode_scales(check.framework, _read_scales(check, scales, x, blocks), grid[-1])
    result: tuple[Array, Array] = dispatch(check.call(), Quantize(x, blocks, check.flag("pow2", pow2), scales))
    return result


@replayable
def fp8_dequantize(
    codes: Array, scales: Array, *, block: Block, format: str | None = None, dtype: Any = "float32"
) -> Array:
    """Multiply each code by its block's scale in float32, and round once to `dtype`.

    Args:
        codes: `(..., rows, columns)`, float8 or uint8.
        scales: One per block: floats, E8M0 bytes (uint8 or float8_e8m0fnu), or int32 from `pack_ue8m0`.
        block: Rows and columns per block; None spans the whole axis.
        format: "e4m3" or "e5m2". Required for uint8 codes.
        dtype: A name, or a dtype of the framework.
    """
    check = Checker("fp8_dequantize")
    source = _read_quantized(check, codes, scales, block, format, None)
    available = [name for name in FLOATS if name in check.framework.dtypes]
    for name in available:
        if dtype == name if isinstance(dtype, str) else _is_dtype(check.framework.dtypes[name], dtype):
            return dispatch(check.call(), Dequantize(source, name))
    raise check.wrong_value("dtype", f"{either(available)} on {check.framework.name}", repr(dtype))


@replayable
def fp8_linear(
    x: Array, codes: Array, scales: Array, bias: Array | None = None, *, block: Block, format: str | None = None
) -> Array:
    """Compute `x @ dequantized.T + bias`, summing in float32. `x` is not quantized.

    Args:
        x: `(..., in_features)`.
        codes: The weight, `(out_features, in_features)`, float8 or uint8.
        scales: One per block, in any form that `fp8_dequantize` takes.
        bias: `(out_features,)`.
        block: Rows and columns per block; None spans the whole axis.
        format: "e4m3" or "e5m2". Required for uint8 codes.

    Returns:
        `(..., out_features)`, in the dtype of `x`.
    """
    check = Checker("fp8_linear")
    read_features(check, x)
    weight = _read_quantized(check, codes, scales, block, format, ("out_features", "in_features"))
    if bias is not None:
        check.array("bias", bias, ("out_features",))
    return dispatch(check.call(), Linear(x, weight, bias))


@replayable
def fp8_fake_quantize(x: Array, *, block: Block, format: str = "e4m3", pow2: bool = False) -> Array:
    """Quantize as `fp8_quantize` does and dequantize to the dtype of `x`. The gradient passes straight through."""
    check = Checker("fp8_fake_quantize")
    check.array("x", x, None)
    blocks = _read_blocks(check, "x", x, block, _read_format(check, format))
    return dispatch(check.call(), Quantize(x, blocks, check.flag("pow2", pow2), None))


def _is_dtype(own: Any, given: Any) -> bool:
    if isinstance(own, np.dtype):  # which would also equal None, and choke on other frameworks' dtypes
        return isinstance(given, type | np.dtype) and own == given
    return type(given) is type(own) and bool(own == given)


def _read_format(check: Checker, name: object) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise check.wrong_value("format", either([repr(each) for each in FORMATS]), repr(name))
    return FORMATS[name]


def _read_blocks(check: Checker, name: str, array: Array, block: Block, format: Format) -> Blocks:
    if array.ndim < 2:
        raise check.wrong_value(name, "(..., rows, columns)", tuple(array.shape))
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise check.wrong_type("block", "a pair (rows, columns) of integers or None", repr(block))
    rows, columns = (
        larger(1, whole if size is None else min(check.integer("block", size, 1), whole))
        for size, whole in zip(block, array.shape[-2:], strict=True)
    )
    return Blocks(rows, columns, format)


def _read_quantized(
    check: Checker, codes: Array, scales: Array, block: Block, name: str | None, axes: tuple[str, str] | None
) -> Quantized:
    own = _FORMAT_OF.get(check.array("codes", codes, axes, _CODE_DTYPES))
    if own is None and name is None:
        raise check.wrong_value("format", "'e4m3' or 'e5m2' when codes are uint8", None)
    format = own if own and name is None else _read_format(check, name)
    if own not in (None, format):
        raise check.wrong_value("format", f"{own.name!r} or None for {own.dtype} codes", repr(name))
    blocks = _read_blocks(check, "codes", codes, block, format)
    return Quantized(codes, _read_scales(check, scales, codes, blocks), blocks)


def _read_scales(check: Checker, scales: Array, scaled: Array, blocks: Blocks) -> Array:
    framework = check.framework
    if isinstance(scales, np.generic):  # what indexing or reducing a NumPy array gives
        scales = np.asarray(scales)
    packed = check.array("scales", scales, None, _SCALE_DTYPES) == "int32"
    grid = blocks.grid(scaled.shape)
    expected = (*grid[:-1], -(-grid[-1] // 4)) if packed else grid
    if not differ(scales.shape, expected):
        return scales
    if not any(size > 1 for size in grid[-2:]) and math.prod(scales.shape) == 1:
        return framework.xp.broadcast_to(framework.xp.reshape(scales, ()), expected)
    form = "packed as int32 " if packed else ""
    reason = f"{expected} {form}for blocks of {blocks.rows} x {blocks.columns} in {tuple(scaled.shape)}"
    raise check.wrong_value("scales", reason, tuple(scales.shape))
