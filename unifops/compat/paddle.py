"""Functions of `paddle.incubate.nn.functional` that Paddle has only GPU kernels for."""

import unifops
from unifops.checks import Checker, either
from unifops.plugin import INTEGERS, Array

__all__ = ["fp8_quant_blockwise", "fused_act_dequant", "fused_rotary_position_embedding"]

_SPAN = 128
_BLOCKS = {"1x128": (1, _SPAN), "128x128": (_SPAN, _SPAN)}


def fp8_quant_blockwise(
    x: Array,
    epsilon: float = 0.0,
    input_transpose: bool = False,
    output_scale_transpose: bool = True,
    return_transpose_only: bool = False,
    using_pow2_scale: bool = True,
    using_ue8m0_scale: bool = False,
    quant_method: str = "1x128",
    output_type: str = "e4m3",
    name: str | None = None,
) -> tuple[Array, ...]:
    """Quantize a matrix. Returns its codes and scales, and under `input_transpose` then those of its transpose.

    Args:
        epsilon: The least that a block's largest magnitude is taken to be.
        output_scale_transpose: Return scales as `(columns, rows)`. Either way they are contiguous.
        using_ue8m0_scale: Pack powers of two, four to an int32, with a row of scales for every row of codes.
        name: A label, which Paddle does not use either.
    """
    check = Checker("fp8_quant_blockwise")
    check.array("x", x, ("rows", "columns"))
    if quant_method not in _BLOCKS:
        raise check.wrong_value("quant_method", either([*map(repr, _BLOCKS)]), repr(quant_method))
    if output_type != "e4m3":
        raise check.wrong_value("output_type", "'e4m3'", repr(output_type))
    if return_transpose_only and not input_transpose:
        raise check.wrong_value("input_transpose", "True beside return_transpose_only", input_transpose)
    block, pow2, epsilon = (
        _BLOCKS[quant_method],
        using_pow2_scale or using_ue8m0_scale,
        check.number("epsilon", epsilon),
    )

    def quantized(matrix: Array) -> tuple[Array, Array]:
        rows, floored = matrix.shape[0], _floored_scales(check, matrix, block, pow2, epsilon) if epsilon > 0 else None
        codes, scales = unifops.fp8_quantize(matrix, block=block, pow2=pow2, scales=floored)
        if using_ue8m0_scale or block[0] == 1:
            scales = scales if block[0] == 1 else scales.repeat_interleave(_SPAN, 0)[:rows]
            scales = _extended(check, scales, 0, _aligned(rows), 1)
        scales = unifops.pack_ue8m0(scales) if using_ue8m0_scale else scales
        return codes, (scales.T if output_scale_transpose else scales).contiguous()

    x = x.detach()
    return (*(() if return_transpose_only else quantized(x)), *(quantized(x.T) if input_transpose else ()))


def fused_act_dequant(x: Array, x_scale: Array) -> Array:
    """Dequantize 1 x 128 blocks to bfloat16. Scales are float32 or packed UE8M0, and may keep their padding rows."""
    check = Checker("fused_act_dequant")
    check.array("x", x, ("rows", "columns"), ("float8_e4m3fn",))
    check.array("x_scale", x_scale, ("scale rows", "scale columns"), ("float32", "int32"))
    rows = x.shape[0]
    scales = x_scale[:rows] if x_scale.shape[0] == _aligned(rows) != rows else x_scale
    return unifops.fp8_dequantize(x, scales, block=(1, _SPAN), dtype="bfloat16")


