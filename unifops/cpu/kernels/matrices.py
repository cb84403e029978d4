"""Products and transposes of float32 matrices of any size that lie in scratch. Rows hold whole vectors."""

from typing import NamedTuple

from unifops.cpu.kernels.native import F32, I64, Floats, constant, inline, loop, primitive, read, routine, switch
from unifops.cpu.kernels.simd import fma, load, splat, store
from unifops.cpu.kernels.team import Worker, ceil_to, scratch
from unifops.cpu.kernels.tensors import address_of, fill_zeros
from unifops.cpu.kernels.tile import TILE_ROWS, TILE_VECTORS, Matrix, Tile, add_tile, multiply, store_tile, transpose
from unifops.cpu.target import LANES

_HEIGHTS = TILE_ROWS, 4, 1
_WIDTHS = sorted({TILE_VECTORS, 2, 1}, reverse=True)
_REPLACE, _ADD, _DECAY = range(3)


class Left(NamedTuple):
    """A left operand. Its elements are broadcast one at a time, so they may be `step` apart."""

    start: Floats
    pitch: int
    step: int


@primitive
def upright(matrix: Matrix) -> Left:
    return Left(*matrix, constant(1, I64))


@primitive
def flipped(matrix: Matrix) -> Left:
    """The transpose, where it lies."""
    return Left(matrix.start, constant(1, I64), matrix.pitch)


@primitive
def line(matrix: Matrix, index: int) -> Floats:
    return matrix.start + index * matrix.pitch


@primitive
def corner(matrix: Matrix, top: int, left: int) -> Matrix:
    """The part below and to the right of an element."""
    return Matrix(line(matrix, top) + left, matrix.pitch)


@primitive
def even_lines(matrix: Matrix) -> Matrix:
    return Matrix(matrix.start, 2 * matrix.pitch)


@primitive
def pitch_for(columns: int) -> int:
    """An odd count of vectors, since a power of two would crowd a few sets of the cache."""
    return ceil_to(columns, LANES) | LANES


@inline
def new_matrix(worker: Worker, rows: int, columns: int) -> Matrix:
    """Zeros, in whole squares of `LANES`."""
    return Matrix(scratch(worker, ceil_to(rows, LANES) * pitch_for(columns)), pitch_for(columns))


@primitive
def clear(matrix: Matrix, rows: int) -> None:
    fill_zeros(address_of(matrix.start), 4 * rows * matrix.pitch)


@primitive
def add_line(target: Floats, source: Floats, count: int) -> None:
    for at in loop(0, count, LANES):
        store(target + at, load(target + at) + load(source + at))


@primitive
def scale_line(target: Floats, source: Floats, factor: float, count: int) -> None:
    for at in loop(0, count, LANES):
        store(target + at, load(source + at) * splat(factor))


@routine
def flip(target: Matrix, source: Matrix, rows: int, columns: int) -> None:
    """Transpose whole squares of `LANES`."""
    for top in range(0, rows, LANES):
        for left in range(0, columns, LANES):
            transpose(line(target, left) + top, target.pitch, line(source, top) + left, source.pitch)


def _decay_tile(target: Matrix, decays: Floats, tile: Tile) -> None:
    for index, vectors in enumerate(tile):
        for column, vector in enumerate(vectors):
            place = line(target, index) + column * LANES
            store(place, fma(load(place), read(decays + index, F32), vector))


class _Sizes(NamedTuple):
    rows: int
    depth: int
    columns: int


@primitive
def _tiles(target: Matrix, left: Left, right: Matrix, sizes: _Sizes, mode: int, decays: Floats) -> None:
    """The largest tiles first. An element has the same bits in any of them."""
    column, columns = 0, ceil_to(sizes.columns, LANES)
    for vectors in _WIDTHS:
        first, column = column, columns & -(vectors * LANES)
        for at in loop(first, column, vectors * LANES):
            row = 0
            for height in _HEIGHTS:
                start, row = row, sizes.rows - (sizes.rows - row) % height
                for top in loop(start, row, height):
                    operands = left.start + top * left.pitch, left.pitch, right.start + at, right.pitch
                    tile = multiply(*operands, sizes.depth, height, vectors, left_step=left.step)
                    place = corner(target, top, at)
                    for case in switch(mode, {each: each for each in (_REPLACE, _ADD, _DECAY)}):
                        if case == _DECAY:
                            _decay_tile(place, decays + top, tile)
                        else:
                            (add_tile if case == _ADD else store_tile)(*place, tile)


@routine
def _product(target: Matrix, left: Left, right: Matrix, sizes: _Sizes, mode: int, decays: Floats) -> None:
    _tiles(target, left, right, sizes, mode, decays)


@inline
def set_product(target: Matrix, left: Left, right: Matrix, rows: int, depth: int, columns: int) -> None:
    """`target = (rows, depth) @ (depth, columns)`."""
    _product(target, left, right, _Sizes(rows, depth, columns), _REPLACE, target.start)


@inline
def add_product(target: Matrix, left: Left, right: Matrix, rows: int, depth: int, columns: int) -> None:
    _product(target, left, right, _Sizes(rows, depth, columns), _ADD, target.start)


@inline
def decay_and_add(
    target: Matrix, decays: Floats, left: Left, right: Matrix, rows: int, depth: int, columns: int
) -> None:
    """`add_product`, after multiplying each row of `target` by its decay."""
    _product(target, left, right, _Sizes(rows, depth, columns), _DECAY, decays)
