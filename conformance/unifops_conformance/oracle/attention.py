"""Softmax attention, and the two halves of ``rope_attention``: appending to a cache, then attending to it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import Array
from .padding import Padding, Sequence
from .rope import Rope, RopeTable, rotate


class KVCache(NamedTuple):
    keys: Array
    values: Array
    lengths: Array
    offsets: Array | None = None


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: ArrayLike | None = None,
    key_mask: ArrayLike | None = None,
    attn_mask: Array | None = None,
    **scoring: Any,
) -> Array:
    key_sequences = Padding(k.shape, mask=key_mask).sequences
    if attn_mask is not None and attn_mask.dtype == bool:
        attn_mask = np.where(attn_mask, 0.0, -np.inf)

    def solo(queries: Sequence) -> Array:
        keys = key_sequences[queries.number]
        bias = None
        if attn_mask is not None:
            bias = queries.of(np.broadcast_to(attn_mask[:, 0], (*q.shape[:2], k.shape[1])))[:, keys.tokens]
        return _attend(queries.of(q), keys.of(k), keys.of(v), bias, **scoring)

    return Padding(q.shape, mask=mask).run(solo, (q.shape[2], v.shape[3]))


def append_to_cache(
    k: Array,
    v: Array,
    rope: Rope | RopeTable | None,
    *,
    cache: KVCache | None = None,
    positions: Array | None = None,
    **padding: ArrayLike | None,
) -> KVCache:
    """The cache after ``rope_attention``, with its new keys not yet rounded to the input's dtype."""
    sequences = Padding(k.shape, **padding).sequences
    if cache is None:
        no_keys, no_values = (np.zeros((len(sequences), x.shape[2], 0, x.shape[3])) for x in (k, v))
        cache = KVCache(no_keys, no_values, np.zeros(len(sequences), dtype=int))
    room = [(0, 0), (0, 0), (0, k.shape[1]), (0, 0)]
    keys, values = (np.pad(x.astype(np.float64), room) for x in (cache.keys, cache.values))
    lengths = cache.lengths.astype(int)
    for sequence in sequences:
        if sequence.tokens.size:
            n = sequence.number
            slots = slice(lengths[n], lengths[n] + len(sequence.tokens))
            keys[n, :, slots] = rotate(k, sequence, rope, positions, _next_position(cache, n)).swapaxes(0, 1)
            values[n, :, slots] = sequence.of(v).swapaxes(0, 1)
            lengths[n] = slots.stop
    return KVCache(keys, values, lengths, cache.offsets)


def attend_to_cache(
    q: Array,
    rope: Rope | RopeTable | None,
    cache: KVCache,
    *,
    positions: Array | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    **scoring: Any,
) -> Array:
    """The output of ``rope_attention``, from a cache that already ends with the queries' own tokens."""

    def solo(sequence: Sequence) -> Array:
        n = sequence.number
        queries = rotate(q, sequence, rope, positions, _next_position(cache, n) - len(sequence.tokens))
        keys, values = (x[n, :, : cache.lengths[n]].swapaxes(0, 1) for x in (cache.keys, cache.values))
        return _attend(queries, keys.astype(np.float64), values.astype(np.float64), None, **scoring)

    return Padding(q.shape, lengths, mask, cu_seqlens).run(solo, (q.shape[2], cache.values.shape[3]))


def _next_position(cache: KVCache, row: int) -> int:
    return int(cache.lengths[row]) + (0 if cache.offsets is None else int(cache.offsets[row]))


def _attend(
    queries: Array,
    keys: Array,
    values: Array,
    bias: Array | None,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> Array:
    """Attention within one sequence. Each array is ``[tokens, heads, dim]``, and ``bias`` is ``[queries, keys]``."""
    time, heads, dim = queries.shape
    key_head = np.arange(heads) // (heads // keys.shape[1])
    keys, values = keys[:, key_head], values[:, key_head]
    bias = np.zeros((time, len(keys))) if bias is None else bias
    sink = np.full(heads, -np.inf) if sinks is None else sinks.astype(np.float64)
    out = np.zeros((time, heads, values.shape[2]))
    for t in range(time):
        age = len(keys) - time + t - np.arange(len(keys))  # the queries are the last keys
        seen = bias[t] != -np.inf
        if causal:
            seen &= age >= 0
        if window is not None:
            seen &= age < window
        if not seen.any():
            continue
        scores = np.einsum("hd,shd->sh", queries[t], keys[seen]) * (dim**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * np.tanh(scores / softcap)
        logits = np.vstack([scores + bias[t, seen, None], sink])
        weights = np.exp(logits - logits.max(axis=0))
        out[t] = np.einsum("sh,shd->hd", weights[:-1] / weights.sum(axis=0), values[seen])
    return out
