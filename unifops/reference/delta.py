"""The gated delta rule in chunks.

Within a chunk that starts from state S, let u_i be what token i writes, and D_ij the product of the decays
after token j up to token i. With D_i the product from the chunk's start:

    u_i   = beta_i (v_i - (k_i D_i) S - sum over j < i of (k_i D_ij . k_j) u_j)
    out_i = (q_i D_i) S + sum over j <= i of (q_i D_ij . k_j) u_j

The first line is a triangular system. Decays are only ever multiplied (or their logarithms added, if given so),
never divided, so zero, negative and tiny ones are all exact.
"""

import math
import operator
from functools import partial

import numpy as np

from unifops.arguments import Delta
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, take
from unifops.reference.sequences import Chunks, Sequences, never_empty, typical_length

CHUNK = 64
L2_EPSILON = 1e-6
_LOG_OF_NOTHING = -1e30  # stands for -inf, which cannot be multiplied by zero


def gated_delta(arrays: Arrays, args: Delta) -> tuple[Array, Array]:
    if not args.tokens.sequences:
        out = arrays.zeros_from(args.v.shape, args.q, args.k, args.v, args.beta, args.gate)
        return arrays.narrow(out), initial_state(arrays, args)
    length, size = typical_length(args.tokens), CHUNK
    while size > 1 and size // 2 >= length:
        size //= 2
    if args.tokens.packed:
        for_one = partial(_in_chunks, arrays, args, 1)
    else:  # only for exactly one token, so that a graph's branch needs no loop
        for_one, length = partial(_one_each, arrays, args), abs(length - 1) + 1
    hopeful = arrays.call.traced and arrays.forward_only
    out, state = arrays.framework.by_size(length, for_one, partial(_in_chunks, arrays, args, size, hopeful=hopeful))
    if not hopeful or size == 1:
        return out, state

    def mended() -> Array:
        careful, _ = _in_chunks(arrays, args, size if args.tokens.packed else 1)  # packed, every chunk keeps a state
        return arrays.xp.where(arrays.xp.isfinite(arrays.widen(out)), out, careful)

    return arrays.unless_spoilt(lambda: out, mended), state


def _one_each(arrays: Arrays, args: Delta) -> tuple[Array, Array]:
    """For a time that is 1, even if its `Size` does not say so."""
    if args.tokens.time == 1:
        return _in_chunks(arrays, args, 1)
    q, k, v, beta, gate = (x if x is None else x[:, :1, ...] for x in args[:5])
    order = args.tokens.order
    tokens = args.tokens._replace(time=1, order=None if order is None else order[: args.tokens.batch])
    out, state = _in_chunks(arrays, args._replace(q=q, k=k, v=v, beta=beta, gate=gate, tokens=tokens), 1)
    return arrays.xp.broadcast_to(out, args.v.shape), state


def initial_state(arrays: Arrays, args: Delta) -> Array:
    (_, _, heads, value_dim), key_dim = args.v.shape, args.q.shape[3]
    return arrays.full((args.tokens.sequences, heads, key_dim, value_dim), 0) if args.state is None else args.state


def normalised(arrays: Arrays, x: Array) -> Array:
    return x / arrays.xp.sqrt(arrays.xp.sum(x * x, axis=-1, keepdims=True) + L2_EPSILON)


