"""Softmax over keys, one block of queries at a time, so that no array has time x time elements."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unifops.arguments import Scoring
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, take
from unifops.reference.sequences import Chunks, Sequences, never_empty
from unifops.reference.slabs import Slab, by_slab, too_large_to_copy
from unifops.sizes import smaller

QUERY_BLOCK = 128
_BLOCKS_WORTH_KEEPING = 4  # past this, the backward pass computes the scores again instead of storing them


class Keys(NamedTuple):
    """Each part is `(sequences, key_heads or 1, keys, channels)`.

    `ranks` counts real keys, and is -1 for one that is not. `spoilt`, if given, marks keys that were not finite.
    """

    k: Array
    v: Array
    ranks: Array
    spoilt: Array | None = None

    def cut(self, start: int, stop: int) -> "Keys":
        return Keys(*(None if part is None else part[:, :, start:stop, :] for part in self))


def attend(
    queries: Sequences, q: Array, ranks: Array, keys: Keys, scoring: Scoring, attn_mask: Array | None, *, gaps: bool
) -> Array:
    """With a window and no `attn_mask`, each sequence's real keys must come first.

    If there are `gaps`, keys that are not real may hold anything. Otherwise they must be zeros. Keys may have the
    call's dtype, and so may the result.
    """
    arrays, tokens, xp = queries.arrays, queries.tokens, queries.arrays.xp
    if not (tokens.sequences and keys.v.shape[2]):
        return arrays.zeros_from((*q.shape[:3], keys.v.shape[3]), q, keys.k, keys.v, scoring.sinks)

    def cleaned(keys: Keys) -> Keys:
        k, v = (xp.where(keys.ranks >= 0, x, 0.0) if gaps else x for x in (keys.k, keys.v))
        sees_all = scoring.window is None and attn_mask is None and tokens.time <= 1
        clean = Keys(k, v, keys.ranks)
        return clean if sees_all or arrays.surely_finite(k, v) else _set_aside(arrays, clean)

    def widened(keys: Keys) -> Keys:
        return keys._replace(k=arrays.widen(keys.k), v=arrays.widen(keys.v))

    def in_slabs(arrays: Arrays, q: Array, keys: Keys, seen: Array, bias: Array | None, scoring: Scoring) -> Array:
        def part(slab: Slab) -> Array:
            own = widened(cleaned(Keys(*map(slab.of_keys, keys[:3]))))
            masks = slab.of_keys(seen), None if bias is None else slab.of_keys(bias)
            return arrays.narrow(mixed(arrays, q[slab.rows, slab.heads, ...], own, *masks, slab.of_scoring(scoring)))

        return by_slab(arrays, part, q.shape[1], keys.k, keys.v)

    def over(keys: Keys, mix: Callable[..., Array] = mixed) -> Array:
        return _in_blocks(queries, q, ranks, keys, scoring, attn_mask, mix)

    if too_large_to_copy(arrays, q, keys.k, keys.v):
        return over(keys, in_slabs)
    wide = widened(keys)
    return arrays.unless_spoilt(lambda: over(wide), lambda: over(cleaned(wide)))


def _in_blocks(
    queries: Sequences,
    q: Array,
    ranks: Array,
    keys: Keys,
    scoring: Scoring,
    attn_mask: Array | None,
    mix: Callable[..., Array],
) -> Array:
    arrays, tokens, xp, count = queries.arrays, queries.tokens, queries.arrays.xp, keys.v.shape[2]
    chunks = Chunks(queries, QUERY_BLOCK, at_most=True)

    def block(keys: Keys, q: Array, ranks: Array, allowed: Array | None = None) -> Array:
        if scoring.window is not None and allowed is None:
            keys = _in_reach(arrays, keys, ranks, scoring.window)
        seen, bias = visible(arrays, ranks[:, None, :, None], keys.ranks.mT, scoring), None
        if allowed is not None:
            bias = None if allowed.dtype == xp.bool else arrays.widen(allowed[:, None, :, :])
            seen = xp.logical_and(seen, allowed[:, None, :, :] if bias is None else bias != -math.inf)
        if arrays.readable:
            first, stop = _span(arrays, seen)
            keys, seen = keys.cut(first, stop), seen[..., first:stop]
            bias = None if bias is None else bias[..., first:stop]
        return mix(arrays, xp.moveaxis(q, 1, 2), keys, seen, bias, scoring)

    block = sparing_memory(arrays, block, chunks.count)
    inputs = [chunks.split(q), chunks.split(ranks, -1)]
    if attn_mask is not None:
        hidden = False if attn_mask.dtype == xp.bool else -math.inf
        inputs.append(chunks.split(xp.broadcast_to(attn_mask[:, 0, :, :], (*q.shape[:2], count)), hidden))

    if tokens.packed and queries.known:
        # Taking a sequence's keys in every block would make the backward pass quadratic in the sequences.
        parts = [[None] * tokens.sequences if part is None else xp.unstack(part) for part in keys]
        own = [Keys(*(None if part is None else part[None, ...] for part in each)) for each in zip(*parts, strict=True)]
        owners = np.repeat(np.arange(tokens.sequences), -(-tokens.counts() // chunks.size)).tolist() or [0]
        used = [block(own[owner], *slices) for owner, *slices in zip(owners, *map(xp.unstack, inputs), strict=False)]
        return chunks.join(xp.stack(used))

    if tokens.packed:
        keys = Keys(*(None if part is None else never_empty(arrays, part) for part in keys))

    def step(carry: Array, *slices: Array) -> tuple[Array, tuple[Array]]:
        if not tokens.packed:
            return carry, (block(keys, *slices),)
        own = Keys(*(None if part is None else take(xp, part, slices[-1][None]) for part in keys))
        return carry, (block(own, *slices[:-1]),)

    _, (out,) = arrays.framework.scan(step, arrays.full((), 0), [*inputs, chunks.owner] if tokens.packed else inputs)
    return chunks.join(out)


def sparing_memory(arrays: Arrays, block: Callable[..., Array], count: int) -> Callable[..., Array]:
    return block if arrays.forward_only or count <= _BLOCKS_WORTH_KEEPING else arrays.framework.recompute(block)


def _span(arrays: Arrays, seen: Array) -> tuple[int, int]:
    """The first key that any query sees, and the one past the last. It is never empty."""
    xp = arrays.xp
    used = np.flatnonzero(arrays.framework.to_numpy(xp.any(xp.reshape(seen, (-1, seen.shape[3])), axis=0)))
    return (int(used[0]), int(used[-1]) + 1) if used.size else (0, 1)


def _set_aside(arrays: Arrays, keys: Keys) -> Keys:
    """A hidden key has weight 0, but 0 times NaN is NaN. So bad values become flags, which are mixed as values are."""
    xp = arrays.xp
    good_k, good_v = xp.isfinite(keys.k), xp.isfinite(keys.v)
    v = xp.concat((xp.where(good_v, keys.v, 0.0), arrays.widen(~good_v)), axis=-1)
    return Keys(xp.where(good_k, keys.k, 0.0), v, keys.ranks, arrays.widen(~xp.all(good_k, axis=-1, keepdims=True)))


def _put_back(arrays: Arrays, out: Array, keys: Keys, seen: Array) -> Array:
    xp, (batch, heads, size, channels), key_heads = arrays.xp, out.shape, keys.k.shape[1]
    out, flags = xp.unstack(xp.reshape(out, (batch, key_heads, heads // key_heads, size, 2, channels // 2)), axis=4)
    met = (arrays.widen(seen) @ keys.spoilt)[:, :, None, :, :]
    return xp.reshape(xp.where(flags + met > 0, math.nan, out), (batch, heads, size, channels // 2))


def _in_reach(arrays: Arrays, keys: Keys, ranks: Array, window: int) -> Keys:
    """Just the keys that a window lets a block of queries see."""
    xp, (rows, _, count, _) = arrays.xp, keys.k.shape
    if (span := ranks.shape[1] + window - 1) >= count:
        return keys
    span = smaller(span, count)
    slots = xp.clip(xp.max(ranks, axis=1) + 1 - span, 0, count - span)[:, None, None] + arrays.arange(span)

    def near(part: Array) -> Array:
        if arrays.frugal:  # flattening would copy keys that are a view
            return part[arrays.arange(rows)[:, None, None], arrays.arange(part.shape[1])[:, None], slots]
        lines = rows * part.shape[1]
        starts = xp.reshape(arrays.arange(lines) * count, (rows, part.shape[1], 1))
        return take(xp, xp.reshape(part, (lines * count, part.shape[3])), starts + slots)

    return Keys(*(None if part is None else near(part) for part in keys))


def visible(arrays: Arrays, query_ranks: Array, key_ranks: Array, scoring: Scoring) -> Array:
    both, seen = arrays.xp.logical_and, key_ranks >= 0  # not `&`, which MLX's vmap gets wrong
    seen = both(seen, key_ranks <= query_ranks) if scoring.causal else seen
    return seen if scoring.window is None else both(seen, query_ranks - key_ranks < scoring.window)


def mixed(arrays: Arrays, q: Array, keys: Keys, seen: Array | None, bias: Array | None, scoring: Scoring) -> Array:
    """`q` has heads before time, and the result after. `seen` and `bias` are `(batch or 1, 1, queries, keys)`.

    Without `seen`, every query sees every key.
    """
    native = arrays.natives.attend
    if arrays.forward_only and not arrays.call.traced and scoring.softcap is None and scoring.sinks is None:
        native = native or getattr(arrays.xp, "attend", None)
    if native:
        out = _mix_natively(arrays, lambda mask: native(q, keys.k, keys.v, mask, scoring), keys, seen, bias)
    else:
        out = _mix(arrays, q, keys, seen, bias, scoring)
    return arrays.xp.moveaxis(out if keys.spoilt is None else _put_back(arrays, out, keys, seen), 1, 2)


def _mix(arrays: Arrays, q: Array, keys: Keys, seen: Array | None, bias: Array | None, scoring: Scoring) -> Array:
    xp, (batch, heads, size, dim), (_, key_heads, count, value_dim) = arrays.xp, q.shape, keys.v.shape
    folded = batch, key_heads, heads // key_heads * size
    scores = xp.reshape(xp.reshape(q * scoring.scale, (*folded, dim)) @ keys.k.mT, (batch, heads, size, count))
    if scoring.softcap is not None:
        scores = scoring.softcap * xp.tanh(scores / scoring.softcap)
    if seen is not None:
        scores = xp.where(seen, scores if bias is None else scores + bias, -math.inf)

    sinks = None if scoring.sinks is None else arrays.widen(scoring.sinks)[:, None, None]
    top = xp.max(scores, axis=-1, keepdims=True)
    top = top if sinks is None else xp.maximum(top, sinks)
    top = arrays.framework.stop_gradient(xp.where(top == -math.inf, 0.0, top))
    weights = xp.exp(scores - top)
    total = xp.sum(weights, axis=-1, keepdims=True)
    total = total if sinks is None else total + xp.exp(sinks - top)
    out = xp.reshape(xp.reshape(weights, (*folded, count)) @ keys.v, (batch, heads, size, value_dim))
    return out / xp.where(total == 0, 1.0, total)


def _mix_natively(
    arrays: Arrays, native: Callable[[Array], Array], keys: Keys, seen: Array | None, bias: Array | None
) -> Array:
    xp = arrays.xp
    if seen is None:
        return native(arrays.full((1, 1, 1, keys.k.shape[2]), 0))
    mask = xp.where(seen, arrays.full((), 0) if bias is None else bias, -math.inf)
    blind = xp.all(~seen, axis=-1, keepdims=True)
    if arrays.readable and bool(xp.all(~blind)):
        return native(mask)
    return xp.where(blind, 0.0, native(xp.where(blind, 0.0, mask)))
