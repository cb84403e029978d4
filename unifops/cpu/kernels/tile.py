"""Matrix products held in registers, with tiles sized to the target's register file."""

from collections.abc import Callable
from typing import NamedTuple

from unifops.cpu.kernels.native import F32, Floats, Variable, Vec, constant, loop, primitive, read, shuffle
from unifops.cpu.kernels.simd import fma, load, splat, store
from unifops.cpu.kernels.tensors import prefetch_line
from unifops.cpu.target import LANES, REGISTERS

TILE_ROWS = 6
TILE_VECTORS = REGISTERS // (TILE_ROWS + 2)  # the sums, one row of the right operand, and some to spare
TILE_COLUMNS = TILE_VECTORS * LANES

Tile = tuple[Vec, ...]


class Matrix(NamedTuple):
    start: Floats
    pitch: int


def multiply(
    left: Floats,
    left_pitch: int,
    right: Floats,
    right_pitch: int,
    depth: int,
    rows: int,
    vectors: int,
    add_product: Callable[[Vec, Vec, Vec], Vec] = fma,
    upcoming: Matrix | None = None,
    left_step: int = 1,
) -> Tile:
    """In a primitive: `(rows, depth) @ (depth, vectors * LANES)`, for row-major operands.

    Each step also fetches the start of a row of `upcoming`.
    """
    sums = [[Variable(splat(0.0)) for _ in range(vectors)] for _ in range(rows)]
    for step in loop(0, depth):
        if upcoming is not None:
            prefetch_line(upcoming.start + step * upcoming.pitch)
        rights = [load(right + (step * right_pitch + column * LANES)) for column in range(vectors)]
        for index, row_sums in enumerate(sums):
            factor = constant(read(left + (index * left_pitch + step * left_step), F32), F32, LANES)
            for total, other in zip(row_sums, rights, strict=True):
                total.set(add_product(other, factor, total.get()))
    return tuple(tuple(total.get() for total in row_sums) for row_sums in sums)


@primitive
def product(left: Floats, left_pitch: int, right: Floats, right_pitch: int, depth: int) -> Tile:
    return multiply(left, left_pitch, right, right_pitch, depth, TILE_ROWS, TILE_VECTORS)


@primitive
def half_product(left: Floats, left_pitch: int, right: Floats, right_pitch: int, depth: int) -> Tile:
    return multiply(left, left_pitch, right, right_pitch, depth, TILE_ROWS, TILE_VECTORS // 2)


@primitive
def store_tile(target: Floats, pitch: int, tile: Tile) -> None:
    for index, vectors in enumerate(tile):
        for column, vector in enumerate(vectors):
            store(target + (index * pitch + column * LANES), vector)


@primitive
def add_tile(target: Floats, pitch: int, tile: Tile) -> None:
    for index, vectors in enumerate(tile):
        for column, vector in enumerate(vectors):
            place = target + (index * pitch + column * LANES)
            store(place, vector + load(place))


def _swap_blocks(a: Vec, b: Vec, size: int) -> tuple[Vec, Vec]:
    """Transpose each 2 x 2 arrangement of `size` lanes in the two rows."""
    low = [lane + LANES - size if lane & size else lane for lane in range(LANES)]
    return shuffle(a, low, b), shuffle(a, [lane + size for lane in low], b)


def transposed(square: list[Vec]) -> list[Vec]:
    rows, size = list(square), LANES
    while size := size // 2:
        for index in range(LANES):
            if not index & size:
                rows[index], rows[index + size] = _swap_blocks(rows[index], rows[index + size], size)
    return rows


@primitive
def transpose(target: Floats, target_pitch: int, source: Floats, source_pitch: int) -> None:
    """A square of `LANES` rows."""
    for index, vector in enumerate(transposed([load(source + index * source_pitch) for index in range(LANES)])):
        store(target + index * target_pitch, vector)


def fold_each(vectors: list[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """The lanes of vector i combined into lane i, for up to `LANES` vectors: far cheaper than folding each alone."""
    vectors = vectors + vectors[-1:] * (LANES - len(vectors))
    while half := len(vectors) // 2:
        pairs = (_swap_blocks(vectors[index], vectors[index + half], half) for index in range(half))
        vectors = [combine(*pair) for pair in pairs]
    return vectors[0]
