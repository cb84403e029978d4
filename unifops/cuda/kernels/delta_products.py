"""Matrix products with float32's accuracy on the tensor cores, and products of decays.

A float32 number is the sum of three bfloat16 pieces, each 8 bits below the last, and bfloat16 has float32's range.
So a product of matrices is a sum of products of pieces, of which those too small to matter are left out.

Decays are only ever multiplied, never divided or taken through logarithms, so zero, negative and tiny ones are exact.
"""

import triton.language as tl

from unifops.cuda.kernels.language import INTERPRETED, dot, helper, narrow, widen

ALL_PIECES = tl.constexpr(3)


@helper
def pieces_of(x, count: tl.constexpr):
    """Largest first. They are cut off as bits, since a GPU converts single numbers at an eighth of its speed.

    The interpreter gets the same values as float32, which spares it half its time.
    """
    if x.dtype == tl.bfloat16:
        return (x,)
    else:
        rest, pieces = widen(x), ()
        for _ in tl.static_range(min(count, 2) - 1 if x.dtype == tl.float16 else count - 1):
            bits = rest.to(tl.uint32, bitcast=True)
            if count < ALL_PIECES:  # some bits will be lost, so round
                bits += 0x8000
            piece = (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
            pieces += (piece if INTERPRETED else (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True),)
            rest -= piece
        pieces += (narrow(rest, tl.bfloat16),)
        return pieces


@helper
def times(left, b, count: tl.constexpr, total=None):
    """`product`, given its first factor's pieces. Tensor cores truncate their sums, so small terms go first."""
    right = pieces_of(b, count)
    for depth in tl.static_range(count - 1, -1, -1):
        for index in tl.static_range(depth + 1):
            if index < len(left) and depth - index < len(right):
                total = dot(left[index], right[depth - index], total, tl.float32 if INTERPRETED else tl.bfloat16)
    return total


@helper
def product(a, b, count: tl.constexpr, total=None):
    """`total + a @ b`, to the 8 bits of each of `count` pieces."""
    return times(pieces_of(a, count), b, count, total)


@helper
def pairs(size: tl.constexpr):
    """The row and the column of each entry of a square."""
    return tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]


@helper
def in_corner(i, j, span):
    """Whether i lies in the second half of a block of `2 * span` tokens, and j in its first."""
    return (i > j) & (i ^ j >= span) & (i ^ j < 2 * span)


@helper
def pair_decays(decays):
    """D_ij, the product of a column's rows after j and up to i, or 0 above the diagonal."""
    i, j = pairs(decays.shape[0])
    return tl.where(i >= j, tl.cumprod(tl.where(i > j, decays, 1), 0), 0)


@helper
def second_half(x, span):
    """Which rows lie in the second half of their block of `2 * span`."""
    return tl.arange(0, x.shape[0])[:, None] & span != 0


@helper
def other_half(x, span):
    """`x`, with the halves of each block of `2 * span` rows swapped."""
    return tl.gather(x, tl.broadcast_to(tl.arange(0, x.shape[0])[:, None] ^ span, x.shape), 0)


@helper
def doubled(since, until, whole, span):
    """`block_decays` for `2 * span`, from those for `span`."""
    other, second = other_half(whole, span), second_half(whole, span)
    return tl.where(second, since * other, since), tl.where(second, until, until * other), whole * other


@helper
def block_decays(decays, levels):
    """In blocks of `2 ** levels` rows: the products up to and with each row, after it, and of its whole block."""
    since, until, whole = decays, tl.full(decays.shape, 1, tl.float32), decays
    for level in range(levels):
        since, until, whole = doubled(since, until, whole, 1 << level)
    return since, until, whole