def _in_chunks(arrays: Arrays, args: Delta, size: int, *, hopeful: bool = False) -> tuple[Array, Array]:
    """`hopeful` suits a graph's runtime, which is quick at whole products and slow at the small steps that they save.

    They multiply by zero what they should skip, so a token that overflows spoils the earlier outputs of its chunk.
    """
    xp, tokens, state = arrays.xp, args.tokens, initial_state(arrays, args)
    (_, _, key_heads, key_dim), (_, _, heads, value_dim) = args.q.shape, args.v.shape
    sequences = Sequences(arrays, tokens)
    chunks = Chunks(sequences, size)

    def by_head(x: Array, fill: float = 0.0) -> Array:
        """`(chunks, rows, key_heads, heads per key head, size, channels)`."""
        x = chunks.split(arrays.widen(x if x.ndim == 4 else x[..., None]), fill)
        return xp.moveaxis(xp.reshape(x, (*x.shape[:3], key_heads, x.shape[3] // key_heads, x.shape[4])), 2, 4)

    # A padded token neither writes nor decays.
    q, k, v, beta = by_head(args.q), by_head(args.k), by_head(args.v), by_head(args.beta)
    by_logs = hopeful and size > 1 and (args.gate is None or (args.gate_is_log and args.gate.ndim == 3))
    if args.gate is None:
        decay = xp.zeros_like(beta) if by_logs else xp.ones_like(beta)
    elif by_logs:
        decay = by_head(args.gate)
        decay = xp.where(decay < _LOG_OF_NOTHING, _LOG_OF_NOTHING, decay)
    else:
        decay = xp.exp(by_head(args.gate)) if args.gate_is_log else by_head(args.gate, 1.0)
    if args.qk_l2norm:
        q, k = normalised(arrays, q), normalised(arrays, k)
    q = q * args.scale
    interactions = _interactions_by_logs if by_logs else _interactions
    inverse = _inverse_by_masks if hopeful else _unit_lower_inverse
    product = operator.matmul if hopeful else partial(_causal_product, arrays)

    def advance(state: Array, q: Array, k: Array, v: Array, beta: Array, decay: Array) -> tuple[Array, tuple[Array]]:
        if size == 1:
            return _one_token(arrays, state, q, k, v, beta, decay)
        overlaps, reads, since_start, until_end = interactions(arrays, q, k, decay)
        residuals = beta * (v - (k * since_start) @ state)
        writes = product(inverse(arrays, beta * overlaps), residuals)
        out = (q * since_start) @ state + product(reads, writes)
        return since_start[..., -1:, :].mT * state + (k * until_end).mT @ writes, (out,)

    initial = xp.reshape(state, (tokens.sequences, key_heads, heads // key_heads, key_dim, value_dim))
    inputs = q, k, v, beta, decay
    if tokens.packed:

        def advance_packed(state: Array, own: Array, opens: Array, *chunk: Array) -> tuple[Array, tuple[Array, ...]]:
            state, (out,) = advance(xp.where(opens, own[None, ...], state), *chunk)
            return state, (out, state[0, ...])

        initial = never_empty(arrays, initial)
        _, (out, states) = arrays.framework.scan(
            advance_packed, initial[:1, ...], (take(xp, initial, chunks.owner), chunks.opens, *inputs)
        )
        final = take(xp, states, chunks.closing)
    else:
        final, (out,) = arrays.framework.scan(advance, initial, inputs)

    final = xp.reshape(final, state.shape)
    out = xp.reshape(xp.moveaxis(out, 4, 2), (*out.shape[:2], chunks.size, heads, value_dim))
    return arrays.narrow(chunks.join(out)), sequences.unless_idle(final, state)


def _one_token(
    arrays: Arrays, state: Array, q: Array, k: Array, v: Array, beta: Array, decay: Array
) -> tuple[Array, tuple[Array]]:
    write = beta * (v - (k * decay) @ state)
    out = (q * decay) @ state + (q @ k.mT) * write
    return arrays.add_product(decay.mT * state, k.mT, write), (out,)


def _interactions(arrays: Arrays, q: Array, k: Array, decay: Array) -> tuple[Array, Array, Array, Array]:
    """The lower triangles `k_i D_ij . k_j` and `q_i D_ij . k_j`, and the decays since the start and until the end."""
    xp = arrays.xp
    if not decay.shape[-1] <= 1:  # or if that is unknown
        both, since_start, until_end = _decayed_products(arrays, xp.stack((k, q)), k, decay)
        overlaps, reads = xp.unstack(both)
        return overlaps, reads, since_start, until_end
    # One decay per head comes out of the dot products, which the heads of a group then share.
    ones = xp.ones_like(decay)
    decays, since_start, until_end = _decayed_products(arrays, ones, ones, decay)
    return xp.tril(k @ k.mT) * decays, xp.tril(q @ k.mT) * decays, since_start, until_end


def _interactions_by_logs(arrays: Arrays, q: Array, k: Array, logs: Array) -> tuple[Array, Array, Array, Array]:
    """`_interactions` for the finite logarithms of one decay per head. Each D_ij has a sum of its own."""
    xp, size = arrays.xp, logs.shape[-2]
    lower, after = (arrays.widen(arrays.here(np.tri(size, k=k, dtype=np.float32))) for k in (0, -1))
    spans = lower * logs.mT
    decays = xp.exp(spans @ after) * lower
    since_start = xp.exp(xp.sum(spans, axis=-1, keepdims=True))
    return (k @ k.mT) * decays, (q @ k.mT) * decays, since_start, decays[..., -1:, :].mT


def _decayed_products(arrays: Arrays, left: Array, right: Array, decay: Array) -> tuple[Array, Array, Array]:
    """The lower triangle `left_i D_ij . right_j`, built by doubling the size of its diagonal blocks.

    For i in the second half of a block and j in the first, D_ij is the decay from j to the middle times that from
    the middle to i. So the corner that joins two halves is one matrix product.
    """
    xp, size = arrays.xp, decay.shape[-2]
    blocks = xp.sum(left * right * xp.ones_like(decay[..., :1]), axis=-1)[..., None, None]
    since, until = decay, xp.ones_like(decay)
    while (span := blocks.shape[-1]) < size:
        (since_1, since_2), (until_1, until_2) = _halves(arrays, since, span), _halves(arrays, until, span)
        corner = (_halves(arrays, left, span)[1] * since_2) @ (_halves(arrays, right, span)[0] * until_1).mT
        blocks = _join_blocks(arrays, blocks, corner)
        since = xp.reshape(xp.concat((since_1, since_1[..., -1:, :] * since_2), axis=-2), decay.shape)
        until = xp.reshape(xp.concat((until_1 * since_2[..., -1:, :], until_2), axis=-2), decay.shape)
    return xp.reshape(blocks, (*blocks.shape[:-3], size, size)), since, until


def _unit_lower_inverse(arrays: Arrays, matrix: Array) -> Array:
    """The inverse of the identity plus what lies below the diagonal of `matrix`, by block forward substitution.

    Repeated squaring would be shorter, but loses every digit when keys repeat.
    """
    xp = arrays.xp
    corners, diagonal = [], matrix[..., None, :, :]
    while (span := diagonal.shape[-1] // 2) > 0:
        corners.append(diagonal[..., span:, :span])
        halves = xp.stack((diagonal[..., :span, :span], diagonal[..., span:, span:]), axis=-3)
        diagonal = xp.reshape(halves, (*matrix.shape[:-2], 2 * diagonal.shape[-3], span, span))
    inverse = xp.ones_like(diagonal)
    for corner in reversed(corners):
        corner = _causal_product(arrays, inverse[..., 1::2, :, :], corner @ inverse[..., ::2, :, :])
        inverse = _join_blocks(arrays, inverse, -corner)
    return inverse[..., 0, :, :]


def _inverse_by_masks(arrays: Arrays, matrix: Array) -> Array:
    """`_unit_lower_inverse`, with all the blocks of a size held in one matrix."""
    xp, size = arrays.xp, matrix.shape[-1]
    rows, columns = np.indices((size, size))

    def corners(span: int) -> Array:
        chosen = (rows > columns) & ((rows ^ columns) // span == 1)
        return flat * arrays.widen(arrays.here(chosen.astype(np.float32)))

    flat = xp.reshape(matrix, (math.prod(matrix.shape[:-2]), size, size))
    inverse = arrays.widen(arrays.here(np.eye(size, dtype=np.float32))) - corners(1)
    for level in range(1, size.bit_length() - 1):
        inverse = inverse - inverse @ (corners(1 << level) @ inverse)
    return xp.reshape(inverse, matrix.shape)


def _halves(arrays: Arrays, x: Array, span: int) -> tuple[Array, Array]:
    """The first and the second `span` rows of every block of twice as many."""
    x = arrays.xp.reshape(x, (*x.shape[:-2], x.shape[-2] // (2 * span), 2, span, x.shape[-1]))
    first, second = arrays.xp.unstack(x, axis=-3)
    return first, second


def _join_blocks(arrays: Arrays, blocks: Array, corner: Array) -> Array:
    """Lower triangular blocks of twice the size, from neighbouring pairs and the corner below each pair."""
    xp = arrays.xp
    first, second = xp.unstack(xp.reshape(blocks, (*corner.shape[:-2], 2, *corner.shape[-2:])), axis=-3)
    top = xp.concat((first, xp.zeros_like(corner)), axis=-1)
    return xp.concat((top, xp.concat((corner, second), axis=-1)), axis=-2)


def _causal_product(arrays: Arrays, lower: Array, x: Array) -> Array:
    """`lower @ x`, where a row of `x` that overflowed spoils later rows but never earlier ones."""
    if arrays.surely_finite(x):
        return lower @ x
    xp = arrays.xp
    finite = xp.isfinite(x)
    return lower @ xp.where(finite, x, 0.0) + xp.cumulative_sum(xp.where(finite, 0.0, x), axis=-2)
