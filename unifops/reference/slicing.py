"""Attention where the keys that each query sees are known to be a slice, so that no others are touched."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise

from unifops.arguments import Scoring
from unifops.plugin import Array, HostArray
from unifops.reference.arrays import Arrays
from unifops.reference.mixing import QUERY_BLOCK, Keys, mixed, sparing_memory, visible
from unifops.reference.sequences import Sequences
from unifops.reference.slabs import Slab, by_slab, too_large_to_copy

_WORTH_A_TURN = 256  # pairs of a query and a key, per sequence


def suits_together(queries: Sequences, keys: int) -> bool:
    arrays, tokens = queries.arrays, queries.tokens
    unrolls = arrays.call.traced and arrays.natives.attend is None
    return not unrolls and queries.whole and tokens.batch > 0 and 0 < tokens.time <= keys


def together(arrays: Arrays, q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    """For rows without padding, whose queries are the last keys. `k` and `v` have heads before time."""
    time, window = q.shape[1], scoring.window or k.shape[2]
    first = max(k.shape[2] - time + 1 - window, 0)
    k, v = k[:, :, first:, :], v[:, :, first:, :]

    def part(slab: Slab) -> Array:
        own = q[slab.rows, :, slab.heads, :], slab.of_keys(k), slab.of_keys(v)
        return _at_once(arrays, *own, slab.of_scoring(scoring))

    if too_large_to_copy(arrays, q, k, v) and (k.dtype != arrays.wide or time > 1):
        return by_slab(arrays, part, q.shape[2], k, v)
    return _at_once(arrays, q, k, v, scoring)


def _at_once(arrays: Arrays, q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    xp, time, window = arrays.xp, q.shape[1], scoring.window or k.shape[2]
    q, k, v = (arrays.widen(x) for x in (xp.moveaxis(q, 1, 2), k, v))
    past = k.shape[2] - time
    shared = past if window >= past + time else 0  # every query sees these
    if not scoring.causal or time == 1 or arrays.surely_finite(k[:, :, shared:, :], v[:, :, shared:, :]):
        return _in_blocks(arrays, q, k, v, scoring)

    # A hidden key has weight 0, but 0 times NaN is NaN. So bad values are taken out, and counted.
    good_k, good_v = xp.isfinite(k), xp.isfinite(v)
    out = _in_blocks(arrays, q, xp.where(good_k, k, 0.0), xp.where(good_v, v, 0.0), scoring)
    bad = xp.cumulative_sum(arrays.widen(~xp.logical_and(good_v, xp.all(good_k, axis=-1, keepdims=True))), axis=2)
    if window < past + time:
        bad = xp.concat((bad[:, :, :window, :], bad[:, :, window:, :] - bad[:, :, :-window, :]), axis=2)
    spoilt = xp.moveaxis(bad[:, :, past:, :], 1, 2)[:, :, :, None, :] > 0
    grouped = xp.reshape(out, (*spoilt.shape[:3], q.shape[1] // k.shape[1], v.shape[3]))
    return arrays.narrow(xp.reshape(xp.where(spoilt, math.nan, grouped), out.shape))


def _in_blocks(arrays: Arrays, q: Array, k: Array, v: Array, scoring: Scoring) -> Array:
    xp, time, count = arrays.xp, q.shape[2], k.shape[2]
    if arrays.natives.attend:
        return arrays.narrow(xp.moveaxis(arrays.natives.attend(q, k, v, None, scoring), 1, 2))

    def block(keys: Keys, q: Array, first: int) -> Array:
        if not scoring.causal or time == 1:
            return mixed(arrays, q, keys, None, None, scoring)
        keys = keys.cut(max(first + 1 - (scoring.window or count), 0), first + q.shape[2])
        seen = visible(arrays, keys.ranks[:, :, -q.shape[2] :, :], keys.ranks.mT, scoring)
        return mixed(arrays, q, keys, seen, None, scoring)

    keys, starts = Keys(k, v, arrays.arange(count)[None, None, :, None]), range(0, time, QUERY_BLOCK)
    run = sparing_memory(arrays, block, len(starts))
    outs = [run(keys, q[:, :, at : min(at + QUERY_BLOCK, time), :], count - time + at) for at in starts]
    return xp.concat([arrays.narrow(each) for each in outs], axis=1)


def suits_one_by_one(queries: Sequences, cached: HostArray | int = 0) -> bool:
    """Not with gradients: the backward pass would be quadratic in the sequences."""
    if not (queries.arrays.forward_only and queries.known):
        return False
    counts = queries.tokens.counts()
    return bool(counts.any() and (queries.tokens.packed or (counts * (counts + cached)).mean() >= _WORTH_A_TURN))


def one_by_one(queries: Sequences, q: Array, keys: Iterable[tuple[Array, Array]], scoring: Scoring) -> Array:
    """Skips all padding. `keys` gives each sequence's real keys and values, as `together` takes them."""
    arrays, q = queries.arrays, queries.listed(q)
    outs = [
        together(arrays, q[None, run, ...], k, v, scoring)[0, ...]
        for run, (k, v) in zip(runs(queries.tokens.counts()), keys, strict=True)
        if run.start < run.stop
    ]
    return queries.unlisted(arrays.xp.concat(outs, axis=0))


def runs(counts: HostArray) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(counts.tolist(), initial=0))]
