"""Attention: which keys there are, and the cache that holds them."""

import math

from unifops.arguments import Attention, RopeAttention, Scoring
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad
from unifops.reference.mixing import Keys, attend
from unifops.reference.rope import rotator
from unifops.reference.sequences import Sequences


def attention(arrays: Arrays, args: Attention) -> Array:
    xp = arrays.xp
    queries, keys = Sequences(arrays, args.query_tokens), Sequences(arrays, args.key_tokens)
    parts = [keys.clear(arrays.widen(args.k)), keys.clear(arrays.widen(args.v)), keys.rank[:, :, None, None]]
    real = keys.real
    if args.scoring.window is not None and args.attn_mask is None and not keys.whole:
        parts, real = [keys.compact(x) for x in parts], arrays.arange(args.k.shape[1]) < keys.counts[:, None]
    k, v, ranks = (xp.moveaxis(x, 1, 2) for x in parts)
    if keys.whole and args.attn_mask is None and _needs_no_mask(queries, k):
        return _unmasked(arrays, args.q, k, v, args.scoring)
    query_ranks = queries.rank + (keys.counts - queries.counts)[:, None]
    held = Keys(k, v, xp.where(real[:, None, :, None], ranks, -1))
    return arrays.narrow(attend(queries, arrays.widen(args.q), query_ranks, held, args.scoring, args.attn_mask))


def rope_attention(arrays: Arrays, args: RopeAttention) -> tuple[Array, Array, Array]:
    xp, past = arrays.xp, args.past
    sequences, lengths = Sequences(arrays, args.tokens), arrays.here(past.lengths)
    slots = sequences.per_token(lengths) + sequences.rank
    q, k, v = (sequences.clear(arrays.widen(x)) for x in (args.q, args.k, args.v))
    q, k = rotated(sequences, args, slots, q, k)

    slot = arrays.arange(past.capacity)
    ranks = slot - lengths[:, None]
    in_use = (ranks < sequences.counts[:, None])[:, None, :, None]

    def append(old: Array | None, new: Array) -> Array:
        new = xp.moveaxis(sequences.gather(new, arrays.arange(args.tokens.sequences)[:, None], ranks), 1, 2)
        old = 0.0 if old is None else pad(arrays.framework, arrays.widen(old), 2, past.capacity)
        return arrays.narrow(xp.where(xp.logical_and(in_use, (ranks >= 0)[:, None, :, None]), new, old))

    keys, values = append(past.keys, k), append(past.values, v)
    in_use, slot = in_use[:, :, : past.filled, :], slot[: past.filled, None]
    k, v = (xp.where(in_use, arrays.widen(x[:, :, : past.filled, :]), 0.0) for x in (keys, values))
    if past.keys is None and _needs_no_mask(sequences, k):
        return _unmasked(arrays, q, k, v, args.scoring), keys, values
    out = attend(sequences, q, slots, Keys(k, v, xp.where(in_use, slot, -1)), args.scoring, None)
    if past.may_overflow:
        out = xp.where(aligned(xp.logical_and(sequences.real, slots >= past.capacity), out), math.nan, out)
    return arrays.narrow(out), keys, values


def rotated(sequences: Sequences, args: RopeAttention, slots: Array, q: Array, k: Array) -> tuple[Array, Array]:
    if args.rotation is None:
        return q, k
    offsets = args.past.offsets
    positions = slots if offsets is None else slots + sequences.per_token(sequences.arrays.here(offsets))
    rotate = rotator(sequences, args.rotation, positions)
    return rotate(q), rotate(k)


def _needs_no_mask(queries: Sequences, k: Array) -> bool:
    return queries.arrays.natives.attend is not None and queries.whole and 0 < queries.tokens.time <= k.shape[2]


def _unmasked(arrays: Arrays, q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    xp, native = arrays.xp, arrays.natives.attend
    assert native is not None
    return arrays.narrow(xp.moveaxis(native(xp.moveaxis(arrays.widen(q), 1, 2), k, v, None, scoring), 1, 2))
