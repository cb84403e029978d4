"""Attention: which keys there are, and the cache that holds them."""

import math

from unifops.arguments import Attention, RopeAttention
from unifops.checks import on_host
from unifops.plugin import Array
from unifops.reference import slicing
from unifops.reference.arrays import Arrays, aligned
from unifops.reference.cache import appended, common_length
from unifops.reference.mixing import Keys, attend
from unifops.reference.rope import rotator
from unifops.reference.sequences import Sequences


def attention(arrays: Arrays, args: Attention) -> Array:
    xp = arrays.xp
    queries, keys = Sequences(arrays, args.query_tokens), Sequences(arrays, args.key_tokens)
    if args.attn_mask is None:
        if keys.whole and slicing.suits_together(queries, args.k.shape[1]):
            return slicing.together(arrays, args.q, xp.moveaxis(args.k, 1, 2), xp.moveaxis(args.v, 1, 2), args.scoring)
        if keys.known and slicing.suits_one_by_one(queries) and all(queries.tokens.counts() <= keys.tokens.counts()):
            k, v = (xp.moveaxis(keys.listed(x), 0, 1)[None, ...] for x in (args.k, args.v))
            own = ((k[:, :, run, :], v[:, :, run, :]) for run in slicing.runs(keys.tokens.counts()))
            return slicing.one_by_one(queries, args.q, own, args.scoring)

    parts, real = [args.k, args.v, keys.rank[:, :, None, None]], keys.real
    if args.scoring.window is not None and args.attn_mask is None and not keys.whole:
        parts, real = [keys.compact(x) for x in parts], arrays.arange(args.k.shape[1]) < keys.counts[:, None]
    k, v, ranks = (xp.moveaxis(x, 1, 2) for x in parts)
    query_ranks = queries.rank + (keys.counts - queries.counts)[:, None]
    held = Keys(k, v, xp.where(real[:, None, :, None], ranks, -1))
    out = attend(queries, arrays.widen(args.q), query_ranks, held, args.scoring, args.attn_mask, gaps=not keys.whole)
    return arrays.narrow(out)


def rope_attention(arrays: Arrays, args: RopeAttention) -> tuple[Array, Array, Array]:
    xp, past, start = arrays.xp, args.past, common_length(args)
    sequences, lengths = Sequences(arrays, args.tokens), arrays.here(past.lengths)
    slots = sequences.per_token(lengths) + sequences.rank
    q, k = (x if arrays.forward_only else sequences.clear(arrays.widen(x)) for x in (args.q, args.k))
    q, k = rotated(sequences, args, slots, q, k)
    keys, values = appended(sequences, args, k, start)
    k, v = keys[:, :, : past.filled, :], values[:, :, : past.filled, :]
    if start is not None and slicing.suits_together(sequences, past.filled):
        return slicing.together(arrays, q, k, v, args.scoring), keys, values
    if on_host(past.lengths) and not past.may_overflow and slicing.suits_one_by_one(sequences, past.lengths):
        totals = enumerate((past.lengths + args.tokens.counts()).tolist())
        own = ((k[row : row + 1, :, :total, :], v[row : row + 1, :, :total, :]) for row, total in totals)
        return slicing.one_by_one(sequences, q, own, args.scoring), keys, values

    slot = arrays.arange(past.filled)[:, None]
    ranks = xp.where(slot < (lengths + sequences.counts)[:, None, None, None], slot, -1)
    out = attend(
        sequences, q, slots, Keys(k, v, ranks), args.scoring, None, gaps=start is None and past.keys is not None
    )
    if past.may_overflow:
        out = xp.where(aligned(xp.logical_and(sequences.real, slots >= past.capacity), out), math.nan, out)
    return arrays.narrow(out), keys, values


def rotated(sequences: Sequences, args: RopeAttention, slots: Array, q: Array, k: Array) -> tuple[Array, Array]:
    """`q` in the dtype of sums, and `k` in that of the cache, which is how queries must see it."""
    arrays = sequences.arrays
    if args.rotation is None:
        return arrays.widen(q), arrays.narrow(k)
    offsets = args.past.offsets
    positions = slots if offsets is None else slots + sequences.per_token(arrays.here(offsets))
    rotate = rotator(sequences, args.rotation, positions)
    return rotate(q, arrays.wide), rotate(k, args.k.dtype)