def fused_rotary_position_embedding(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    sin: Array | None = None,
    cos: Array | None = None,
    position_ids: Array | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> tuple[Array, Array | None, Array | None]:
    """Rotate each of `q`, `k` and `v` that is given. To Paddle, the neox style means adjacent pairs.

    `sin` and `cos` are `(positions, dim)` or `(1, positions, 1, dim)`, with a column for each rotated channel.
    """
    check, axes = Checker("fused_rotary_position_embedding"), ("time", "batch") if time_major else ("batch", "time")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x is not None or name == "q":
            check.array(name, x, (*axes, f"heads of {name}", "dim"))
    if position_ids is not None:
        check.array("position_ids", position_ids, ("batch", "time"), INTEGERS)
    if cos is not None and rotary_emb_base != 10000:
        raise check.wrong_value("rotary_emb_base", "left unset beside sin and cos", rotary_emb_base)

    def batch_first(x: Array) -> Array:
        return x.transpose([1, 0, 2, 3]) if time_major else x

    def rotated(x: Array) -> Array:
        if sin is None and cos is None:
            rope = unifops.Rope(x.shape[3], rotary_emb_base, use_neox_rotary_style)
            return batch_first(unifops.apply_rope(batch_first(x), rope, position_ids)).contiguous()
        out, *other = (unifops.apply_rope(batch_first(x), table) for table in tables)
        if other:  # the two channels of a pair have different angles, so each comes from a rotation of its own
            channels, pairs = check.framework.xp.arange(x.shape[3]), tables[0].cos.shape[2]
            out = check.framework.xp.where(
                channels % 2 == 0 if use_neox_rotary_style else channels < pairs, out, *other
            )
        return batch_first(out).contiguous()

    tables = [] if sin is None and cos is None else _tables(check, cos, sin, position_ids, use_neox_rotary_style)
    return rotated(q), None if k is None else rotated(k), None if v is None else rotated(v)


def _aligned(rows: int) -> int:
    """A column of scales fills whole 16-byte units, for the GPU's tensor memory accelerator."""
    return rows + -rows % 4


def _extended(check: Checker, matrix: Array, axis: int, size: int, fill: float) -> Array:
    shape = list(matrix.shape)
    shape[axis] = size - shape[axis]
    return check.framework.xp.concat([matrix, matrix.new_full(shape, fill)], axis) if shape[axis] else matrix


def _floored_scales(check: Checker, matrix: Array, block: tuple[int, int], pow2: bool, epsilon: float) -> Array:
    sizes = matrix.astype("float32").abs().nan_to_num(posinf=0.0)
    down, across = (-(-size // step) for size, step in zip(matrix.shape, block, strict=True))
    sizes = _extended(check, _extended(check, sizes, 0, down * block[0], 0), 1, across * block[1], 0)
    maxima = sizes.reshape([down, block[0], across, block[1]]).amax([1, 3])
    return unifops.fp8_quantize(maxima.clip(min=epsilon), block=(1, 1), pow2=pow2)[1]


def _tables(check: Checker, cos: Array, sin: Array, positions: Array | None, adjacent: bool) -> list[unifops.RopeTable]:
    """The angles of each pair's first channel, and then of its second if those differ."""
    sizes, firsts, seconds = check.sizes, [], []
    sizes["1"] = 1
    for name, table in (("cos", cos), ("sin", sin)):
        flat = getattr(table, "ndim", 0) == 2
        check.array(name, table, ("positions", "rotated") if flat else ("1", "positions", "1", "rotated"))
    count, width = sizes["positions"], sizes["rotated"]
    if width % 2:
        raise check.wrong_value("the last axis of cos", "even", width)
    rows = check.framework.xp.arange(sizes["time"])[None] if positions is None else positions
    if (outside := (rows < 0) | (rows >= count)).any():
        raise check.wrong_value("positions", f"within the {count} rows of cos", int(rows[outside][0]))
    for table in (cos, sin):
        angles = check.framework.xp.take(table.detach().reshape([count, width]), rows.flatten(), axis=0)
        angles = check.cast(angles, "float64" if check.dtype == "float64" else "float32").reshape([*rows.shape, width])
        firsts.append(angles[..., ::2] if adjacent else angles[..., : width // 2])
        seconds.append(angles[..., 1::2] if adjacent else angles[..., width // 2 :])
    same = all((first == second).all() for first, second in zip(firsts, seconds, strict=True))
    return [unifops.RopeTable(each[0], each[1], adjacent) for each in ([firsts] if same else [firsts, seconds])]
