"""Block-scaled FP8: quantize and dequantize."""

from collections.abc import Iterator
from typing import NamedTuple

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.codecs import to_fp8
from unifops.cpu.kernels.native import (
    F32,
    I8,
    I32,
    I64,
    Floats,
    Scalar,
    Variable,
    Vec,
    constant,
    inline,
    loop,
    pointer,
    primitive,
    read,
    routine,
    switch,
    write,
)
from unifops.cpu.kernels.simd import (
    is_finite,
    lanes_below,
    load,
    magnitude,
    maximum,
    minimum,
    store,
    where,
)
from unifops.cpu.kernels.system import raise_to
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, shared_scratch, tasks
from unifops.cpu.kernels.tensors import (
    INT32,
    Row,
    Tensor,
    address_of,
    copy_row,
    fill_zeros,
    item_size,
    narrow,
    prefetch_line,
    reader,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import fold_each
from unifops.cpu.target import LANES
from unifops.float8 import E4M3, E5M2, SMALLEST_SCALE

_COLUMNS = 2048
_ROWS = 128
_PIECE = 1 << 16  # elements; this piece and the next then fit the second-level cache
_WIDEST_PIECE = 8 * _COLUMNS
_E8M0, _E4M3 = KINDS["float8_e8m0fnu"], KINDS[E4M3.dtype]
_E4M3_LARGEST, _E5M2_LARGEST = E4M3.largest, E5M2.largest

decode = reader(E4M3.dtype, E5M2.dtype)
_decode_exponents = reader("float8_e8m0fnu")


class Quantized(NamedTuple):
    """A stack of matrices in blocks of `rows` x `columns`. `kind` is the format, also for codes held as uint8."""

    codes: Tensor
    scales: Tensor
    rows: int
    columns: int
    kind: int


class Piece(NamedTuple):
    """Rows `top .. bottom` and columns `left .. left + width` of one matrix, all in one row of blocks."""

    matrix: int
    top: int
    bottom: int
    left: int
    width: int


@primitive
def codes_row(source: Quantized, matrix: int, index: int, left: int) -> Row:
    return skip(row(source.codes, matrix, index), left)._replace(kind=source.kind)


@inline
def blocks_across(source: Quantized, left: int, width: int) -> tuple[int, int]:
    """The first block that some columns touch, and how many they do."""
    first = left // source.columns
    return first, (left + width - 1) // source.columns + 1 - first


@routine
def read_scales(target: Floats, scales: Row, first: int, count: int) -> None:
    if scales.kind == INT32 and scales.step != 4:
        for block in range(first, first + count):
            _decode_exponents(
                target + (block - first), Row(skip(scales, block >> 2).address + (block & 3), _E8M0, 1), 1
            )
    elif scales.kind == INT32 or item_size(scales) == 1:
        _decode_exponents(
            target, skip(Row(scales.address, _E8M0, 1 if scales.kind == INT32 else scales.step), first), count
        )
    else:
        widen(target, skip(scales, first), count)


def _each_block(columns: int, left: int, width: int) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
    """A primitive's loop over the blocks that `width` columns touch: the number, start and stop of each."""
    block = Variable(constant(0, I64))
    for edge in loop(0 - left % columns, width, columns):
        yield block.get(), maximum(edge, 0), minimum(edge + columns, width)
        block.set(block.get() + 1)


@primitive
def apply_scales(target: Floats, values: Floats, scales: Floats, columns: int, left: int, width: int) -> None:
    """A block's last vector may run on into the next block, which then overwrites that part."""
    for block, start, stop in _each_block(columns, left, width):
        scale = read(scales + block, F32)
        for at in loop(start, stop, LANES):
            store(target + at, load(values + at) * scale)


@kernel
def dequantize(worker: Worker, out: Tensor, source: Quantized) -> None:
    matrices, height, length, _ = out.shape
    span = min(length, _COLUMNS)
    values, scaled, scales = scratch(worker, span), scratch(worker, span), scratch(worker, span)
    spans, band = ceil_div(length, _COLUMNS), max(1, 4 * _COLUMNS // max(length, 1))
    bands = ceil_div(height, band)
    for task in tasks(worker, matrices * bands * spans):
        matrix, top, left = task // (bands * spans), task // spans % bands * band, task % spans * span
        width = min(span, length - left)
        first, count = blocks_across(source, left, width)
        for index in range(top, min(top + band, height)):
            read_scales(scales, row(source.scales, matrix, index // source.rows), first, count)
            decode(values, codes_row(source, matrix, index, left), width)
            apply_scales(scaled, values, scales, source.columns, left, width)
            narrow(skip(row(out, matrix, index), left), scaled, width)


@kernel
def quantize(worker: Worker, x: Tensor, target: Quantized, measure: bool, pow2: bool) -> None:
    """A task measures whole blocks and encodes them while they are in cache. Huge blocks need a phase for each."""
    (matrices, _, length, _), (_, down, across, _) = x.shape, target.scales.shape
    whole_blocks = target.rows <= 2 * _ROWS and target.columns <= _WIDEST_PIECE
    band = target.rows if whole_blocks else min(target.rows, _ROWS)
    span = min(_COLUMNS, _PIECE // band)
    span = min(max(length, 1), ceil_div(span, target.columns) * target.columns if whole_blocks else _COLUMNS)
    pieces = matrices * down * ceil_div(target.rows, band) * ceil_div(length, span)
    values, codes, blocks = scratch(worker, span), scratch(worker, span // 4), span // target.columns + LANES + 2
    scales, tops = scratch(worker, blocks), scratch(worker, LANES * blocks)
    maxima = shared_scratch(worker, 0 if whole_blocks else matrices * down * across)
    largest = _E4M3_LARGEST if target.kind == _E4M3 else _E5M2_LARGEST

    for task in tasks(worker, pieces if measure and not whole_blocks else 0):
        piece = _piece(x, target, band, span, task)
        first, count = blocks_across(target, piece.left, piece.width)
        _measure(scales, x, piece, target.columns, values, tops)
        for block in range(count):
            raise_to(
                maxima + ((piece.matrix * down + piece.top // target.rows) * across + first + block), scales[block]
            )

    for task in tasks(worker, pieces):
        piece = _piece(x, target, band, span, task)
        (first, count), block_row = blocks_across(target, piece.left, piece.width), piece.top // target.rows
        if measure:
            found = maxima + ((piece.matrix * down + block_row) * across + first)
            if whole_blocks:
                found = scales
                _measure(found, x, piece, target.columns, values, tops)
            for block in range(0, count, LANES):
                store(scales + block, _scale_for(load(found + block), largest, pow2))
            narrow(skip(row(target.scales, piece.matrix, block_row), first), scales, count)
        else:
            widen(scales, skip(row(target.scales, piece.matrix, block_row), first), count)
        for index in range(piece.top, piece.bottom):
            if not (measure and whole_blocks and band == 1):
                _read_row(values, x, piece, index)
            is_last = piece.left + span >= length
            ahead = (
                row(x, piece.matrix, index + band) if is_last else skip(row(x, piece.matrix, index), piece.left + span)
            )
            _encode(codes, values, scales, target, piece, ahead)
            place = codes_row(target, piece.matrix, index, piece.left)
            copy_row(place, Row(address_of(codes), target.kind, 1), piece.width)


@inline
def _piece(x: Tensor, target: Quantized, band: int, span: int, task: int) -> Piece:
    task, left = divmod(task, ceil_div(x.shape[2], span))
    task, top = divmod(task, ceil_div(target.rows, band))
    matrix, block_row = divmod(task, target.scales.shape[1])
    top, left = block_row * target.rows + top * band, left * span
    return Piece(
        matrix, top, min(top + band, (block_row + 1) * target.rows, x.shape[1]), left, min(span, x.shape[2] - left)
    )


@routine
def _measure(maxima: Floats, x: Tensor, piece: Piece, columns: int, values: Floats, tops: Floats) -> None:
    """The largest finite magnitude in each block of a piece. Its last row is left in `values`."""
    count = ceil_div(piece.left % columns + piece.width, columns)
    fill_zeros(address_of(tops), 4 * LANES * count)
    for index in range(piece.top, piece.bottom):
        _read_row(values, x, piece, index)
        _raise_tops(tops, values, columns, piece)
    for block in range(0, count, LANES):
        store(maxima + block, _each_largest(tops + block * LANES))


@inline
def _read_row(values: Floats, x: Tensor, piece: Piece, index: int) -> None:
    widen(values, skip(row(x, piece.matrix, index), piece.left), piece.width)


@primitive
def _raise_tops(tops: Floats, values: Floats, columns: int, piece: Piece) -> None:
    """`tops` has a vector for each block."""
    for block, start, stop in _each_block(columns, piece.left, piece.width):
        top, whole = Variable(load(tops + block * LANES).view(I32)), stop - (stop - start & LANES - 1)
        for at in loop(start, whole, LANES):
            top.set(_larger_if_finite(top.get(), load(values + at)))
        for at in loop(whole, stop, LANES):
            top.set(_larger_if_finite(top.get(), where(lanes_below(stop - at), load(values + at), 0.0)))
        store(tops + block * LANES, top.get())


def _larger_if_finite(top: Vec, x: Vec) -> Vec:
    """Magnitudes order as their bits do, and integers compare sooner."""
    return maximum(top, where(is_finite(x), magnitude(x).view(I32), 0))


@primitive
def _each_largest(vectors: Floats) -> Vec:
    return fold_each([load(vectors + index * LANES) for index in range(LANES)], maximum)


@primitive
def _scale_for(maxima: Vec, largest: float, pow2: bool) -> Vec:
    scales = where(maxima > 0.0, maximum(maxima / largest, SMALLEST_SCALE), 1.0)
    return where(pow2 != 0, ((scales.view(I32) + 0x7FFFFF) & 0x7F800000).view(F32), scales)


@primitive
def _encode(codes: Floats, values: Floats, scales: Floats, target: Quantized, piece: Piece, ahead: Row) -> None:
    """Also prefetches `ahead`, the same row of the next piece."""
    for format in switch(target.kind, {KINDS[each.dtype]: each for each in (E4M3, E5M2)}):
        for block, start, stop in _each_block(target.columns, piece.left, piece.width):
            scale = read(scales + block, F32)
            for at in loop(start, stop, LANES):
                prefetch_line(skip(ahead, at).address)
                value = load(values + at)
                write(pointer(codes, I8) + at, to_fp8(value / scale, is_finite(value), format))
