"""`x @ dequantized.T`, without ever holding the dequantized weight.

A few tokens are bound by memory, and take dot products straight from the codes. More repay decoding a panel of the
weight for a register tile. Codes are exact in bfloat16, so a bfloat16 `x` can use the processor's pair products.
"""

from typing import NamedTuple

from unifops.cpu.kernels.codecs import codecs
from unifops.cpu.kernels.fp8 import Quantized, apply_scales, blocks_across, codes_row, decode, read_scales
from unifops.cpu.kernels.native import (
    F32,
    I16,
    I64,
    Floats,
    Variable,
    constant,
    loop,
    primitive,
    read,
    routine,
    shuffle,
    switch,
    write,
)
from unifops.cpu.kernels.simd import fma, lane_sum, load, minimum, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, shared_scratch, tasks
from unifops.cpu.kernels.tensors import (
    BFLOAT16,
    Row,
    Tensor,
    address_of,
    copy_row,
    fill_zeros,
    is_dense,
    narrow,
    prefetch,
    prefetch_line,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import (
    HAS_PAIR_PRODUCT,
    TILE_COLUMNS,
    TILE_ROWS,
    add_tile,
    pair_product,
    prefetch_tile,
    product,
    transpose,
)
from unifops.cpu.target import LANES
from unifops.float8 import FORMATS

_FEW_TOKENS = 4
_OUTPUTS = 64  # per task
_DEPTH = 128  # inputs per panel
_PANEL_PITCH = _OUTPUTS if TILE_COLUMNS == _OUTPUTS else _OUTPUTS + 16  # spreads a narrow tile over the cache's sets
_DOT_ROWS = 4
_DOT_STEP = 2 * LANES
_FORMATS = codecs(*(each.dtype for each in FORMATS.values()))


class Space(NamedTuple):
    """One thread's scratch. `sums` is `(tokens, _OUTPUTS)`, and `scales` has a row of `blocks` for each output."""

    sums: Floats
    scales: Floats
    blocks: int
    decoded: Floats
    rows: Floats
    panel: Floats
    factors: Floats


@kernel
def linear(worker: Worker, x: Tensor, weight: Quantized, bias: Tensor, out: Tensor, first: int, tokens: int) -> None:
    _, outputs, inputs, _ = weight.codes.shape
    aligned = (weight.columns % _DOT_STEP == 0 or weight.columns == inputs) and inputs % _DOT_STEP == 0
    aligned = aligned and is_dense(codes_row(weight, 0, 0, 0))
    paired = HAS_PAIR_PRODUCT and x.kind == BFLOAT16 and aligned and tokens > _FEW_TOKENS // 2
    few = tokens <= _FEW_TOKENS and aligned and not paired

    # x is laid out once for all threads: as `(panels, height, words)`, or with few tokens as one panel.
    depth = max(inputs, 1) if few else _DEPTH
    height, words = tokens if few else ceil_div(tokens, TILE_ROWS) * TILE_ROWS, depth // 2 if paired else depth
    packed = shared_scratch(worker, ceil_div(inputs, depth) * height * words)
    blocks, room = ceil_to(ceil_div(inputs, weight.columns), LANES), 0 if few else _DEPTH
    space = Space(
        scratch(worker, height * _OUTPUTS),
        scratch(worker, _OUTPUTS * blocks),
        blocks,
        scratch(worker, room),
        scratch(worker, room * LANES),
        scratch(worker, room * _PANEL_PITCH),
        scratch(worker, _OUTPUTS),
    )
    for token in tasks(worker, tokens):
        for left in range(0, inputs, depth):
            target, source = packed + (left // depth * height + token) * words, skip(row(x, first + token), left)
            if paired:
                copy_row(Row(address_of(target), BFLOAT16, 2), source, min(depth, inputs - left))
            else:
                widen(target, source, min(depth, inputs - left))

    for task in tasks(worker, ceil_div(outputs, _OUTPUTS)):
        top = task * _OUTPUTS
        count = min(_OUTPUTS, outputs - top)
        for index in range(count):
            scales = row(weight.scales, 0, (top + index) // weight.rows)
            read_scales(space.scales + index * blocks, scales, 0, ceil_div(inputs, weight.columns))
        if few:
            _multiply_few(space, packed, tokens, weight, top, count)
        else:
            fill_zeros(address_of(space.sums), 4 * height * _OUTPUTS)
            for left in range(0, inputs, _DEPTH):
                width = min(_DEPTH, inputs - left)
                _decode_panel(space, weight, top, count, left, width, paired)
                _multiply_panel(
                    space, packed + left // _DEPTH * height * words, height, weight.columns, left, width, paired
                )

        fill_zeros(address_of(space.factors), 4 * _OUTPUTS)
        widen(space.factors, skip(row(bias), top), count)
        for token in range(tokens):
            sums = space.sums + token * _OUTPUTS
            for at in range(0, count, LANES):
                store(sums + at, load(sums + at) + load(space.factors + at))
            narrow(skip(row(out, first + token), top), sums, count)


@routine
def _multiply_few(space: Space, x: Floats, tokens: int, weight: Quantized, top: int, count: int) -> None:
    inputs = weight.codes.shape[2]
    for index in range(0, count, _DOT_ROWS):
        for token in range(tokens):
            _dot(space, x + token * inputs, token, weight, top, index, count)


@primitive
def _dot(space: Space, x: Floats, token: int, weight: Quantized, top: int, first: int, count: int) -> None:
    """One token against `_DOT_ROWS` rows of codes, of which any past `count` repeat the last."""
    inputs, ahead = weight.codes.shape[2], _DOT_ROWS * row(weight.codes, 0).step
    indices = [minimum(first + offset, count - 1) for offset in range(_DOT_ROWS)]
    addresses = [codes_row(weight, 0, top + index, 0).address for index in indices]
    for codec in switch(weight.kind, _FORMATS):
        totals, block = [Variable(constant(0.0, F32, LANES)) for _ in indices], Variable(constant(0, I64))
        for left in loop(0, inputs, weight.columns):
            sums = [Variable(constant(0.0, F32, _DOT_STEP)) for _ in indices]
            for at in loop(left, minimum(left + weight.columns, inputs), _DOT_STEP):
                values = read(x + at, F32, _DOT_STEP)
                for total, address in zip(sums, addresses, strict=True):
                    prefetch_line(address + at + ahead)
                    total.set(fma(codec.decode(read(address + at, codec.element, _DOT_STEP)), values, total.get()))
            for total, part, index in zip(totals, sums, indices, strict=True):
                scale = read(space.scales + (index * space.blocks + block.get()), F32)
                halves = shuffle(part.get(), range(LANES)) + shuffle(part.get(), range(LANES, _DOT_STEP))
                total.set(fma(halves, scale, total.get()))
            block.set(block.get() + 1)
        for total, index in zip(totals, indices, strict=True):
            write(space.sums + (token * _OUTPUTS + index), lane_sum(total.get()) * codec.gain)


@routine
def _decode_panel(space: Space, weight: Quantized, top: int, count: int, left: int, width: int, paired: bool) -> None:
    """Lay out `width` inputs of `count` outputs, transposed. Pairs are left unscaled, to stay exact."""
    block, _ = blocks_across(weight, left, width)
    for first in range(0, count, LANES):
        for index in range(first, min(first + LANES, count)):
            codes, target = codes_row(weight, 0, top + index, left), space.rows + (index - first) * _DEPTH
            prefetch(skip(codes, 2 * _DEPTH), _DEPTH)
            if paired:
                _decode_pairs(target, codes, width)
            else:
                decode(space.decoded, codes, width)
                apply_scales(
                    target, space.decoded, space.scales + (index * space.blocks + block), weight.columns, left, width
                )
        for at in range(0, width // 2 if paired else width, LANES):
            transpose(space.panel + (at * _PANEL_PITCH + first), _PANEL_PITCH, space.rows + at, _DEPTH)


@primitive
def _decode_pairs(target: Floats, codes: Row, width: int) -> None:
    for codec in switch(codes.kind, _FORMATS):
        for at in loop(0, width, 2 * LANES):
            values = codec.load(codes.address + at, 2 * LANES)
            write(target + (at >> 1), shuffle(values.view(I16), range(1, 4 * LANES, 2)))


@routine
def _multiply_panel(space: Space, x: Floats, height: int, columns: int, left: int, width: int, paired: bool) -> None:
    if not paired:
        for top in range(0, height, TILE_ROWS):
            for at in range(0, _OUTPUTS, TILE_COLUMNS):
                sums = product(x + top * _DEPTH, _DEPTH, space.panel + at, _PANEL_PITCH, width)
                add_tile(space.sums + (top * _OUTPUTS + at), _OUTPUTS, sums, None)
        return
    start, words = 0, _DEPTH // 2
    while HAS_PAIR_PRODUCT and start < width:
        block = (left + start) // columns
        stop = min((block + 1) * columns - left, width)
        for index in range(_OUTPUTS):
            space.factors[index] = space.scales[index * space.blocks + block]
        for top in range(0, height, TILE_ROWS):
            panel = space.panel + start // 2 * _PANEL_PITCH
            prefetch_tile(space.sums + top * _OUTPUTS, _OUTPUTS)
            sums = pair_product(x + (top * words + start // 2), words, panel, _PANEL_PITCH, (stop - start) // 2)
            add_tile(space.sums + top * _OUTPUTS, _OUTPUTS, sums, space.factors)
        start = stop
