"""Quantizing to FP8.

A task measures whole blocks and encodes them while they are in cache. Huge blocks need a phase for each step.
A plain piece has whole vectors of finite values, which are read where they lie and cannot overflow. Others are staged.
"""

from typing import NamedTuple

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.codecs import INPUTS, in_range_to_fp8, to_fp8
from unifops.cpu.kernels.columns import densified, is_transposed
from unifops.cpu.kernels.fp8 import (
    STEP,
    TURNED_COLUMNS,
    TURNED_ROWS,
    Quantized,
    are_plain,
    blocks_across,
    codes_row,
    dequantize_row,
    each_block,
    each_scale,
)
from unifops.cpu.kernels.native import (
    F32,
    I8,
    I16,
    I32,
    Floats,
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
    all_finite,
    is_finite,
    lanes_below,
    load,
    magnitude,
    maximum,
    store,
    vectors_of,
    where,
)
from unifops.cpu.kernels.system import raise_to
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, shared_scratch, tasks
from unifops.cpu.kernels.tensors import (
    CACHE_LINE,
    Row,
    Tensor,
    address_of,
    copy_row,
    fill_zeros,
    given,
    is_dense,
    narrow,
    prefetch_line,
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
_FORMATS = {KINDS[each.dtype]: each for each in (E4M3, E5M2)}


class Piece(NamedTuple):
    """Rows `top .. bottom` and columns `left .. left + width` of one matrix, all in one row of blocks."""

    matrix: int
    top: int
    bottom: int
    left: int
    width: int


class Space(NamedTuple):
    """One thread's scratch: two rows of values and one of codes, and for each block a vector of maxima and a scale."""

    values: Floats
    scaled: Floats
    codes: Floats
    tops: Floats
    scales: Floats


@kernel
def quantize(worker: Worker, x: Tensor, target: Quantized, measure: bool, pow2: bool, out: Tensor) -> None:
    """With `out`, the codes and scales are not stored, but dequantized into it."""
    matrices, height, length, _ = x.shape
    down, across = ceil_div(height, target.rows), ceil_div(length, target.columns)
    whole_blocks = target.rows <= 2 * _ROWS and target.columns <= _WIDEST_PIECE
    band = target.rows if whole_blocks else min(target.rows, _ROWS)
    transposed = is_transposed(x) and (target.columns <= _COLUMNS or not whole_blocks)
    widest = TURNED_COLUMNS if transposed else _COLUMNS
    span = ceil_div(min(widest, _PIECE // band), target.columns) * target.columns if whole_blocks else widest
    span = min(max(length, 1), span)
    # A task is a piece, or if it must be turned first, enough of them to fill whole cache lines.
    stack = ceil_div(TURNED_ROWS, band) if transposed and whole_blocks else 1
    count = matrices * ceil_div(down, stack) * ceil_div(target.rows, band) * ceil_div(length, span)
    blocks = span // target.columns + LANES + 2
    space = Space(
        scratch(worker, span),
        scratch(worker, span),
        scratch(worker, span // 4),
        scratch(worker, LANES * blocks),
        scratch(worker, blocks),
    )
    turned = scratch(worker, stack * band * span if transposed else 0)
    maxima = shared_scratch(worker, 0 if whole_blocks else matrices * down * across)

    for task in tasks(worker, count if measure and not whole_blocks else 0):
        piece = _piece(x, target, band, 1, span, task)
        first, touched = blocks_across(target, piece.left, piece.width)
        _measure(space, _dense(x, piece, turned) if transposed else x, piece, target.columns, touched)
        found = maxima + ((piece.matrix * down + piece.top // target.rows) * across + first)
        for block in range(touched):
            raise_to(found + block, space.scales[block])

    for task in tasks(worker, count):
        matrix, top, bottom, left, width = pieces = _piece(x, target, band, stack, span, task)
        source = _dense(x, pieces, turned) if transposed else x
        first, touched = blocks_across(target, left, width)
        for start in range(top, bottom, band):
            piece, block_row = Piece(matrix, start, min(start + band, bottom), left, width), start // target.rows
            stored = skip(row(target.scales, matrix, block_row), first)
            plain = measure != 0 and whole_blocks and _measure(space, source, piece, target.columns, touched)
            if measure:
                found = space.scales if whole_blocks else maxima + ((matrix * down + block_row) * across + first)
                for block in range(0, touched, LANES):
                    store(space.scales + block, _scale_for(load(found + block), target.kind, pow2))
                narrow(stored, space.scales, touched if given(stored) else 0)
            else:
                widen(space.scales, stored, touched)
            _encode(space, source, target, piece, band, plain, out)


@inline
def _piece(x: Tensor, target: Quantized, band: int, stack: int, span: int, task: int) -> Piece:
    task, left = divmod(task, ceil_div(x.shape[2], span))
    task, top = divmod(task, ceil_div(target.rows, band))
    matrix, group = divmod(task, ceil_div(x.shape[1], stack * target.rows))
    top, left = group * stack * target.rows + top * band, left * span
    bottom = min(top + stack * band, (group + 1) * stack * target.rows, x.shape[1])
    return Piece(matrix, top, max(top, bottom), left, min(span, x.shape[2] - left))


@inline
def _dense(x: Tensor, piece: Piece, room: Floats) -> Tensor:
    return densified(x, piece.matrix, piece.top, piece.bottom - piece.top, piece.left, piece.width, room)


@routine
def _encode(space: Space, x: Tensor, target: Quantized, piece: Piece, band: int, plain: bool, out: Tensor) -> None:
    spare, (_, touched) = Row(address_of(space.codes), target.kind, 1), blocks_across(target, piece.left, piece.width)
    plain_out = given(out) and are_plain(space.scales, touched, target.columns, piece.width | piece.left)
    for index in range(piece.top, piece.bottom):
        source, codes = _row_of(x, piece, index), codes_row(target, piece.matrix, index, piece.left)
        is_last = piece.left + piece.width == x.shape[2]
        ahead = row(x, piece.matrix, index + band) if is_last else skip(source, piece.width)
        if plain:
            _encode_plain(spare if given(out) else codes, source, space.scales, target.columns, piece, ahead)
        else:
            widen(space.values, source, piece.width)
            _encode_staged(space, target, piece, ahead)
        if given(out):
            result, room = _row_of(out, piece, index), (space.values, space.scaled)
            dequantize_row(result, spare, space.scales, target.columns, piece.left, piece.width, plain_out, room)
        elif not plain:
            copy_row(codes, spare, piece.width)


@inline
def _row_of(x: Tensor, piece: Piece, index: int) -> Row:
    return skip(row(x, piece.matrix, index), piece.left)


@routine
def _measure(space: Space, x: Tensor, piece: Piece, columns: int, count: int) -> bool:
    """Put each block's largest finite magnitude in `scales`. Returns whether the piece is plain."""
    if columns == 1:
        fill_zeros(address_of(space.scales), 4 * ceil_to(count, LANES))
        for index in range(piece.top, piece.bottom):
            widen(space.values, _row_of(x, piece, index), piece.width)
            for at in range(0, count, LANES):
                values = load(space.values + at)
                store(
                    space.scales + at, maximum(load(space.scales + at), where(is_finite(values), magnitude(values), 0))
                )
        return False
    plain = is_dense(row(x, 0, 0)) and (columns | piece.left | piece.width) % STEP == 0
    while True:
        fill_zeros(address_of(space.tops), 4 * LANES * ceil_to(count, LANES))
        for index in range(piece.top, piece.bottom):
            if plain:
                _raise_plain(space.tops, _row_of(x, piece, index), columns, piece)
            else:
                widen(space.values, _row_of(x, piece, index), piece.width)
                _raise_staged(space, columns, piece)
        for block in range(0, count, LANES):
            store(space.scales + block, _each_largest(space.tops + block * LANES))
        if all_finite(space.scales, count):
            return plain
        plain = False


def _size(x: Vec) -> Vec:
    """Magnitudes order as their bits do, with NaN on top, and integers compare sooner."""
    return magnitude(x).view(I32)


@primitive
def _raise_plain(tops: Floats, source: Row, columns: int, piece: Piece) -> None:
    """On the stored bits, so that only a block's largest are widened."""
    for codec in switch(source.kind, INPUTS):
        bits, unsigned = (I32, 0x7FFFFFFF) if codec.size == 4 else (I16, 0x7FFF)
        for block, start, stop in each_block(columns, piece.left, piece.width):
            top = Variable(constant(0, bits, STEP))
            for at in loop(start, stop, STEP):
                top.set(maximum(top.get(), read(codec.at(source.address, at), bits, STEP) & unsigned))
            found = maximum(*vectors_of(top.get())).view(codec.element)
            store(tops + block * LANES, maximum(load(tops + block * LANES).view(I32), _size(codec.decode(found))))


@primitive
def _raise_staged(space: Space, columns: int, piece: Piece) -> None:
    for block, start, stop in each_block(columns, piece.left, piece.width):
        top = Variable(load(space.tops + block * LANES).view(I32))
        for at in loop(start, stop, LANES):
            values = load(space.values + at)
            top.set(maximum(top.get(), where(is_finite(values) & lanes_below(stop - at), _size(values), 0)))
        store(space.tops + block * LANES, top.get())


@primitive
def _each_largest(vectors: Floats) -> Vec:
    return fold_each([load(vectors + index * LANES).view(I32) for index in range(LANES)], maximum).view(F32)


@primitive
def _scale_for(maxima: Vec, kind: int, pow2: bool) -> Vec:
    largest = where(kind == KINDS[E4M3.dtype], constant(E4M3.largest, F32), E5M2.largest)
    scales = where(maxima > 0.0, maximum(maxima / largest, SMALLEST_SCALE), 1.0)
    return where(pow2 != 0, ((scales.view(I32) + 0x7FFFFF) & 0x7F800000).view(F32), scales)


@primitive
def _encode_plain(codes: Row, source: Row, scales: Floats, columns: int, piece: Piece, ahead: Row) -> None:
    """Meanwhile it fetches the next piece's row."""
    for format in switch(codes.kind, _FORMATS):
        for codec in switch(source.kind, INPUTS):
            for block, start, stop in each_block(columns, piece.left, piece.width):
                scale = read(scales + block, F32)
                for at in loop(start, stop, STEP):
                    for line in range(0, STEP, CACHE_LINE // codec.size):
                        prefetch_line(codec.at(ahead.address, at + line))
                    values = codec.load(codec.at(source.address, at), STEP)
                    write(codes.address + at, in_range_to_fp8(values / scale, format))


@primitive
def _encode_staged(space: Space, target: Quantized, piece: Piece, ahead: Row) -> None:
    for format in switch(target.kind, _FORMATS):
        for scale, at in each_scale(space.scales, target.columns, piece.left, piece.width):
            prefetch_line(skip(ahead, at).address)
            values = load(space.values + at)
            write(pointer(space.codes, I8) + at, to_fp8(values / scale, is_finite(values), format))
