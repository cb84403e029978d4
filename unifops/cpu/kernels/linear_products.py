"""A band of a weight's rows times packed tokens. A word of `x` is a float32, or if `paired`, two bfloat16."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from unifops.cpu.frames import ITEM_SIZE_BITS
from unifops.cpu.kernels.codecs import Codec, codecs
from unifops.cpu.kernels.fp8 import Quantized, apply_scales, blocks_across, codes_row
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
    write,
)
from unifops.cpu.kernels.pairs import HAS_PAIRS, PAIR_LOADERS, PAIR_STEP, add_pairs
from unifops.cpu.kernels.simd import fma, lane_sum, load, minimum, splat, store, vectors_of
from unifops.cpu.kernels.team import ceil_div
from unifops.cpu.kernels.tensors import (
    BFLOAT16,
    CACHE_LINE,
    Row,
    address_of,
    given,
    is_dense,
    narrow,
    prefetch,
    prefetch_line,
    reader,
    row,
    skip,
)
from unifops.cpu.kernels.tile import Matrix, multiply
from unifops.cpu.target import LANES, REGISTERS
from unifops.float8 import FORMATS

MOST_DOTTED = 12
"""Past this many tokens in pairs, or a third as many in float32, panels are quicker than dot products."""
TOKENS = 2 * LANES
DEPTH = 256  # words per panel, so that a tile of tokens fits the first-level cache
PANEL_PITCH = DEPTH + LANES

_ROWS = REGISTERS * 3 // 8
_DOT_ROWS = 4
_DTYPES = ("float32", "bfloat16", "float16", *(each.dtype for each in FORMATS.values()))
_decode = reader(*_DTYPES, "float64")


class Band(NamedTuple):
    """`count` rows of the weight from `top` on, and one thread's scratch, which has room for `height`.

    `scales` has `blocks` for each row, or 0 if they share theirs.
    `sums` is `(tokens, height)` for few tokens, and else `(tiles, height, TOKENS)`.
    """

    top: int
    count: int  # type: ignore[assignment]
    height: int
    paired: bool
    sums: Floats
    scales: Floats
    blocks: int
    panel: Floats
    stage: Floats


@inline
def dot_step(paired: bool) -> int:
    return PAIR_STEP if paired else 2 * LANES


def _load_floats(codec: Codec, address: Scalar, at: Scalar) -> Vec:
    return codec.decode(read(codec.at(address, at), codec.element, 2 * LANES))


def _dotter(tokens: int, paired: bool) -> Callable[..., None]:
    loaders: dict[int, tuple[Any, float]] = {
        kind: (partial(_load_floats, codec), codec.gain) for kind, codec in codecs(*_DTYPES).items()
    }
    if paired:
        loaders = {kind: (loader, 1.0) for kind, loader in PAIR_LOADERS.items() if HAS_PAIRS}
    cases = {kind: (kind & ITEM_SIZE_BITS, *loader) for kind, loader in loaders.items()}
    step, add_product = (PAIR_STEP, add_pairs) if paired else (2 * LANES, fma)

    @primitive
    def dot(band: Band, x: Floats, words: int, token: int, weight: Quantized, first: int) -> None:
        """Some tokens against `_DOT_ROWS` rows, of which any past the band repeat its last."""
        inputs, following = weight.codes.shape[2], row(weight.codes, 0, band.top + first + _DOT_ROWS).address
        indices = [minimum(first + offset, band.count - 1) for offset in range(_DOT_ROWS)]
        rows = [codes_row(weight, 0, band.top + index, 0) for index in indices]
        cells = [(index, token + offset) for index in indices for offset in range(tokens)]
        for size, load_two, gain in switch(weight.kind, cases):
            totals, block = [Variable(splat(0.0)) for _ in cells], Variable(constant(0, I64))
            for left in loop(0, inputs, weight.columns):
                sums = [Variable(splat(0.0)) for _ in cells]
                for at in loop(left, minimum(left + weight.columns, inputs), step):
                    values = [
                        read(x + (own * words + (at >> int(paired))), F32, 2 * LANES) for _, own in cells[:tokens]
                    ]
                    # The next rows are fetched as one stream, which memory serves faster than several.
                    for line in range(0, _DOT_ROWS * step * size, CACHE_LINE):
                        prefetch_line(following + (at * (_DOT_ROWS * size) + line), level=1)
                    for number, elements in enumerate(rows):
                        weights = vectors_of(load_two(elements.address, at))
                        for total, both in zip(sums[number * tokens :], values, strict=False):
                            for a, b in zip(weights, vectors_of(both), strict=True):
                                total.set(add_product(a, b, total.get()))
                for total, part, (index, _) in zip(totals, sums, cells, strict=True):
                    total.set(
                        fma(part.get(), read(band.scales + (index * band.blocks + block.get()), F32), total.get())
                    )
                block.set(block.get() + 1)
            for total, (index, own) in zip(totals, cells, strict=True):
                write(band.sums + (own * band.height + index), lane_sum(total.get()) * gain)

    return dot


_dot_one, _dot_two, _pair_one, _pair_two = (_dotter(tokens, paired) for paired in (False, True) for tokens in (1, 2))
_pair_four = _dotter(4, paired=True)


@routine
def multiply_few(band: Band, x: Floats, words: int, tokens: int, weight: Quantized) -> None:
    for first in range(0, band.count, _DOT_ROWS):
        for token in range(0, tokens, 4 if band.paired else 2):
            if band.paired and tokens - token == 1:
                _pair_one(band, x, words, token, weight, first)
            elif band.paired and tokens - token == 2:
                _pair_two(band, x, words, token, weight, first)
            elif band.paired:
                _pair_four(band, x, words, token, weight, first)
            elif tokens - token == 1:
                _dot_one(band, x, words, token, weight, first)
            else:
                _dot_two(band, x, words, token, weight, first)


@routine
def multiply_panel(band: Band, x: Floats, words: int, tokens: int, weight: Quantized, left: int, width: int) -> None:
    """Add the product over `width` inputs. Pairs are left unscaled, to stay exact, so each block is scaled after it.

    Each product also fetches its share of the next tile of tokens, and of the next panel.
    """
    columns, tiles = weight.columns if band.paired else left + width, ceil_div(tokens, TOKENS)
    is_last, rows_fetched = left + width == weight.codes.shape[2], ceil_div(_ROWS, tiles)
    next_top, next_left = (band.top + band.height, 0) if is_last else (band.top, left + width)
    for number in range(tiles):
        tile = x + (number * words + (left >> band.paired)) * TOKENS
        next_tile = tile + words * TOKENS if number + 1 < tiles else x + (next_left >> band.paired) * TOKENS
        is_wide = tokens - number * TOKENS > LANES
        for top in range(0, band.count, _ROWS):
            for index in range(top, 0 if number else min(top + _ROWS, band.count)):
                _decode_row(band, weight, index, left, width)
            sums, start, block = band.sums + (number * band.height + top) * TOKENS, 0, left // columns
            while start < width:
                stop = min((block + 1) * columns - left, width)
                for index in range(number * rows_fetched, min((number + 1) * rows_fetched, _ROWS)):
                    prefetch(codes_row(weight, 0, next_top + top + index, next_left + start), stop - start)
                word, depth = start >> band.paired, (stop - start + band.paired) >> band.paired
                share = TOKENS * _ROWS // band.height
                upcoming = Matrix(next_tile + (word * TOKENS + top // _ROWS * share * depth), share)
                operands = band.panel + (top * PANEL_PITCH + word), tile + word * TOKENS, depth, upcoming
                scales = band.scales + (top * band.blocks + block)
                if HAS_PAIRS and band.paired and is_wide:
                    _add_wide_pairs(sums, operands, scales, band.blocks)
                elif HAS_PAIRS and band.paired:
                    _add_narrow_pairs(sums, operands, scales, band.blocks)
                elif is_wide:
                    _add_wide(sums, operands, scales, band.blocks)
                else:
                    _add_narrow(sums, operands, scales, band.blocks)
                start, block = stop, block + 1


def _adder(vectors: int, paired: bool) -> Callable[..., None]:
    @primitive
    def add(sums: Floats, operands: tuple[Floats, Floats, int, Matrix], scales: Floats, blocks: int) -> None:
        panel, tokens, depth, upcoming = operands
        add_product, fetched = add_pairs if paired else fma, upcoming if vectors > 1 else None
        tile = multiply(panel, PANEL_PITCH, tokens, TOKENS, depth, _ROWS, vectors, add_product, fetched)
        for index, products in enumerate(tile):
            scale = read(scales + index * blocks, F32) if paired else 1.0
            for column, product in enumerate(products):
                place = sums + (index * TOKENS + column * LANES)
                store(place, fma(product, scale, load(place)))

    return add


_add_narrow, _add_wide, _add_narrow_pairs, _add_wide_pairs = (_adder(n, p) for p in (False, True) for n in (1, 2))


@inline
def _decode_row(band: Band, weight: Quantized, index: int, left: int, width: int) -> None:
    codes, target = codes_row(weight, 0, band.top + index, left), band.panel + index * PANEL_PITCH
    if band.paired:
        whole = width & -PAIR_STEP if is_dense(codes) else 0
        _decode_pairs(target, codes, whole)
        if whole < width:
            _decode(band.stage, skip(codes, whole), width - whole)
            narrow(Row(address_of(target) + 2 * whole, BFLOAT16, 2), band.stage, (width - whole + 1) & -2)
    elif given(weight.scales):
        _decode(band.stage, codes, width)
        scales = band.scales + (index * band.blocks + blocks_across(weight, left, width)[0])
        apply_scales(target, band.stage, scales, weight.columns, left, width)
    else:
        _decode(target, codes, width)


@primitive
def _decode_pairs(target: Floats, codes: Row, count: int) -> None:
    for load_two in switch(codes.kind, PAIR_LOADERS if HAS_PAIRS else {}):
        for at in loop(0, count, PAIR_STEP):
            write(target + (at >> 1), load_two(codes.address, at))
