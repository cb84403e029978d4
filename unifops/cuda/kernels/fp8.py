"""Quantizing and dequantizing, a tile to a program.

A tile has four axes: blocks down, rows of a block, blocks across, columns of a block. So a block's maximum is a
reduction over two of them, its scale is loaded or computed once, and no element needs a division to find its block.
A block too large for a tile is cut into pieces, and `maxima` then goes over it first.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.float8 import decode, encode, finite_size, load_scales, scale_for
from unifops.cuda.kernels.language import at, helper, load, store


@helper
def _along(axis, index, blocks: tl.constexpr, piece: tl.constexpr):
    """One axis of a tile: its blocks, their elements, and which of those exist."""
    block = index // axis.pieces * blocks + tl.arange(0, blocks)[:, None]
    within = index % axis.pieces * piece + tl.arange(0, piece)[None, :]
    elements = block * axis.block + within
    return block, elements, (within < axis.block) & (elements < axis.size)


@helper
def _place(rows, columns, tile: tl.constexpr):
    """This program's elements and its blocks, each as three indices and a mask."""
    index = tl.program_id(0)
    above = index // columns.tiles
    down, row, real_row = _along(rows, (above % rows.tiles).to(tl.int64), tile.down, tile.rows)
    across, column, real_column = _along(columns, (index % columns.tiles).to(tl.int64), tile.across, tile.columns)
    matrix, down, across = above // rows.tiles, down[:, :, None, None], across[None, None, :, :]
    inside = real_row[:, :, None, None] & real_column[None, None, :, :]
    exists = (down * rows.block < rows.size) & (across * columns.block < columns.size)
    return (matrix, row[:, :, None, None], column[None, None, :, :]), inside, (matrix, down, across), exists


@helper
def _largest(x):
    return tl.max(tl.max(finite_size(x), 3, keep_dims=True), 1, keep_dims=True)


@triton.jit
def maxima(x, sizes, rows, columns, tile: tl.constexpr):
    elements, inside, blocks, exists = _place(rows, columns, tile)
    bits = _largest(load(at(x, *elements), inside)).to(tl.int32, bitcast=True)  # which are ordered as sizes are
    tl.atomic_max(at(sizes, *blocks), bits, exists, sem="relaxed")


@triton.jit
def quantize(
    x, given, sizes, out, scales, rows, columns,
    tile: tl.constexpr, format: tl.constexpr, pow2: tl.constexpr, capability: tl.constexpr,
):  # fmt: skip
    """`out` gets the codes, or if it holds floats, what they are worth."""
    elements, inside, blocks, exists = _place(rows, columns, tile)
    values = load(at(x, *elements), inside)
    if given is not None:
        scale = load(at(given, *blocks), exists)
    elif sizes is not None:
        scale = scale_for(tl.load(at(sizes, *blocks), exists, other=0).to(tl.float32, bitcast=True), format, pow2)
    else:
        scale = scale_for(_largest(values), format, pow2)
    if scales is not None:
        tl.store(at(scales, *blocks), scale, exists)
    codes = encode(values, scale, format, pow2, given is not None)
    if out.data.dtype.element_ty == tl.uint8:
        tl.store(at(out, *elements), codes, inside)
    else:
        store(at(out, *elements), decode(codes, format, capability).to(tl.float32) * scale, inside)


@triton.jit
def dequantize(codes, scales, out, rows, columns, tile: tl.constexpr, format: tl.constexpr, capability: tl.constexpr):
    elements, inside, blocks, exists = _place(rows, columns, tile)
    values = decode(tl.load(at(codes, *elements), inside, other=0), format, capability).to(tl.float32)
    store(at(out, *elements), values * load_scales(scales, *blocks, exists), inside)
