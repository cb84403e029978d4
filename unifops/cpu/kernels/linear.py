"""`x @ weight.T` for a weight that stays as narrow as it is stored: FP8 codes with their scales, or floats.

A few tokens are bound by memory, and take dot products straight from the weight. More repay decoding a panel of it.
A register tile then has tokens in its lanes and broadcasts the panel, so only `x` and the result are ever transposed.
"""

from typing import NamedTuple

from unifops.cpu.kernels.columns import densified, is_transposed
from unifops.cpu.kernels.fp8 import Quantized, codes_row, read_scales, with_codes
from unifops.cpu.kernels.linear_products import (
    DEPTH,
    MOST_DOTTED,
    PANEL_PITCH,
    TOKENS,
    Band,
    dot_step,
    multiply_few,
    multiply_panel,
)
from unifops.cpu.kernels.native import Floats, routine
from unifops.cpu.kernels.pairs import HAS_PAIRS, PAIR_LOADERS, stage_words
from unifops.cpu.kernels.simd import load, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, shared_scratch, tasks, thread_count
from unifops.cpu.kernels.tensors import (
    BFLOAT16,
    Tensor,
    address_of,
    fill_zeros,
    given,
    is_dense,
    item_size,
    narrow,
    prefetch,
    row,
    skip,
    widen,
)
from unifops.cpu.kernels.tile import transpose
from unifops.cpu.target import LANES

_OUTPUTS = 48  # per task: whole tiles and whole vectors
_OUTPUTS_OF_FEW = 32  # within one block of the usual scales
_PAIRED_KINDS = tuple(PAIR_LOADERS)


class Tokens(NamedTuple):
    """Rows `first .. first + count` of `x` and of the result."""

    first: int
    count: int  # type: ignore[assignment]


@kernel
def linear(worker: Worker, x: Tensor, weight: Quantized, bias: Tensor, out: Tensor, tokens: Tokens) -> None:
    _, outputs, inputs, _ = weight.codes.shape
    edges = inputs if weight.columns == inputs else inputs | weight.columns
    paired = HAS_PAIRS and x.kind == BFLOAT16 and weight.kind in _PAIRED_KINDS
    paired = paired and (weight.columns == inputs or weight.columns % LANES == 0)
    few = tokens.count <= MOST_DOTTED and is_dense(codes_row(weight, 0, 0, 0)) and edges % dot_step(False) == 0
    few = few and item_size(weight.codes) <= 4
    if few and paired and edges % dot_step(True):
        few = tokens.count <= MOST_DOTTED // 3
        paired = not few
    few = few and (paired or tokens.count <= MOST_DOTTED // 3)

    # With many tokens, a taller band reads `x` less often.
    height = 2 * _OUTPUTS if tokens.count > 4 * TOKENS and outputs >= 8 * _OUTPUTS * thread_count(worker) else _OUTPUTS
    height = _OUTPUTS_OF_FEW if few else height
    words, room = ceil_to(ceil_div(inputs, 1 + paired), LANES), ceil_to(tokens.count, 4 if few else TOKENS)
    blocks = ceil_to(ceil_div(inputs, weight.columns), LANES)
    packed, stage = shared_scratch(worker, room * words), scratch(worker, 0 if few else LANES * DEPTH)
    sums, scales, offsets = scratch(worker, room * height), scratch(worker, height * blocks), scratch(worker, height)
    panel = scratch(worker, 0 if few else height * PANEL_PITCH)
    turned = scratch(worker, height * 2 * DEPTH if is_transposed(weight.codes) else 0)

    panels = ceil_div(words, DEPTH)
    for task in tasks(worker, tokens.count if few else ceil_div(tokens.count, LANES) * panels):
        if few:
            stage_words(packed + task * words, row(x, tokens.first + task), inputs, paired)
        else:
            _pack(packed, words, stage, x, tokens, task // panels * LANES, task % panels * DEPTH, paired)

    for task in tasks(worker, ceil_div(outputs, height)):
        top = task * height
        count = min(height, outputs - top)
        shared = top // weight.rows == (top + count - 1) // weight.rows
        band = Band(top, count, height, paired, sums, scales, 0 if shared else blocks, panel, stage)
        for index in range(1 if shared else count):
            if given(weight.scales):
                block_row = row(weight.scales, 0, (top + index) // weight.rows)
                read_scales(scales + index * blocks, block_row, 0, ceil_div(inputs, weight.columns))
            else:
                scales[index * blocks] = 1
        fill_zeros(address_of(offsets), 4 * height)
        widen(offsets, skip(row(bias), top), band.count)
        if few:
            multiply_few(band, packed, words, tokens.count, weight)
            _write(out, tokens, sums, band, offsets)
            continue

        fill_zeros(address_of(sums), 4 * room * height)
        for left in range(0, inputs, DEPTH << paired):
            width = min(DEPTH << paired, inputs - left)
            source = with_codes(weight, densified(weight.codes, 0, top, band.count, left, width, turned))
            multiply_panel(band, packed, words, tokens.count, source, left, width)
        for first in range(0, tokens.count, LANES):
            tile = sums + (first // TOKENS * height * TOKENS + first % TOKENS)
            for at in range(0, band.count, LANES):
                transpose(stage + at, height, tile + at * TOKENS, TOKENS)
            _write(out, Tokens(tokens.first + first, min(LANES, tokens.count - first)), stage, band, offsets)


@routine
def _pack(
    packed: Floats, words: int, stage: Floats, x: Tensor, tokens: Tokens, first: int, word: int, paired: bool
) -> None:
    """Lay out a vector of tokens for one panel, in `(tiles, words, TOKENS)`."""
    left = word << paired
    for lane in range(min(LANES, tokens.count - first)):
        source = skip(row(x, tokens.first + first + lane), left)
        stage_words(stage + lane * DEPTH, source, min(DEPTH << paired, x.shape[1] - left), paired)
    target = packed + ((first // TOKENS * words + word) * TOKENS + first % TOKENS)
    for at in range(0, min(DEPTH, words - word), LANES):
        transpose(target + at * TOKENS, TOKENS, stage + at, DEPTH)


@routine
def _write(out: Tensor, tokens: Tokens, results: Floats, band: Band, offsets: Floats) -> None:
    for token in range(tokens.count):
        prefetch(skip(row(out, tokens.first + token + LANES), band.top), band.count)
        values = results + token * band.height
        for at in range(0, band.count, LANES):
            store(values + at, load(values + at) + load(offsets + at))
        narrow(skip(row(out, tokens.first + token), band.top), values, band.count)
