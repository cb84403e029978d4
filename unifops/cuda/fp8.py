import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from unifops.arguments import Blocks, Dequantize, Quantize, Quantized
from unifops.cuda.launch import gpu, launch, power_of_two, tiles
from unifops.cuda.memory import empty, in_vectors, merged, zeros
from unifops.plugin import Array, Call

_TILE = 4096
_LARGEST_TILE = 128 * 128
_RUN = 64  # adjacent elements that a tile should have, to use all of each line of memory
_PER_WARP = 1024


class Tile(NamedTuple):
    """Blocks down and across, and the rows and columns of each."""

    down: int
    rows: int
    across: int
    columns: int


class Axis(NamedTuple):
    """How tiles cover the rows or the columns. It takes `pieces` of them to cover a block."""

    size: int
    block: int
    pieces: int
    tiles: int


class _Tiling:
    def __init__(self, shape: tuple[int, ...], blocks: Blocks, largest: int) -> None:
        down, across = map(power_of_two, blocks.grid(shape)[-2:])
        columns = min(power_of_two(blocks.columns), largest)
        rows = min(power_of_two(blocks.rows), largest // max(columns, min(_RUN, across * columns)))
        across = min(across, max(_TILE // (rows * columns), _RUN // columns, 1))
        down = min(down, max(_TILE // (rows * columns * across), 1))
        self.tile = Tile(down, rows, across, columns)
        self.axes = _axis(shape[-2], blocks.rows, down, rows), _axis(shape[-1], blocks.columns, across, columns)
        self.programs = math.prod(shape[:-2]) * self.axes[0].tiles * self.axes[1].tiles
        self.warps = tiles(math.prod(self.tile), _PER_WARP)
        self.whole_blocks = rows >= blocks.rows and columns >= blocks.columns

    def launch(self, call: Call, kernel: str, *arrays: Array | None, **options: Any) -> None:
        matrices = (None if each is None else merged(call, each, 2) for each in arrays)
        launch(call, kernel, (self.programs,), *matrices, *self.axes, tile=self.tile, num_warps=self.warps, **options)


def _axis(size: int, block: int, blocks: int, piece: int) -> Axis:
    pieces = tiles(block, piece)
    return Axis(size, block, pieces, tiles(size, block * blocks) * pieces)


def quantize(call: Call, args: Quantize) -> tuple[Array, Array]:
    codes, framework = empty(call, args.x.shape, "uint8"), call.framework
    scales = empty(call, args.blocks.grid(args.x.shape), "float32") if args.scales is None else None
    _quantize(call, args, codes, scales)
    codes = framework.reinterpret(codes, args.blocks.format.code_dtype(framework))
    return codes, args.scales if scales is None else scales


def fake_quantize(call: Call, args: Quantize) -> Array:
    out = empty(call, args.x.shape, call.dtype)
    _quantize(call, args, out, None)
    return out


def straight_through(
    call: Call, args: Quantize, cotangents: tuple[Array | None, ...], wanted: frozenset[str]
) -> Mapping[str, Array]:
    return {"x": cotangents[0]}


def _quantize(call: Call, args: Quantize, out: Array, scales: Array | None) -> None:
    x, blocks, sizes = merged(call, args.x, 2), args.blocks, None
    tiling = _Tiling(x.shape, blocks, _LARGEST_TILE)
    if args.scales is not None or not (tiling.whole_blocks and in_vectors(call, x)):
        tiling = _Tiling(x.shape, blocks, _TILE)
    if args.scales is None and not tiling.whole_blocks:
        sizes = zeros(call, blocks.grid(x.shape), "int32")
        tiling.launch(call, "fp8.maxima", x, sizes)
    registers = 255 if tiling.warps <= 8 else 128  # unless told, ptxas spills a few to stay at 72
    options = coding(call, blocks) | {"pow2": args.pow2, "maxnreg": registers}
    tiling.launch(call, "fp8.quantize", x, args.scales, sizes, out, scales, **options)


def dequantize(call: Call, args: Dequantize) -> Array:
    (codes, scales), blocks = as_bytes(call, args.source), args.source.blocks
    out = empty(call, codes.shape, args.dtype)
    _Tiling(codes.shape, blocks, _TILE).launch(call, "fp8.dequantize", codes, scales, out, **coding(call, blocks))
    return out


def as_bytes(call: Call, source: Quantized) -> list[Array]:
    """The codes and scales, with uint8 for any float8 dtype, since Triton refuses those on an older GPU."""
    framework = call.framework
    return [
        framework.reinterpret(each, "uint8") if framework.dtype_names[each.dtype].startswith("float8") else each
        for each in source[:2]
    ]


def coding(call: Call, blocks: Blocks) -> dict[str, Any]:
    return {"format": blocks.format, "capability": gpu(call).capability}
