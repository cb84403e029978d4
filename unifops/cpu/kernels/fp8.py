"""Block-scaled FP8: finding codes and their scales, and dequantizing."""

from collections.abc import Iterator
from typing import NamedTuple

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.native import (
    F32,
    I64,
    Floats,
    Scalar,
    Variable,
    constant,
    inline,
    loop,
    primitive,
    read,
    routine,
)
from unifops.cpu.kernels.simd import (
    load,
    maximum,
    minimum,
    store,
)
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import (
    INT32,
    Row,
    Tensor,
    item_size,
    narrow,
    reader,
    row,
    skip,
    widen,
)
from unifops.cpu.target import LANES
from unifops.float8 import E4M3, E5M2

_COLUMNS = 2048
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


@primitive
def apply_scales(target: Floats, values: Floats, scales: Floats, columns: int, left: int, width: int) -> None:
    """A block's last vector may run on into the next block, which then overwrites that part."""
    for block, start, stop in each_block(columns, left, width):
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
