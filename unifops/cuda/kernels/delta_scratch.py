"""Addresses in the arrays that the delta rule's kernels leave for each other.

Each has a `slot` for every chunk and head, which holds a dense matrix in whole tiles. Offsets within a slot are then
constants, and take neither masks nor registers.
"""

import triton.language as tl

from unifops.cuda.kernels.language import at, helper

# The lines of `Chunks.factors`. The last three also hold the norms, and the decays if those are per head.
BETAS, KEY_NORMS, QUERY_NORMS, RECALL, READ, WRITE = map(tl.constexpr, range(6))


@helper
def entries(array, slot, rows, columns, width):
    return at(array, slot) + (rows * width + columns)


@helper
def lines(array, slot, columns, width, plan: tl.constexpr):
    """Of a matrix with a line for each of the chunk's tokens."""
    return entries(array, slot, tl.arange(0, plan.chunk)[:, None], columns, width)


@helper
def square_at(array, slot, plan: tl.constexpr):
    return lines(array, slot, tl.arange(0, plan.chunk)[None, :], plan.chunk, plan)


@helper
def key_lines(array, slot, channels, plan: tl.constexpr):
    return lines(array, slot, channels, plan.channels, plan)


@helper
def value_lines(array, slot, columns, plan: tl.constexpr):
    return lines(array, slot, columns, plan.blocks * plan.columns, plan)


@helper
def state_at(array, slot, channels, columns, plan: tl.constexpr):
    return entries(array, slot, channels, columns, plan.blocks * plan.columns)


@helper
def factors_at(array, slot, line, plan: tl.constexpr):
    """One number for each of the chunk's tokens, as a column."""
    return lines(array, slot, line * plan.chunk, 1, plan)


@helper
def factors_of(chunks, slot, line, plan: tl.constexpr):
    return tl.load(factors_at(chunks.factors, slot, line, plan))
