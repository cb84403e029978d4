"""The delta rule's gradients within each chunk, once the sweeps have left the states and their cotangents.

In the terms of `delta_chunks`, with y the cotangent of the writes and dv = beta y:

    d beta_i = y_i . e_i        dA_ij = -dv_i . u_j      dP_ij = dout_i . u_j
    d(k D) = -dv S^T            d(q D) = dout S^T        d(k E) = u dS'^T

A decay's gradient comes from running the products of decays backwards, with no division, so it is right at 0 too.
No program adds to what another wrote, so every run gives the same bits.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.delta_products import (
    block_decays,
    in_corner,
    other_half,
    pair_decays,
    pairs,
    product,
    second_half,
)
from unifops.cuda.kernels.delta_scratch import (
    BETAS,
    KEY_NORMS,
    QUERY_NORMS,
    entries,
    factors_at,
    factors_of,
    key_lines,
    square_at,
    state_at,
    value_lines,
)
from unifops.cuda.kernels.delta_tokens import (
    Rows,
    chunk_at,
    gate_places,
    key_places,
    load_decays,
    norm_factor,
    own_chunk,
    rows_at,
    stored,
    value_places,
)
from unifops.cuda.kernels.language import at, helper, load, store


@triton.jit
def of_pairs(inputs, chunks, trail, d_out, d_beta, plan: tl.constexpr):
    """dA and dP, in the memory of M and P, which are no longer needed."""
    slot = tl.program_id(0)
    head, first = own_chunk(inputs.tokens, slot, plan)
    if first >= head.length:
        return
    rows, (i, j) = chunk_at(head, first, plan), pairs(plan.chunk)
    d_overlaps, d_reads = tl.zeros((plan.chunk, plan.chunk), tl.float32), tl.zeros((plan.chunk, plan.chunk), tl.float32)
    d_betas = tl.zeros((plan.chunk, 1), tl.float32)
    for block in range(plan.blocks):
        columns = block * plan.columns + tl.arange(0, plan.columns)[None, :]
        errors = tl.load(value_lines(trail.errors, slot, columns, plan))
        d_writes = tl.load(value_lines(trail.d_writes, slot, columns, plan))
        d_betas += tl.sum(d_writes * errors, 1, keep_dims=True)
        d_overlaps = product(d_writes, tl.trans(errors), plan.pieces, d_overlaps)
        d_reads = product(stored(*value_places(d_out, rows, columns, plan)), tl.trans(errors), plan.pieces, d_reads)
    store(at(d_beta, rows.row, rows.times, rows.head), d_betas, rows.real)
    betas = factors_of(chunks, slot, BETAS, plan)
    tl.store(square_at(chunks.solved, slot, plan), tl.where(i > j, -d_overlaps * betas * tl.trans(betas), 0))
    tl.store(square_at(chunks.reads, slot, plan), tl.where(i >= j, d_reads * tl.trans(betas), 0))


@helper
def _of_between(inputs, chunks, slot, rows, plan: tl.constexpr):
    """The cotangent of D_ij."""
    overlaps, reads = tl.zeros((plan.chunk, plan.chunk), tl.float32), tl.zeros((plan.chunk, plan.chunk), tl.float32)
    for channel in range(0, plan.channels, plan.slab):
        channels = channel + tl.arange(0, plan.slab)[None, :]
        q, k = stored(*key_places(inputs.q, rows, channels, plan)), stored(*key_places(inputs.k, rows, channels, plan))
        overlaps, reads = product(k, tl.trans(k), plan.pieces, overlaps), product(q, tl.trans(k), plan.pieces, reads)
    key_norms = factors_of(chunks, slot, KEY_NORMS, plan)
    overlaps *= tl.load(square_at(chunks.solved, slot, plan)) * key_norms
    reads *= tl.load(square_at(chunks.reads, slot, plan)) * factors_of(chunks, slot, QUERY_NORMS, plan)
    return (overlaps + reads) * tl.trans(key_norms)


@triton.jit
def of_pair_decays(inputs, chunks, d_decays, plan: tl.constexpr):
    """Takes one decay per head out of dA and dP. The derivative of D_ij in decay t is D_it D_(t-1)j."""
    slot = tl.program_id(0)
    head, first = own_chunk(inputs.tokens, slot, plan)
    if first >= head.length:
        return
    rows, (i, j) = chunk_at(head, first, plan), pairs(plan.chunk)
    if d_decays is not None:
        d_between = _of_between(inputs, chunks, slot, rows, plan)
    between = pair_decays(load_decays(inputs, rows, None, plan))
    if d_decays is not None:
        before = tl.where(i > j, tl.gather(between, tl.broadcast_to(tl.maximum(i - 1, 0), between.shape), 0), 0)
        through = product(d_between, tl.trans(before), plan.pieces)
        tl.store(factors_at(d_decays, slot, plan.channels // plan.slab, plan), tl.sum(through * between, 0)[:, None])
    overlaps, reads = square_at(chunks.solved, slot, plan), square_at(chunks.reads, slot, plan)
    d_overlaps, d_reads = tl.load(overlaps) * between, tl.load(reads) * between
    tl.debug_barrier()  # other threads may have been loading the same entries
    tl.store(overlaps, d_overlaps)
    tl.store(reads, d_reads)


@helper
def _through_states(chunks, trail, d_out, rows, slot, channels, plan: tl.constexpr):
    """The cotangents of k D, q D and k E, and as a row, that of the whole chunk's decay."""
    d_recallers = tl.zeros((plan.chunk, plan.slab), tl.float32)
    d_readers, d_writers, d_whole = d_recallers, d_recallers, tl.zeros((1, plan.slab), tl.float32)
    for block in range(plan.blocks):
        columns = block * plan.columns + tl.arange(0, plan.columns)
        state = tl.load(state_at(trail.states, slot, channels, columns[:, None], plan))
        d_state = tl.load(state_at(trail.d_states, slot, channels, columns[:, None], plan))
        d_whole += tl.sum(state * d_state, 0, keep_dims=True)
        d_writes = tl.load(value_lines(trail.d_writes, slot, columns[None, :], plan))
        d_recallers = product(d_writes, state, plan.pieces, d_recallers)
        d_readers = product(stored(*value_places(d_out, rows, columns[None, :], plan)), state, plan.pieces, d_readers)
        errors = tl.load(value_lines(trail.errors, slot, columns[None, :], plan))
        d_writers = product(errors, d_state, plan.pieces, d_writers)
    betas = factors_of(chunks, slot, BETAS, plan)
    return -betas * d_recallers, d_readers, betas * d_writers, d_whole


