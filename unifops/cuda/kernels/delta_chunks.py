"""The part of the delta rule that needs no state, for all chunks at once.

Let D_i be the product of the decays from a chunk's start up to token i, D_ij that from after token j, and E_j that
from after j to the chunk's end. Token i writes u_i = beta_i e_i. With S the state at the chunk's start:

    r_i   = v_i - (k_i D_i) S
    e_i   = r_i - sum over j < i of A_ij u_j,            A_ij = k_i D_ij . k_j
    out_i = (q_i D_i) S + sum over j <= i of P_ij u_j,   P_ij = q_i D_ij . k_j
    S'    = D_last S + sum over j of outer(k_j E_j, u_j)

The triangular system is solved by e = r - M (beta r), for M = A (I + beta A)^-1. This kernel leaves M and P.

One decay per head comes out of the dot products, as do the norms, so 16-bit keys reach the tensor cores as they are.
With a decay per channel, D_ij is split where i and j first fall into different halves of a block. The corners of
all blocks of one size are then one matrix product.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.delta_products import (
    ALL_PIECES,
    doubled,
    in_corner,
    pair_decays,
    pairs,
    pieces_of,
    product,
    second_half,
)
from unifops.cuda.kernels.delta_scratch import BETAS, factors_at, factors_of, key_lines, square_at
from unifops.cuda.kernels.delta_tokens import (
    chunk_at,
    key_places,
    load_betas,
    load_decays,
    norm_factor,
    own_chunk,
    stored,
)
from unifops.cuda.kernels.language import at, helper, operand, widen

_BLOCK = tl.constexpr(16)


@helper
def _squares(x):
    return tl.sum(widen(x) * widen(x), 1, keep_dims=True)


@helper
def _store_pieces(array, slot, channels, pieces, plan: tl.constexpr):
    for index in tl.static_range(len(pieces)):
        places = key_lines(array, slot, index * plan.chunk * plan.channels + channels, plan)
        tl.store(places, operand(pieces[index], tl.bfloat16))


@helper
def _add_decayed(overlaps, reads, q, k, decays, chunks, slot, channels, plan: tl.constexpr):
    """Add some channels, each with its own decays, and leave their decayed keys and queries for the sweep."""
    i, j = pairs(plan.chunk)
    reads += tl.where(i == j, tl.sum(q * k, 1, keep_dims=True), 0)
    since, until, whole = decays, tl.full(decays.shape, 1, tl.float32), decays
    for level in range(plan.levels):
        span = 1 << level
        to_middle = tl.where(second_half(decays, span), since, until)
        keys, corner = k * to_middle, in_corner(i, j, span)
        overlaps += tl.where(corner, product(keys, tl.trans(keys), ALL_PIECES), 0)
        reads += tl.where(corner, product(q * to_middle, tl.trans(keys), ALL_PIECES), 0)
        since, until, whole = doubled(since, until, whole, span)
    _store_pieces(chunks.recallers, slot, channels, pieces_of(k * since, plan.pieces), plan)
    _store_pieces(chunks.readers, slot, channels, pieces_of(q * since, plan.pieces), plan)
    _store_pieces(chunks.writers, slot, channels, pieces_of(k * until, ALL_PIECES), plan)
    tl.store(at(chunks.decays, slot, channels + 0 * i), whole, i == 0)
    return overlaps, reads


@helper
def _join_halves(solved, overlaps, row_betas, column_betas, i, j, span):
    """M for blocks of `2 * span`, by forward substitution. Repeated squaring loses every digit when keys repeat."""
    corner = tl.where(in_corner(i, j, span), overlaps, 0)
    corner -= product(corner, row_betas * solved, ALL_PIECES)
    return solved + corner - product(solved * column_betas, corner, ALL_PIECES)


@helper
def _solve(overlaps, betas, plan: tl.constexpr):
    """M. The smallest blocks that tensor cores take are solved as a batch, apart from the zeros around them."""
    count: tl.constexpr = plan.chunk // _BLOCK
    diagonal = tl.arange(0, count)[:, None, None, None] == tl.arange(0, count)[None, None, :, None]
    blocks = tl.sum(tl.where(diagonal, tl.reshape(overlaps, (count, _BLOCK, count, _BLOCK)), 0), 2)
    row_betas, column_betas = tl.reshape(betas, (count, _BLOCK, 1)), tl.reshape(betas, (count, 1, _BLOCK))
    i, j = tl.arange(0, _BLOCK)[None, :, None], tl.arange(0, _BLOCK)[None, None, :]
    small = tl.where(in_corner(i, j, 1), blocks, 0)
    for level in range(1, 4):
        small = _join_halves(small, blocks, row_betas, column_betas, i, j, 1 << level)

    solved = tl.reshape(tl.where(diagonal, small[:, :, None, :], 0), overlaps.shape)
    rows, columns = pairs(plan.chunk)
    for level in range(4, plan.levels):
        solved = _join_halves(solved, overlaps, betas, tl.trans(betas), rows, columns, 1 << level)
    return solved


@helper
def _store_square(array, transposed, slot, square, plan: tl.constexpr):
    """A sweep that transposed float32 itself would fetch it a number at a time."""
    tl.store(square_at(array, slot, plan), square)
    if transposed is not None:
        tl.store(square_at(transposed, slot, plan), tl.trans(square))


@triton.jit
def prepare(inputs, chunks, plan: tl.constexpr):
    slot = tl.program_id(0)
    head, first = own_chunk(inputs.tokens, slot, plan)
    if first >= head.length:
        return
    rows = chunk_at(head, first, plan)
    overlaps, reads = tl.zeros((plan.chunk, plan.chunk), tl.float32), tl.zeros((plan.chunk, plan.chunk), tl.float32)
    key_squares, query_squares = tl.zeros((plan.chunk, 1), tl.float32), tl.zeros((plan.chunk, 1), tl.float32)
    for channel in range(0, plan.channels, plan.slab):
        channels = channel + tl.arange(0, plan.slab)[None, :]
        q, k = stored(*key_places(inputs.q, rows, channels, plan)), stored(*key_places(inputs.k, rows, channels, plan))
        key_squares, query_squares = key_squares + _squares(k), query_squares + _squares(q)
        if plan.per_channel:
            own = load_decays(inputs, rows, channels, plan)
            overlaps, reads = _add_decayed(overlaps, reads, widen(q), widen(k), own, chunks, slot, channels, plan)
        else:
            overlaps = product(k, tl.trans(k), ALL_PIECES, overlaps)
            reads = product(q, tl.trans(k), ALL_PIECES, reads)
            if chunks.readers is not None:
                _store_pieces(chunks.recallers, slot, channels, pieces_of(k, plan.pieces), plan)
                _store_pieces(chunks.readers, slot, channels, pieces_of(q, plan.pieces), plan)

    key_norms, query_norms = norm_factor(key_squares, plan), norm_factor(query_squares, plan) * inputs.scale
    if plan.per_channel:
        between, since, until = tl.trans(key_norms), 1, 1
    else:
        decays, (i, _) = load_decays(inputs, rows, None, plan), pairs(plan.chunk)
        between, since = pair_decays(decays), tl.cumprod(decays, 0)
        until = tl.sum(tl.where(i == plan.chunk - 1, between, 0), 0)[:, None]
        tl.store(at(chunks.decays, slot, 0 * i), since, i == plan.chunk - 1)
        between *= tl.trans(key_norms)
    factors = (
        load_betas(inputs, rows),
        key_norms,
        query_norms,
        key_norms * since,
        query_norms * since,
        key_norms * until,
    )
    for line in tl.static_range(len(factors)):
        tl.store(factors_at(chunks.factors, slot, line, plan), factors[line])
    _store_square(chunks.reads, chunks.reads_back, slot, reads * between * query_norms, plan)
    tl.debug_barrier()
    betas = factors_of(chunks, slot, BETAS, plan)  # Triton repeats a small load in each layout, and this one is cheap
    _store_square(chunks.solved, chunks.solved_back, slot, _solve(overlaps * between * key_norms, betas, plan), plan)
