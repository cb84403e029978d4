"""Attention with a running softmax, so that no scores are stored.

A program has a tile of rows, each a token and one of the heads that share a key head, and walks over just the keys that
those can see. It finds how many there are on the device. A decode step has too few rows to fill a GPU, so several
programs share the keys, and `merge` joins their results.

Sums must be as good as float32's, and a softmax weight rounded to 16 bits is not. So a weight goes to the tensor cores
as two 16-bit terms, as does a query that was rotated in float32.

A hidden key has weight 0, but 0 times NaN is NaN. To keep that worry out of the loop, a second, `careful` launch looks
for tiles of the result that are not finite, and does only those again.
"""

import math

import triton
import triton.language as tl

from unifops.cuda.kernels.language import at, dot, helper, load, split, store, widen
from unifops.cuda.kernels.tokens import locate, span, tile_of

_LOG2_E = tl.constexpr(math.log2(math.e))
_FLOAT16_HEADROOM = tl.constexpr(10.0)  # weights run up to e ** 10, so that small ones stay normal numbers


@helper
def _exp(x):
    return tl.exp2(x * _LOG2_E)


@helper
def _tanh(x):
    """Near 0, where the exponentials would cancel, it is a continued fraction."""
    square, decay, small = x * x, _exp(-2 * tl.abs(x)), tl.abs(x) < 0.75
    above = tl.where(small, x * (945 + square * (105 + square)), tl.where(x < 0, decay - 1, 1 - decay))
    return above / tl.where(small, 945 + square * (420 + 15 * square), 1 + decay)


@helper
def _finite(x):
    return tl.abs(x) < float("inf")


@helper
def _or_zero(top):
    return tl.where(top == -float("inf"), 0.0, top)


@helper
def _queries(q, rest, place, channels, real, dim: tl.constexpr):
    inside = real & (channels[None, :] < dim)
    high = tl.load(at(q, *place, channels[None, :]), inside, other=0)
    if rest is None:
        return (high,)
    else:
        return high, tl.load(at(rest, *place, channels[None, :]), inside, other=0)


@helper
def _scores(terms, keys, place, channels, held, total, dim: tl.constexpr):
    k = tl.load(at(keys, *place, channels[None, :]), held & (channels[None, :] < dim), other=0).T
    for index in tl.static_range(len(terms)):
        total = dot(terms[len(terms) - 1 - index], k, total, k.dtype)
    return total