@helper
def _through_pairs(chunks, slot, q, k, kept, plan: tl.constexpr):
    """What q and k get from the `kept` entries of dA and dP, if those are of plain dot products."""
    d_overlaps = tl.where(kept, tl.load(square_at(chunks.solved, slot, plan)), 0)
    d_k = product(d_overlaps + tl.trans(d_overlaps), k, plan.pieces)
    d_reads = tl.where(kept, tl.load(square_at(chunks.reads, slot, plan)), 0)
    return product(d_reads, k, plan.pieces), product(tl.trans(d_reads), q, plan.pieces, d_k)


@helper
def _halved(d_since, d_until, d_whole, since, until, whole, span):
    """The cotangents of what `doubled` was given, from those of its results."""
    other, second = other_half(whole, span), second_half(whole, span)
    d_other = d_whole * whole + tl.where(second, d_since * since, d_until * until)
    d_whole = d_whole * other + other_half(d_other, span)
    return tl.where(second, d_since * other, d_since), tl.where(second, d_until, d_until * other), d_whole


@helper
def _per_decay(x, plan: tl.constexpr):
    return x if plan.per_channel else tl.sum(x, 1, keep_dims=True)


@triton.jit
def of_keys(inputs, chunks, trail, d_out, shares, d_gate, plan: tl.constexpr):
    """What a slab of channels of the normalised q and k gets from one value head, and what it gives the gate."""
    slabs: tl.constexpr = plan.channels // plan.slab
    slot, slab = tl.program_id(0) // slabs, tl.program_id(0) % slabs
    head, first = own_chunk(inputs.tokens, slot, plan)
    if first >= head.length:
        return
    rows, (i, j) = chunk_at(head, first, plan), pairs(plan.chunk)
    channels = slab * plan.slab + tl.arange(0, plan.slab)[None, :]
    d_recallers, d_readers, d_writers, d_whole = _through_states(chunks, trail, d_out, rows, slot, channels, plan)
    q = load(*key_places(inputs.q, rows, channels, plan)) * factors_of(chunks, slot, QUERY_NORMS, plan)
    k = load(*key_places(inputs.k, rows, channels, plan)) * factors_of(chunks, slot, KEY_NORMS, plan)
    decays = load_decays(inputs, rows, channels, plan)
    since, until, whole = block_decays(decays, plan.levels)
    d_q, d_k = d_readers * since, d_recallers * since + d_writers * until
    d_since, d_until = _per_decay(d_readers * q + d_recallers * k, plan), _per_decay(d_writers * k, plan)
    d_whole = tl.where(i == 0, _per_decay(d_whole, plan), 0)
    if plan.per_channel:
        d_own_read = tl.load(entries(chunks.reads, slot, i, i, plan.chunk))
        d_q, d_k = d_q + d_own_read * k, d_k + d_own_read * q
    else:
        more_q, more_k = _through_pairs(chunks, slot, q, k, True, plan)
        d_q, d_k = d_q + more_q, d_k + more_k

    for undone in tl.range(plan.levels, disable_licm=True):
        span = plan.chunk // 2 >> undone
        since, until, whole = block_decays(decays, plan.levels - 1 - undone)
        d_since, d_until, d_whole = _halved(d_since, d_until, d_whole, since, until, whole, span)
        if plan.per_channel:
            second, corner = second_half(decays, span), in_corner(i, j, span)
            to_middle = tl.where(second, since, until)
            more_q, more_k = _through_pairs(chunks, slot, q * to_middle, k * to_middle, corner, plan)
            d_q, d_k, d_to_middle = d_q + more_q * to_middle, d_k + more_k * to_middle, more_q * q + more_k * k
            d_since, d_until = d_since + tl.where(second, d_to_middle, 0), d_until + tl.where(second, 0, d_to_middle)
    tl.store(key_lines(shares.q, slot, channels, plan), d_q)
    tl.store(key_lines(shares.k, slot, channels, plan), d_k)
    if shares.decays is not None:
        tl.store(factors_at(shares.decays, slot, slab, plan), d_since + d_whole)
    elif d_gate is not None:
        _store_gate_gradient(d_gate, d_since + d_whole, decays, rows, channels, plan)


