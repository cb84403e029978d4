"""Matrix products held in registers, with tiles sized to the target's register file."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from unifops.cpu.kernels.native import (
    F32,
    Floats,
    Value,
    Variable,
    Vec,
    builder,
    call,
    constant,
    loop,
    primitive,
    read,
    shuffle,
)
from unifops.cpu.kernels.simd import fma, load, store
from unifops.cpu.kernels.tensors import CACHE_LINE, prefetch_line
from unifops.cpu.target import LANES, REGISTERS, has

TILE_ROWS = 6
TILE_COLUMNS = REGISTERS // (TILE_ROWS + 2) * LANES  # the sums, one row of the right operand, and some to spare
HAS_PAIR_PRODUCT = has("avx512bf16")

Tile = tuple[Vec, ...]


def _tile(left: Floats, left_pitch: int, right: Floats, right_pitch: int, depth: int, add_product: Any) -> Tile:
    columns = range(0, TILE_COLUMNS, LANES)
    sums = [[Variable(constant(0.0, F32, LANES)) for _ in columns] for _ in range(TILE_ROWS)]
    for step in loop(0, depth):
        rights = [load(right + (step * right_pitch + column)) for column in columns]
        for index, row_sums in enumerate(sums):
            factor = constant(read(left + (index * left_pitch + step), F32), F32, LANES)
            for total, other in zip(row_sums, rights, strict=True):
                total.set(add_product(factor, other, total.get()))
    return tuple(tuple(total.get() for total in row_sums) for row_sums in sums)


@primitive
def product(left: Floats, left_pitch: int, right: Floats, right_pitch: int, depth: int) -> Tile:
    """`(TILE_ROWS, depth) @ (depth, TILE_COLUMNS)`, for row-major operands."""
    return _tile(left, left_pitch, right, right_pitch, depth, fma)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


@primitive
def pair_product(left: Floats, left_pitch: int, right: Floats, right_pitch: int, depth: int) -> Tile:
    """`product`, where every element is two bfloat16 that are neighbours in depth."""

    def add_pairs(a: Vec, b: Vec, total: Vec) -> Vec:
        pairs = (Value(builder().bitcast(each.ir, _BFLOAT_PAIRS)) for each in (a, b))
        return call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

    return _tile(left, left_pitch, right, right_pitch, depth, add_pairs if HAS_PAIR_PRODUCT else fma)


@primitive
def store_tile(target: Floats, pitch: int, tile: Tile) -> None:
    for index, vectors in enumerate(tile):
        for column, vector in enumerate(vectors):
            store(target + (index * pitch + column * LANES), vector)


@primitive
def prefetch_tile(target: Floats, pitch: int) -> None:
    """Fetch what `add_tile` will need while the product is computed."""
    for index in range(TILE_ROWS):
        for column in range(0, TILE_COLUMNS, CACHE_LINE // 4):
            prefetch_line(target + (index * pitch + column), level=1)


@primitive
def add_tile(target: Floats, pitch: int, tile: Tile, column_factors: Floats | None) -> None:
    for index, vectors in enumerate(tile):
        for column, vector in enumerate(vectors):
            place = target + (index * pitch + column * LANES)
            factors = 1.0 if column_factors is None else load(column_factors + column * LANES)
            store(place, fma(vector, factors, load(place)))


def _swap_blocks(a: Vec, b: Vec, size: int) -> tuple[Vec, Vec]:
    """Transpose each 2 x 2 arrangement of `size` lanes in the two rows."""
    low = [lane + LANES - size if lane & size else lane for lane in range(LANES)]
    return shuffle(a, low, b), shuffle(a, [lane + size for lane in low], b)


@primitive
def transpose(target: Floats, target_pitch: int, source: Floats, source_pitch: int) -> None:
    """A square of `LANES` rows."""
    rows, size = [load(source + index * source_pitch) for index in range(LANES)], LANES
    while size := size // 2:
        for index in range(LANES):
            if not index & size:
                rows[index], rows[index + size] = _swap_blocks(rows[index], rows[index + size], size)
    for index, vector in enumerate(rows):
        store(target + index * target_pitch, vector)


def fold_each(vectors: list[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """The lanes of vector i combined into lane i, for `LANES` vectors: far cheaper than folding each alone."""
    while half := len(vectors) // 2:
        pairs = (_swap_blocks(vectors[index], vectors[index + half], half) for index in range(half))
        vectors = [combine(*pair) for pair in pairs]
    return vectors[0]
