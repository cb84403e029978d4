"""Cases for the FP8 ops and for UE8M0 packing."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .. import oracle
from ..comparisons import require, require_identical
from ..oracle import FORMATS, Array
from ..oracle.fp8 import Block
from ..trial import Trial
from .catalog import EACH_FLOAT, FLOATS, Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out

quantize_case = Catalog("fp8_quantize")
dequantize_case = Catalog("fp8_dequantize")
linear_case = Catalog("fp8_linear")
fake_quantize_case = Catalog("fp8_fake_quantize")

_EACH_FORMAT = {format: format for format in FORMATS}
_WIDE_RANGE = tuple(dtype for dtype in FLOATS if dtype != "float16")
_SHAPE = (131, 277)  # leaves a short edge block on both axes
_BLOCKS: dict[str, Block] = {
    "1x128": (1, 128),
    "128x128": (128, 128),
    "1x32": (1, 32),
    "3x5": (3, 5),
    "128x1": (128, 1),
    "oversized": (200, 512),
    "per_row": (1, None),
    "per_column": (None, 1),
    "per_tensor": (None, None),
}
_SHAPES = {"whole_blocks": (4, 256), "batched": (2, 3, 5, 130), "one_element": (1, 1), "no_rows": (0, 130)}
_ONE_ELEMENT_SHAPES = {"scalar": (), "vector": (1,), "matrix": (1, 1)}


def _as_floats(dtype: str, scales: Array) -> Array:
    return (1.3 * scales).astype(dtype)  # no longer powers of two


def _as_e8m0(scales: Array) -> Array:
    return np.asarray(np.log2(scales) + 127, np.uint8)


_SCALE_FORMS: dict[str, Callable[[Array], Array]] = {
    **{dtype: partial(_as_floats, dtype) for dtype in FLOATS},
    "e8m0_bytes": _as_e8m0,
    "e8m0": lambda scales: _as_e8m0(scales).view("float8_e8m0fnu"),
    "packed": oracle.pack_ue8m0,
}


def draw_values(trial: Trial, *shape: int) -> Array:
    """Values over many binades, so that every block has its own scale and some codes are subnormal."""
    return trial.array(trial.random.normal(size=shape) * 2 ** trial.random.uniform(-12, 6, shape))


def as_codes(trial: Trial, codes: Array, format: str = "e4m3") -> Arguments:
    """Bytes as the framework holds them: in its float8 dtype if it has one, else as uint8 with a format."""
    dtype = FORMATS[format].dtype
    if trial.subject.has(dtype):
        return {"codes": codes.view(dtype)}
    return {"codes": codes.view(np.uint8), "format": format}


def draw_weight(
    trial: Trial, shape: tuple[int, ...], block: Block, format: str = "e4m3", pow2: bool = False
) -> Arguments:
    """A quantized weight whose rows have about unit length."""
    weight = trial.random.normal(size=shape) * trial.random.uniform(0.2, 2, (*shape[:-1], 1)) / shape[-1] ** 0.5
    codes, scales = oracle.fp8_quantize(weight, block=block, format=format, pow2=pow2)
    return as_codes(trial, codes, format) | {"scales": scales, "block": block}


def decode(trial: Trial, weight: Arguments, tokens: int = 3) -> None:
    """Run whichever of ``fp8_dequantize`` and ``fp8_linear`` is under test."""
    if trial.op == "fp8_linear":
        trial(x=trial.normal(tokens, weight["codes"].shape[1]), **weight)
    else:
        trial(**weight, dtype=trial.dtype)


def code_values(codes: Array, format: str = "e4m3") -> Array:
    return FORMATS[format].values.take(codes.view(np.uint8))


# From floats to codes.


@quantize_case(_BLOCKS)
@fake_quantize_case(_BLOCKS)
def block(trial: Trial, block: Block) -> None:
    x = draw_values(trial, *_SHAPE)
    trial(x=x, block=block)
    trial(x=x, block=block, format="e5m2", pow2=True)


@quantize_case(_SHAPES)
@fake_quantize_case(_SHAPES)
def shape(trial: Trial, shape: tuple[int, ...]) -> None:
    trial(x=draw_values(trial, *shape), block=(1, 128), pow2=True)
    trial(x=draw_values(trial, *shape), block=(2, None), format="e5m2")


@quantize_case(LAYOUTS)
@fake_quantize_case(LAYOUTS)
def layout(trial: Trial, layout: Layout) -> None:
    trial(x=layout(draw_values(trial, 2, 5, 70)), block=(2, 32))


@quantize_case(_EACH_FORMAT)
@fake_quantize_case(_EACH_FORMAT)
def not_finite(trial: Trial, format: str) -> None:
    x = draw_values(trial, 4, 70)
    x[0, [3, 40, 69]] = np.nan, np.inf, -np.inf
    x[1, :32], x[2, :32], x[3, :32] = np.nan, -np.inf, -0.0
    for pow2 in (False, True):
        trial(x=x, block=(1, 32), format=format, pow2=pow2)


@quantize_case(_EACH_FORMAT, dtypes=_WIDE_RANGE)
@fake_quantize_case(_EACH_FORMAT, dtypes=_WIDE_RANGE)
def extreme_magnitudes(trial: Trial, format: str) -> None:
    x = trial.array(trial.random.uniform(1, 1.9, (3, 40)) * [[2.0**-125], [2.0**-118], [2.0**126]])
    for pow2 in (False, True):
        trial(x=x, block=(1, None), format=format, pow2=pow2)


@quantize_case(_EACH_FORMAT)
def ties_go_to_even(trial: Trial, format: str) -> None:
    values = np.unique(FORMATS[format].values[np.isfinite(FORMATS[format].values)])
    ties = (values[:-1] + values[1:]) / 2
    x = trial.array([values[1:], ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    trial(x=x, block=(None, None), format=format, scales=np.ones((1, 1), np.float32))


@quantize_case(_EACH_FORMAT, dtypes=("float32",))
def division_is_not_multiplication(trial: Trial, format: str) -> None:
    """Quotients this close to ties come out differently when x is multiplied by the reciprocal of the scale."""
    values = FORMATS[format].values[:120]
    scales = trial.uniform(1, 2, 40, 1)
    trial(x=scales * (values[:-1] + values[1:]) / 2, block=(1, None), format=format, scales=scales)


@quantize_case(EACH_FLOAT)
def given_scales(trial: Trial, dtype: str) -> None:
    arguments = {"x": draw_values(trial, 2, 5, 70), "scales": trial.uniform(0.01, 1, 2, 3, 3, dtype=dtype)}
    trial(**arguments, block=(2, 32))
    trial(**lay_out(arguments, LAYOUTS["every_other"]), block=(2, 32), format="e5m2")


@quantize_case(_ONE_ELEMENT_SHAPES)
def given_tensor_scale(trial: Trial, shape: tuple[int, ...]) -> None:
    trial(x=draw_values(trial, 5, 70), block=(None, None), scales=np.full(shape, 0.3, np.float32))


@quantize_case(_EACH_FORMAT)
def quotient_overflows(trial: Trial, format: str) -> None:
    scale = np.full((1, 1), 2.0**-126, np.float32)
    codes, _ = trial(x=trial.array([[1000, -1000]]), block=(None, None), format=format, scales=scale)
    trial.expect("codes", code_values(codes, format), [FORMATS[format].largest, -FORMATS[format].largest])


# From codes to floats.


@dequantize_case(_BLOCKS)
@linear_case(_BLOCKS)
def weight_block(trial: Trial, block: Block) -> None:
    decode(trial, draw_weight(trial, _SHAPE, block), tokens=1)
    decode(trial, draw_weight(trial, _SHAPE, block, "e5m2"), tokens=20)


@dequantize_case(_SCALE_FORMS)
@linear_case(_SCALE_FORMS)
def scale_form(trial: Trial, convert: Callable[[Array], Array]) -> None:
    for block in ((1, 32), (128, 128)):
        weight = draw_weight(trial, _SHAPE, block, pow2=True)
        decode(trial, weight | {"scales": convert(weight["scales"])})


@dequantize_case(_ONE_ELEMENT_SHAPES)
@linear_case(_ONE_ELEMENT_SHAPES)
def tensor_scale(trial: Trial, shape: tuple[int, ...]) -> None:
    weight = draw_weight(trial, (5, 70), (None, None))
    decode(trial, weight | {"scales": weight["scales"].reshape(shape)})


@dequantize_case(_EACH_FORMAT)
@linear_case(_EACH_FORMAT)
def explicit_format(trial: Trial, format: str) -> None:
    weight = draw_weight(trial, (5, 70), (1, 32), format)
    for codes in (weight["codes"], weight["codes"].view(np.uint8)):
        decode(trial, weight | {"codes": codes, "format": format})


@dequantize_case(LAYOUTS)
@linear_case(LAYOUTS)
def weight_layout(trial: Trial, layout: Layout) -> None:
    weight = draw_weight(trial, (5, 200), (2, 32), pow2=True)
    for scales in (weight["scales"], _as_e8m0(weight["scales"]), oracle.pack_ue8m0(weight["scales"])):
        decode(trial, lay_out(weight | {"scales": scales}, layout))


@dequantize_case(_SHAPES)
def codes_shape(trial: Trial, shape: tuple[int, ...]) -> None:
    weight = draw_weight(trial, shape, (2, 32), pow2=True)
    decode(trial, weight)
    decode(trial, weight | {"scales": oracle.pack_ue8m0(weight["scales"])})


@dequantize_case()
def output_dtype(trial: Trial) -> None:
    weight = draw_weight(trial, (5, 70), (1, 32))
    trial(**weight, dtype=np.dtype(trial.dtype))  # sent as the framework's own dtype
    trial(**weight)


@dequantize_case(_EACH_FORMAT)
def every_e8m0_byte(trial: Trial, format: str) -> None:
    scales = np.arange(256, dtype=np.uint8).reshape(64, 4)
    if trial.subject.flushes_subnormals():  # byte 0 alone is subnormal
        scales[0, 0] = 1
    codes = as_codes(trial, np.tile(FORMATS[format].encode(np.array([2, -448], np.float32)), (64, 4)), format)
    for form in (scales, scales.view("<i4")):
        trial(**codes, scales=form, block=(1, 2), dtype=trial.dtype)
    trial.call("unpack_ue8m0", packed=scales.view("<i4"), count=4)


@dequantize_case({count: count for count in (1, 3, 4, 9)})
def packing(trial: Trial, count: int) -> None:
    scales = trial.array(2.0 ** trial.random.integers(-14, 16, (2, 3, count)))
    packed = trial.call("pack_ue8m0", scales=scales)
    require_identical("unpacked", trial.call("unpack_ue8m0", packed=packed, count=count), scales.astype(np.float32))
    decode(trial, draw_weight(trial, scales.shape, (1, 1)) | {"scales": packed})


@linear_case({tokens: tokens for tokens in (0, 1, 2, 3, 7, 16, 70, 140)})
def tokens(trial: Trial, tokens: int) -> None:
    for shape, block in (((133, 1024), (128, 128)), ((70, 515), (1, 32)), ((50, 608), (1, 32)), ((1, 7), (1, None))):
        trial(x=trial.normal(tokens, shape[1]), **draw_weight(trial, shape, block), bias=trial.normal(shape[0]))


@linear_case({"none": (), "two": (2, 5), "three": (2, 1, 3), "empty": (0, 4)})
def leading_axes(trial: Trial, axes: tuple[int, ...]) -> None:
    trial(x=trial.normal(*axes, 70), **draw_weight(trial, (9, 70), (4, 32)), bias=trial.normal(9))


@linear_case(EACH_FLOAT)
def bias(trial: Trial, dtype: str) -> None:
    trial(x=trial.normal(3, 70), **draw_weight(trial, (9, 70), (4, 32)), bias=trial.normal(9, dtype=dtype))


@linear_case(LAYOUTS)
def input_layout(trial: Trial, layout: Layout) -> None:
    trial(x=layout(trial.normal(2, 3, 70)), **draw_weight(trial, (9, 70), (4, 32)), bias=layout(trial.normal(9)))


@linear_case(_EACH_FORMAT)
def nan_stays_in_its_row_and_column(trial: Trial, format: str) -> None:
    for tokens in (1, 3, 70):
        x, weight = trial.normal(tokens, 70), draw_weight(trial, (9, 70), (4, 32), format)
        x[1:2, 5] = np.nan
        weight["codes"].view(np.uint8)[[2, 7], [3, 69]] = 0x7F, 0xFF
        trial(x=x, **weight)


@linear_case(_EACH_FORMAT)
def every_finite_code(trial: Trial, format: str) -> None:
    """Each code is scaled to about 1, so that a wrong subnormal one is not lost beside the largest."""
    values = FORMATS[format].values
    codes = np.flatnonzero(np.isfinite(values)).astype(np.uint8)[:, None]
    scales = 1 / np.maximum(np.abs(values[codes]), values[1])
    for tokens in (1, 70):
        decode(trial, as_codes(trial, codes.repeat(32, 1), format) | {"scales": scales, "block": (1, 32)}, tokens)


# Faults seen in other libraries.


@quantize_case()
@fake_quantize_case()
def blocks_of_zeros(trial: Trial) -> None:
    x = trial.array(0, 256, 256)
    x[3, 200] = 1
    out = trial(x=x, block=(128, 128))
    if trial.op == "fp8_quantize":
        codes, scales = out
        out = trial.call("fp8_dequantize", **as_codes(trial, codes), scales=scales, block=(128, 128), dtype=trial.dtype)
    require_identical("the round trip", out, x)


@quantize_case()
def overflow_saturates(trial: Trial) -> None:
    x = trial.array([[448, 464, 465, 1000, -1000]])
    codes, _ = trial(x=x, block=(None, None), scales=np.ones(1, np.float32))
    trial.expect("codes", code_values(codes), [448, 448, 448, 448, -448])


@quantize_case()
def exact_power_of_two(trial: Trial) -> None:
    _, scales = trial(x=trial.array([[448, 1], [1, -224]]), block=(1, None), pow2=True)
    trial.expect("scales", scales, [1, 0.5])


@quantize_case(dtypes=("float32",))
def just_above_a_power_of_two(trial: Trial) -> None:
    x = np.nextafter(trial.array([448, 448 * 2.0**-60, 448 * 2.0**60], 3, 1), np.inf)
    _, scales = trial(x=x, block=(1, None), pow2=True)
    trial.expect("scales", scales, [2, 2.0**-59, 2.0**61])


@dequantize_case()
def short_edge_block(trial: Trial) -> None:
    ones = as_codes(trial, np.full((576, 128), 0x38, np.uint8))
    out = trial(**ones, scales=trial.array([1, 2, 3, 4, 5], 5, 1), block=(128, 128), dtype=trial.dtype)
    trial.expect("out[120]", out[120], 1)
    trial.expect("out[512:]", out[512:], 5)


@dequantize_case()
def packing_takes_only_powers_of_two(trial: Trial) -> None:
    for scale in (0.007, 0, -2, np.inf, np.nan):
        trial.expect_refusal("pack_ue8m0", scales=trial.array(scale, 1, 4))
    packed = trial.call("pack_ue8m0", scales=trial.array([[1, 2, 4, 8]]))
    trial.expect("bytes", packed.astype("<i4").view(np.uint8), [127, 128, 129, 130])
    out = trial(**as_codes(trial, np.full((1, 4), 0x38, np.uint8)), scales=packed, block=(1, 1), dtype=trial.dtype)
    trial.expect("out", out, [1, 2, 4, 8])


@dequantize_case(
    {
        "e4m3": ("e4m3", {0x7F: np.nan, 0xFF: np.nan, 0x7E: 448, 0x01: 2**-9, 0x80: -0.0}),
        "e5m2": ("e5m2", {0x7D: np.nan, 0xFC: -np.inf, 0x7B: 57344, 0x01: 2**-16, 0x80: -0.0}),
    }
)
def every_byte(trial: Trial, format_and_landmarks: tuple[str, dict[int, float]]) -> None:
    format, landmarks = format_and_landmarks
    codes = as_codes(trial, np.arange(256, dtype=np.uint8)[None], format)
    out = trial(**codes, scales=np.ones(1, np.float32), block=(None, None), dtype=trial.dtype)
    trial.expect("out", out[0, list(landmarks)], list(landmarks.values()))


_PADDLE_SHAPES = ((128, 256), (130, 640), (512, 1024), (1024, 4096), (4096, 7168))


@dequantize_case({f"{rows}x{columns}": (rows, columns) for rows, columns in _PADDLE_SHAPES}, dtypes=("bfloat16",))
def paddle_fused_dequant(trial: Trial, shape: tuple[int, int]) -> None:
    # Bit-identical to the oracle implies the rest of Paddle's test: within 1e-2 of code times scale.
    x = (8 * trial.random.random(shape, np.float32) - 4).astype(trial.dtype)
    for pow2 in (False, True):
        codes, scales = trial.call("fp8_quantize", x=x, block=(1, 128), pow2=pow2)
        common = as_codes(trial, codes) | {"block": (1, 128), "dtype": trial.dtype}
        out = trial(**common, scales=scales)
        require(not np.isnan(out).any(), "out holds NaN")
    packed = trial.call("pack_ue8m0", scales=scales)
    rows, words = packed.shape
    column_major = np.zeros((rows + -rows % 4, words), np.int32, order="F")[:rows]
    column_major[...] = packed
    require_identical("out from packed scales", trial(**common, scales=column_major), out)
