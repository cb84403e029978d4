"""Block-scaled FP8: quantize and dequantize."""

from typing import NamedTuple

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.native import F32, I32, Floats, Vec, inline, primitive, routine
from unifops.cpu.kernels.simd import (
    is_finite,
    lane_max,
    lanes_below,
    load,
    magnitude,
    maximum,
    minimum,
    splat,
    store,
    where,
)
from unifops.cpu.kernels.system import raise_to
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, shared_scratch, tasks
from unifops.cpu.kernels.tensors import INT32, Row, Tensor, item_size, narrow, reader, row, skip, widen, writer
from unifops.cpu.target import LANES
from unifops.float8 import E4M3, E5M2, SMALLEST_SCALE

_COLUMNS = 2048
_ROWS = 128
_WIDEST_PIECE = 8 * _COLUMNS
_E8M0, _E4M3 = KINDS["float8_e8m0fnu"], KINDS[E4M3.dtype]
_E4M3_LARGEST, _E5M2_LARGEST = E4M3.largest, E5M2.largest

decode, _encode = reader(E4M3.dtype, E5M2.dtype), writer(E4M3.dtype, E5M2.dtype)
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


@inline
def apply_scales(target: Floats, values: Floats, scales: Floats, columns: int, left: int, width: int) -> None:
    """A block's last vector may run on into the next block, which then overwrites that part."""
    start, stop, block = 0, columns - left % columns, 0
    while start < width:
        scale = splat(scales[block])
        for at in range(start, min(stop, width), LANES):
            store(target + at, load(values + at) * scale)
        start, stop, block = stop, stop + columns, block + 1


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
    span = min(max(length, 1), ceil_div(_COLUMNS, target.columns) * target.columns if whole_blocks else _COLUMNS)
    pieces = matrices * down * ceil_div(target.rows, band) * ceil_div(length, span)
    values, spare, scales = scratch(worker, span), scratch(worker, span), scratch(worker, span)
    maxima = shared_scratch(worker, 0 if whole_blocks else matrices * down * across)
    largest = _E4M3_LARGEST if target.kind == _E4M3 else _E5M2_LARGEST

    for task in tasks(worker, pieces if measure and not whole_blocks else 0):
        piece = _piece(x, target, band, span, task)
        first, count = blocks_across(target, piece.left, piece.width)
        _measure(scales, x, piece, target.columns, values, spare)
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
                _measure(found, x, piece, target.columns, values, spare)
            for block in range(0, count, LANES):
                store(scales + block, _scale_for(load(found + block), largest, pow2))
            narrow(skip(row(target.scales, piece.matrix, block_row), first), scales, count)
        else:
            widen(scales, skip(row(target.scales, piece.matrix, block_row), first), count)
        for index in range(piece.top, piece.bottom):
            if not (measure and whole_blocks and band == 1):
                widen(values, skip(row(x, piece.matrix, index), piece.left), piece.width)
            _divide(spare, values, scales, target.columns, piece, largest)
            _encode(codes_row(target, piece.matrix, index, piece.left), spare, piece.width)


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
def _measure(maxima: Floats, x: Tensor, piece: Piece, columns: int, values: Floats, by_column: Floats) -> None:
    """The largest finite magnitude in each block of a piece. Its last row is left in `values`."""
    for index in range(piece.top, piece.bottom):
        widen(values, skip(row(x, piece.matrix, index), piece.left), piece.width)
        for at in range(0, piece.width, LANES):
            size = where(is_finite(load(values + at)), magnitude(load(values + at)), 0)
            store(by_column + at, size if index == piece.top else maximum(load(by_column + at), size))
    start, stop, block = 0, columns - piece.left % columns, 0
    while start < piece.width:
        top, end = splat(0), min(stop, piece.width)
        for at in range(start, end if piece.top < piece.bottom else start, LANES):
            top = maximum(top, where(lanes_below(end - at), load(by_column + at), 0))
        maxima[block] = lane_max(top)
        start, stop, block = stop, stop + columns, block + 1


@primitive
def _scale_for(maxima: Vec, largest: float, pow2: bool) -> Vec:
    scales = where(maxima > 0.0, maximum(maxima / largest, SMALLEST_SCALE), 1.0)
    return where(pow2 != 0, ((scales.view(I32) + 0x7FFFFF) & 0x7F800000).view(F32), scales)


@inline
def _divide(target: Floats, values: Floats, scales: Floats, columns: int, piece: Piece, largest: float) -> None:
    start, stop, block = 0, columns - piece.left % columns, 0
    while start < piece.width:
        scale = splat(scales[block])
        for at in range(start, min(stop, piece.width), LANES):
            value = load(values + at)
            quotient = value / scale
            store(target + at, where(is_finite(value), minimum(maximum(quotient, -largest), largest), quotient))
        start, stop, block = stop, stop + columns, block + 1
