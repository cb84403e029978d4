"""Block-scaled FP8: finding codes and their scales, and dequantizing."""

from collections.abc import Iterator
from typing import NamedTuple

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.codecs import INPUTS, codecs
from unifops.cpu.kernels.columns import densified, is_transposed
from unifops.cpu.kernels.native import (
    F32,
    I64,
    Floats,
    Scalar,
    Variable,
    Vec,
    constant,
    inline,
    loop,
    primitive,
    read,
    routine,
    switch,
)
from unifops.cpu.kernels.simd import (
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
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import (
    INT32,
    Row,
    Tensor,
    is_dense,
    item_size,
    narrow,
    reader,
    row,
    skip,
    widen,
)
from unifops.cpu.target import LANES
from unifops.float8 import E4M3, E5M2

TURNED_ROWS, TURNED_COLUMNS = 64, 512
"""The part of a transposed matrix that a task makes dense: whole cache lines of it, and few pages."""

_COLUMNS = 8192
STEP = 2 * LANES
_MODERATE = 2.0**100
_FORMATS = codecs(E4M3.dtype, E5M2.dtype)
_E8M0 = KINDS["float8_e8m0fnu"]

decode = reader(E4M3.dtype, E5M2.dtype)
_decode_exponents = reader("float8_e8m0fnu")


class Quantized(NamedTuple):
    """A stack of matrices in blocks of `rows` x `columns`. `kind` is the format, also for codes held as uint8."""

    codes: Tensor
    scales: Tensor
    rows: int
    columns: int
    kind: int


@primitive
def codes_row(source: Quantized, matrix: int, index: int, left: int) -> Row:
    return skip(row(source.codes, matrix, index), left)._replace(kind=source.kind)


@primitive
def with_codes(source: Quantized, codes: Tensor) -> Quantized:
    return source._replace(codes=codes)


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


def each_block(columns: int, left: int, width: int) -> Iterator[tuple[Scalar, Scalar, Scalar]]:
    """A primitive's loop over the blocks that `width` columns touch: the number, start and stop of each."""
    block = Variable(constant(0, I64))
    for edge in loop(0 - left % columns, width, columns):
        yield block.get(), maximum(edge, 0), minimum(edge + columns, width)
        block.set(block.get() + 1)


def each_scale(scales: Floats, columns: int, left: int, width: int) -> Iterator[tuple[Vec, Scalar]]:
    """A primitive's loop over a row's vectors: the scales and the place of each.

    A block's last vector may run on into the next block, whose own vector then comes later.
    """
    for by_lane in switch(where(columns == 1, constant(1, I64), 0), {0: False, 1: True}):
        if by_lane:
            yield from ((load(scales + at), at) for at in loop(0, width, LANES))
            continue
        for block, start, stop in each_block(columns, left, width):
            scale = splat(read(scales + block, F32))
            yield from ((scale, at) for at in loop(start, stop, LANES))


@primitive
def apply_scales(target: Floats, values: Floats, scales: Floats, columns: int, left: int, width: int) -> None:
    for scale, at in each_scale(scales, columns, left, width):
        store(target + at, load(values + at) * scale)


@primitive
def _dequantize_plain(target: Row, codes: Row, scales: Floats, columns: int, left: int, width: int) -> None:
    for format in switch(codes.kind, _FORMATS):
        for codec in switch(target.kind, INPUTS):
            for block, start, stop in each_block(columns, left, width):
                scale = read(scales + block, F32) * format.gain
                for at in loop(start, stop, STEP):
                    values = format.decode(read(codes.address + at, format.element, STEP))
                    codec.store_flushing(codec.at(target.address, at), values * scale)


@routine
def are_plain(scales: Floats, count: int, columns: int, width: int) -> bool:
    """Whether blocks are made of whole steps, no product is subnormal, and the scales can take on a codec's gain."""
    strays = splat(0.0 if (columns | width) % STEP == 0 else 1.0)
    for at in range(0, count, LANES):
        size = where(lanes_below(count - at), magnitude(load(scales + at)), 1.0)
        strays = where((size > 1 / _MODERATE) & (size < _MODERATE), strays, 1.0)
    return bool(lane_max(strays) == 0)


@routine
def dequantize_row(
    target: Row,
    codes: Row,
    scales: Floats,
    columns: int,
    left: int,
    width: int,
    plain: bool,
    room: tuple[Floats, Floats],
) -> None:
    if plain and is_dense(codes) and item_size(target) <= 4:
        _dequantize_plain(target, codes, scales, columns, left, width)
    else:
        decode(room[0], codes, width)
        apply_scales(room[1], room[0], scales, columns, left, width)
        narrow(target, room[1], width)


@kernel
def dequantize(worker: Worker, out: Tensor, source: Quantized) -> None:
    matrices, height, length, _ = out.shape
    transposed = is_transposed(source.codes)
    span = min(max(length, 1), TURNED_COLUMNS if transposed else _COLUMNS)
    band = TURNED_ROWS if transposed else _COLUMNS // span
    room, scales = (scratch(worker, span), scratch(worker, span)), scratch(worker, span)
    turned, spans, bands = (
        scratch(worker, band * span // 4 if transposed else 0),
        ceil_div(length, span),
        ceil_div(height, band),
    )
    for task in tasks(worker, matrices * bands * spans):
        matrix, top, left = task // (bands * spans), task // spans % bands * band, task % spans * span
        width, rows = min(span, length - left), min(band, height - top)
        first, count = blocks_across(source, left, width)
        part = with_codes(source, densified(source.codes, matrix, top, rows, left, width, turned))
        plain = False
        for index in range(top, top + rows):
            if index == top or index % source.rows == 0:
                read_scales(scales, row(source.scales, matrix, index // source.rows), first, count)
                plain = are_plain(scales, count, source.columns, width)
            codes, target = codes_row(part, matrix, index, left), skip(row(out, matrix, index), left)
            dequantize_row(target, codes, scales, source.columns, left, width, plain, room)