@triton.jit(do_not_specialize=["capacity"])
def attend(
    q, rest, keys, values, mask, sinks, out, weights, tokens, key_tokens, lengths, capacity, window, scale, softcap,
    shape: tl.constexpr, tile: tl.constexpr, causal: tl.constexpr, careful: tl.constexpr,
):  # fmt: skip
    """The keys are `key_tokens`, or else a cache that held `lengths` before the call's own tokens were added.

    `out` has a first axis for the programs that share the keys. `weights` gets what `merge` needs of each.
    """
    dtype: tl.constexpr = q.data.dtype.element_ty
    head_tiles: tl.constexpr = (shape.group + tile.heads - 1) // tile.heads
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # the last tokens see the most keys, so they start first
    key_head = index // head_tiles % shape.key_heads
    sequence, first_rank = tile_of(tokens, index // head_tiles // shape.key_heads, tile.tokens)
    start, count = span(tokens, sequence)
    lanes = tl.arange(0, tile.tokens * tile.heads)[:, None]
    ranks, member = first_rank + lanes // tile.heads, index % head_tiles * tile.heads + lanes % tile.heads
    real = (ranks < count) & (member < shape.group)
    row, times = locate(tokens, sequence, start, ranks, real)
    place = row, times, key_head * shape.group + member
    outputs = tl.program_id(2) * tile.value_dim + tl.arange(0, tile.value_dim)[None, :]
    results, wanted = at(out, tl.program_id(1), *place, outputs), real & (outputs < shape.value_dim)
    if first_rank >= count:
        return
    if careful and tl.min(_finite(load(results, wanted)).to(tl.int32)) == 1:
        return

    # Keys go by rank too. A query's own key has the rank `before + ranks`.
    if key_tokens is None:
        before = 0 if lengths is None else tl.load(at(lengths, sequence)).to(tl.int32)
        key_count = tl.minimum(before + count, capacity)
    else:
        key_start, key_count = span(key_tokens, sequence)
        before = key_count - count
    low, high = 0, key_count
    if causal:
        high = tl.minimum(key_count, before + tl.minimum(first_rank + tile.tokens, count))
    if window is not None:
        low = tl.maximum(before + first_rank + 1, window) - window
    if weights is not None:
        share = tl.cdiv(tl.maximum(high - low, 0), tl.num_programs(1) * tile.keys) * tile.keys
        low += tl.program_id(1) * share
        high = tl.minimum(high, low + share)

    headroom: tl.constexpr = _FLOAT16_HEADROOM if dtype == tl.float16 else 0.0
    top = tl.full((tile.tokens * tile.heads, 1), -float("inf"), tl.float32)
    total = tl.zeros_like(top)
    if sinks is not None:
        top = tl.where(tl.program_id(1) == 0, load(at(sinks, place[2]), real), top)
        total = _exp(top - _or_zero(top - headroom))
        top -= headroom
    mixed = tl.zeros((tile.tokens * tile.heads, tile.value_dim), tl.float32)
    channels = tl.arange(0, tile.dim)
    if shape.dim <= tile.dim:
        terms = _queries(q, rest, place, channels, real, shape.dim)

    for first in range(low, high, tile.keys):
        key_ranks = first + tl.arange(0, tile.keys)
        held, slots = key_ranks < high, key_ranks
        if key_tokens is not None:
            slots = locate(key_tokens, sequence, key_start, key_ranks, held)[1].to(tl.int32)
        key_place = sequence, slots[:, None], key_head
        scores = tl.zeros((tile.tokens * tile.heads, tile.keys), tl.float32)
        if shape.dim <= tile.dim:
            scores = _scores(terms, keys, key_place, channels, held[:, None], scores, shape.dim)
        else:
            for channel in range(0, shape.dim, tile.dim):
                some = _queries(q, rest, place, channel + channels, real, shape.dim)
                scores = _scores(some, keys, key_place, channel + channels, held[:, None], scores, shape.dim)
        scores *= scale
        if softcap is not None:
            scores = softcap * _tanh(scores * (1 / softcap))

        seen = held[None, :]
        if causal:
            seen &= key_ranks[None, :] <= before + ranks
        if window is not None:
            seen &= before + ranks - key_ranks[None, :] < window
        if mask is not None:
            entries = tl.load(at(mask, row, 0, times, slots[None, :]), real & held[None, :], other=0)
            if entries.dtype.is_floating():
                scores += widen(entries)
                seen &= widen(entries) != -float("inf")
            else:
                seen &= entries != 0
        scores = tl.where(seen, scores, -float("inf"))

        earlier, top = top, tl.maximum(top, tl.max(scores, 1, keep_dims=True) - headroom)
        fading, shares = _exp(earlier - _or_zero(top)), _exp(scores - _or_zero(top))
        total = total * fading + tl.sum(shares, 1, keep_dims=True)
        mixed *= fading
        v = tl.load(at(values, *key_place, outputs), held[:, None] & (outputs < shape.value_dim), other=0)
        if careful:
            good = _finite(widen(v))
            met = dot(tl.where(seen, 1.0, tl.zeros_like(scores)), tl.where(good, 0.0, 1.0), None, tl.float16)
            mixed, v = tl.where(met > 0, float("nan"), mixed), tl.where(good, v, tl.zeros_like(v))
        if dtype == tl.float32:
            mixed = dot(shares, v, mixed, dtype)
        else:
            most, least = split(shares, dtype)
            mixed = dot(most, v, dot(least, v, mixed, dtype), dtype)

    mixed *= 1 / tl.where(total == 0, 1.0, total)
    if key_tokens is None:
        mixed = tl.where(before + ranks < capacity, mixed, float("nan"))
    store(results, mixed, wanted)
    if weights is not None:
        tl.store(at(weights, tl.program_id(1), *place, 0), top, real)
        tl.store(at(weights, tl.program_id(1), *place, 1), total, real)


@triton.jit
def merge(parts, weights, out, count, value_dim: tl.constexpr, tile_parts: tl.constexpr, tile_values: tl.constexpr):
    """The weighted mean of one row's parts. A part weighs `total * exp(top)`."""
    row, indices = tl.program_id(0), tl.arange(0, tile_parts)[:, None]
    outputs = tl.program_id(1) * tile_values + tl.arange(0, tile_values)[None, :]
    tops = tl.load(at(weights, indices, row, 0), indices < count, other=-float("inf"))
    shares = load(at(weights, indices, row, 1), indices < count) * _exp(tops - _or_zero(tl.max(tops)))
    means, total = load(at(parts, indices, row, outputs), (indices < count) & (outputs < value_dim)), tl.sum(shares)
    mixed = tl.sum(means * shares, 0, keep_dims=True) / tl.where(total == 0, 1.0, total)
    store(at(out, row, outputs), mixed, outputs < value_dim)
