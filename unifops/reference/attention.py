"""Attention, one block of queries at a time, so that no array has time x time elements."""

import math

from unifops.arguments import Attention, RopeAttention, Scoring
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take
from unifops.reference.rope import angles, rotate
from unifops.reference.sequences import Chunks, Sequences

QUERY_BLOCK = 128
_BLOCKS_WORTH_KEEPING = 4  # past this, the backward pass computes the scores again instead of storing them


def attention(arrays: Arrays, args: Attention) -> Array:
    xp = arrays.xp
    queries, keys = Sequences(arrays, args.query_tokens), Sequences(arrays, args.key_tokens)
    k, v = (xp.moveaxis(keys.clear(arrays.widen(x)), 1, 2) for x in (args.k, args.v))
    query_ranks = queries.rank + (keys.counts - queries.counts)[:, None]
    key_ranks = keys.clear(keys.rank, -1)
    return arrays.narrow(
        _attend(queries, arrays.widen(args.q), k, v, query_ranks, key_ranks, args.scoring, args.attn_mask)
    )


def rope_attention(arrays: Arrays, args: RopeAttention) -> tuple[Array, Array, Array]:
    xp, past = arrays.xp, args.past
    sequences = Sequences(arrays, args.tokens)
    lengths = arrays.here(past.lengths)
    slots = sequences.per_token(lengths) + sequences.rank
    q, k, v = (sequences.clear(arrays.widen(x)) for x in (args.q, args.k, args.v))
    if args.rotation is not None:
        positions = slots if past.offsets is None else slots + sequences.per_token(arrays.here(past.offsets))
        table = angles(sequences, args.rotation, positions)
        q, k = rotate(arrays, q, table), rotate(arrays, k, table)

    slot = arrays.arange(past.capacity)
    ranks = slot - lengths[:, None]
    in_use = ranks < sequences.counts[:, None]

    def append(old: Array | None, new: Array) -> Array:
        new = xp.moveaxis(sequences.gather(new, arrays.arange(args.tokens.sequences)[:, None], ranks), 1, 2)
        old = 0.0 if old is None else pad(arrays.framework, arrays.widen(old), 2, past.capacity)
        return arrays.narrow(xp.where((in_use & (ranks >= 0))[:, None, :, None], new, old))

    keys, values = append(past.keys, k), append(past.values, v)
    in_use, slot = in_use[:, : past.filled], slot[: past.filled]
    k, v = (xp.where(in_use[:, None, :, None], arrays.widen(x[:, :, : past.filled, :]), 0.0) for x in (keys, values))
    out = _attend(sequences, q, k, v, slots, xp.where(in_use, slot, -1), args.scoring, None)
    if past.filled == past.capacity:
        out = xp.where(aligned(sequences.real & (slots >= past.capacity), out), math.nan, out)
    return arrays.narrow(out), keys, values


def _attend(
    queries: Sequences,
    q: Array,
    k: Array,
    v: Array,
    query_ranks: Array,
    key_ranks: Array,
    scoring: Scoring,
    attn_mask: Array | None,
) -> Array:
    """`k` and `v` are `(sequences, key_heads, keys, dim)`. Ranks count real keys, and -1 marks a key that is not."""
    arrays, (batch, time, count, packed, *_) = queries.arrays, queries.tokens
    xp, (_, _, heads, dim), (_, key_heads, keys, value_dim) = arrays.xp, q.shape, v.shape
    if not (count and keys):
        return arrays.full((batch, time, heads, value_dim), 0) + xp.sum(q[..., :0])  # still a function of q
    chunks, group = Chunks(queries, QUERY_BLOCK), heads // key_heads
    grouped, folded = (batch, key_heads, group, chunks.size), (batch, key_heads, group * chunks.size)
    sinks = None if scoring.sinks is None else xp.reshape(arrays.widen(scoring.sinks), (key_heads, group, 1, 1))

    per_sequence = [k, v, key_ranks]
    if not arrays.surely_finite(k, v):
        # A hidden key has weight 0, but 0 times NaN is NaN. So bad numbers are set aside, and put back where seen.
        good_k, good_v = xp.isfinite(k), xp.isfinite(v)
        spoilt = arrays.widen(~(good_v & xp.all(good_k, axis=-1, keepdims=True)))
        per_sequence = [xp.where(good_k, k, 0.0), xp.where(good_v, v, 0.0), key_ranks, spoilt]

    def block(carry: Array, q: Array, ranks: Array, extra: Array = None) -> tuple[Array, tuple[Array]]:
        k, v, key_ranks, *spoilt = (take(xp, x, extra[None]) for x in per_sequence) if packed else per_sequence
        scores = xp.reshape(xp.reshape(xp.moveaxis(q, 1, 2), (*folded, dim)) @ k.mT, (*grouped, keys))
        if scoring.softcap is not None:
            scores = scoring.softcap * xp.tanh(scores / scoring.softcap)
        seen = _visible(ranks[:, None, None, :, None], key_ranks[:, None, None, None, :], scoring)
        if attn_mask is not None:
            allowed = extra[:, None, None, :, :]
            if allowed.dtype != xp.bool:
                scores, allowed = scores + arrays.widen(allowed), arrays.widen(allowed) != -math.inf
            seen = seen & allowed
        weights, total = _softmax_terms(arrays, xp.where(seen, scores, -math.inf), sinks)
        out = xp.reshape(xp.reshape(weights, (*folded, keys)) @ v, (*grouped, value_dim)) / total
        for bad in spoilt:
            out = xp.where(arrays.widen(seen) @ bad[:, :, None, :, :] > 0, math.nan, out)
        return carry, (xp.moveaxis(xp.reshape(out, (batch, heads, chunks.size, value_dim)), 1, 2),)

    inputs = [chunks.split(q * scoring.scale), chunks.split(query_ranks, -1)]
    if packed:
        inputs.append(chunks.owner)
    elif attn_mask is not None:
        hidden = False if attn_mask.dtype == xp.bool else -math.inf
        inputs.append(chunks.split(xp.broadcast_to(attn_mask[:, 0, :, :], (batch, time, keys)), hidden))
    recompute = arrays.call.needs_grad and chunks.count > _BLOCKS_WORTH_KEEPING
    step = arrays.framework.recompute(block) if recompute else block
    _, (out,) = arrays.framework.scan(step, arrays.full((), 0), inputs)
    return chunks.join(out)


def _visible(query_ranks: Array, key_ranks: Array, scoring: Scoring) -> Array:
    seen = key_ranks >= 0
    if scoring.causal:
        seen = seen & (key_ranks <= query_ranks)
    if scoring.window is not None:
        seen = seen & (query_ranks - key_ranks < scoring.window)
    return seen


def _softmax_terms(arrays: Arrays, scores: Array, sinks: Array | None) -> tuple[Array, Array]:
    """Softmax's numerators and denominator. With no score to weigh they are 0 and 1."""
    xp = arrays.xp
    top = xp.max(scores, axis=-1, keepdims=True)
    if sinks is not None:
        top = xp.maximum(top, sinks)
    top = arrays.framework.stop_gradient(xp.where(top == -math.inf, 0.0, top))
    weights = xp.exp(scores - top)
    total = xp.sum(weights, axis=-1, keepdims=True)
    if sinks is not None:
        total = total + xp.exp(sinks - top)
    return weights, xp.where(total == 0, 1.0, total)