@helper
def _store_gate_gradient(d_gate, d_decays, decays, rows, channels, plan: tl.constexpr):
    pointers, real = gate_places(d_gate, rows, channels, plan)
    store(pointers, d_decays * decays if plan.gate_is_log else d_decays, real)


@helper
def _store_key_gradient(gradient, given, shares, factor, slot, lines, rows, plan: tl.constexpr):
    """Add up a group of value heads, from that of `rows` on, and go back through the norm."""
    channels = tl.arange(0, plan.channels)[None, :]
    total = tl.zeros((lines.shape[0], plan.channels), tl.float32)
    for member in range(plan.group):
        total += tl.load(entries(shares, slot + member, lines, channels, plan.channels))
    if plan.qk_l2norm:
        x = load(*key_places(given, rows, channels, plan))
        norms = norm_factor(tl.sum(x * x, 1, keep_dims=True), plan)
        x *= norms
        total = (total - x * tl.sum(x * total, 1, keep_dims=True)) * norms
    pointers, real = key_places(gradient, rows, channels, plan)
    store(pointers, total * factor, real)


@triton.jit
def add_shares(inputs, shares, d_q, d_k, d_gate, plan: tl.constexpr):
    """A program has 16 of a chunk's tokens, and one key head."""
    slot, lines = tl.program_id(0) * plan.group, tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    head, first = own_chunk(inputs.tokens, slot, plan)
    if first >= head.length:
        return
    rows = rows_at(head, first + lines)
    _store_key_gradient(d_q, inputs.q, shares.q, inputs.scale, slot, lines, rows, plan)
    _store_key_gradient(d_k, inputs.k, shares.k, 1, slot, lines, rows, plan)
    if shares.decays is not None:
        for member in range(plan.group):
            own, d_decays = Rows(rows.row, rows.times, rows.real, rows.head + member), 0.0
            for share in tl.static_range(plan.channels // plan.slab + 1):
                d_decays += tl.load(entries(shares.decays, slot + member, share, lines, plan.chunk))
            _store_gate_gradient(d_gate, d_decays, load_decays(inputs, own, None, plan), own, None, plan)
