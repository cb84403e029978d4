import numpy as np

from unifops.arguments import Attention, Past, RopeAttention, Scoring
from unifops.checks import Checker, Indices, on_host
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.kv_cache import KVCache, beside, read_cache
from unifops.ops.rope import read_rotation
from unifops.ops.spare_slots import grown, leading_slots, with_spare_slots
from unifops.padding import Tokens, read_mask, read_padding
from unifops.plugin import FLOATS, Array, Call
from unifops.rotary import Rope, RopeTable

_WIDEST_WINDOW = 2**31 - 1  # a wider one hides no more keys, and would overflow an index


@replayable
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Indices | None = None,
    key_mask: Indices | None = None,
    attn_mask: Array | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> Array:
    """Softmax attention, for callers who keep their own cache. The real queries are the last real keys.

    Args:
        q: `(batch, time, heads, dim)`. Head h uses key head `h // (heads // key_heads)`.
        k: `(batch, keys, key_heads, dim)`.
        v: `(batch, keys, key_heads, value_dim)`.
        mask: True at real queries, `(batch, time)`.
        key_mask: True at real keys, `(batch, keys)`.
        attn_mask: `(batch or 1, 1, time, keys)`: true where a query may see a key, or floats added to the scores.
        causal: A token sees only itself and earlier real tokens.
        window: Keep only the last `window` of those.
        scale: The factor on `q . k`; `dim ** -0.5` if omitted.
        softcap: Replace each score by `softcap * tanh(score / softcap)`.
        sinks: One extra logit per head, with no value, `(heads,)`.

    Returns:
        `(batch, time, heads, value_dim)`, zero at padding and for a query that sees nothing.
    """
    check = Checker("attention")
    _read_heads(check, q, k, v, "keys")
    scoring = _read_scoring(check, scale, causal, window, softcap, sinks)
    if attn_mask is not None:
        check.sizes["all heads"] = 1
        check.array("attn_mask", attn_mask, None, ("bool", *FLOATS))
        check.broadcast_shape("attn_mask", attn_mask.shape, ("batch", "all heads", "time", "keys"))
    queries, keys = read_mask(check, "mask", mask, "time"), read_mask(check, "key_mask", key_mask, "keys")
    return dispatch(check.call(), Attention(q, k, v, attn_mask, scoring, queries, keys))


@replayable
def rope_attention(
    q: Array,
    k: Array,
    v: Array,
    rope: Rope | RopeTable | None,
    *,
    cache: KVCache | None = None,
    positions: Indices | None = None,
    grow: bool = True,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    lengths: Indices | None = None,
    mask: Indices | None = None,
    cu_seqlens: Indices | None = None,
    donate: bool = False,
) -> tuple[Array, KVCache]:
    """Rotate `q` and `k`, append the real tokens' `k` and `v` to the cache, and attend over the cache.

    Args:
        q: `(batch, time, heads, dim)`. Head h uses key head `h // (heads // key_heads)`.
        k: `(batch, time, key_heads, dim)`.
        v: `(batch, time, key_heads, value_dim)`.
        rope: The embedding, a table of ready angles, or None for no rotation.
        cache: Earlier tokens, one row per sequence; none if omitted.
        positions: As in `apply_rope`; they set the angles only. A token's position defaults to the cache's offset
            plus the real tokens before it.
        grow: Let the cache's capacity grow. Otherwise overflow raises, or gives NaN where it cannot be checked.
        causal: A token sees only itself and earlier real tokens.
        window: Keep only the last `window` of those.
        scale: The factor on `q . k`; `dim ** -0.5` if omitted.
        softcap: Replace each score by `softcap * tanh(score / softcap)`.
        sinks: One extra logit per head, with no value, `(heads,)`.
        lengths: Real tokens per row, `(batch,)`; the rest is padding.
        mask: True at real tokens, `(batch, time)`.
        cu_seqlens: Offsets of the sequences packed into a batch of one, `(sequences + 1,)`.
        donate: Give up `cache`, so that tokens are appended in place instead of to a copy.

    Returns:
        The output, `(batch, time, heads, value_dim)` and zero at padding, and the new cache.
    """
    check = Checker("rope_attention")
    _read_heads(check, q, k, v, "time")
    if rope is None and positions is not None:
        raise check.wrong_value("positions", "None when rope is None", "positions")
    rotation = None if rope is None else read_rotation(check, rope, positions)
    scoring = _read_scoring(check, scale, causal, window, softcap, sinks)
    tokens = read_padding(check, lengths, mask, cu_seqlens)
    donate = check.flag("donate", donate)
    past, totals = _read_past(check, q, cache, tokens, check.flag("grow", grow), donate)
    call = check.call()
    spare = donate and _grows_unseen(call, past)
    past = with_spare_slots(call, past) if spare else past

    out, keys, values = dispatch(call, RopeAttention(q, k, v, rotation, past, scoring, tokens, donate))
    if spare:
        keys, values = leading_slots(keys, past.filled), leading_slots(values, past.filled)
    offsets = None if past.offsets is None else beside(check, q, past.offsets)
    return out, KVCache(keys, values, beside(check, q, totals), offsets)


def _grows_unseen(call: Call, past: Past) -> bool:
    """Whether an eager call adds to a cache whose lengths are on a GPU. A slice there must share its array's memory."""
    eager = call.device != "cpu" and call.framework.triton is not None and not (call.traced or call.needs_grad)
    return eager and past.keys is not None and not (on_host(past.lengths) or past.may_overflow)


def _read_heads(check: Checker, q: Array, k: Array, v: Array, key_axis: str) -> None:
    dtype = check.array("q", q, ("batch", "time", "heads", "dim"))
    check.array("k", k, ("batch", key_axis, "key_heads", "dim"), (dtype,))
    check.array("v", v, ("batch", key_axis, "key_heads", "value_dim"), (dtype,))
    check.grouped_heads("q", "heads", "key_heads")
    check.not_empty("q", "dim")
    check.not_empty("v", "value_dim")


def _read_scoring(
    check: Checker, scale: float | None, causal: bool, window: int | None, softcap: float | None, sinks: Array | None
) -> Scoring:
    causal = check.flag("causal", causal)
    if window is not None:
        if not causal:
            raise check.wrong_value("window", "None when causal is False", window)
        window = min(check.integer("window", window, 1), _WIDEST_WINDOW)
    if sinks is not None:
        check.array("sinks", sinks, ("heads",))
    scale = check.sizes["dim"] ** -0.5 if scale is None else check.number("scale", scale)
    softcap = None if softcap is None else check.number("softcap", softcap, positive=True)
    return Scoring(scale, causal, window, softcap, sinks)


def _read_past(
    check: Checker, q: Array, cache: KVCache | None, tokens: Tokens, grow: bool, donate: bool
) -> tuple[Past, Indices]:
    """The cache as implementations take it, and its lengths after the call."""
    if cache is None:
        keys = values = offsets = None
        xp, device = check.framework.xp, check.framework.device(q)
        rows, capacity = (tokens.sequences,), 0
        lengths = (
            xp.zeros(rows, dtype=xp.int64, device=device)
            if check.framework.traces_python()
            else np.zeros(rows, np.int64)
        )
    else:
        lengths, offsets = read_cache(check, cache)
        keys, values = check.cast(cache.keys, check.dtype), check.cast(cache.values, check.dtype)
        capacity = check.sizes["capacity"]

    counts = tokens.time if tokens.starts is None else tokens.counts()
    if not (on_host(lengths) and (tokens.starts is None or on_host(counts))):
        fixed = not grow and cache is not None
        capacity = capacity if fixed else capacity + tokens.time
        totals = beside(check, q, lengths) + beside(check, q, counts)
        past = Past(keys, values, lengths, offsets, capacity, capacity, may_overflow=fixed)
        return past, check.framework.xp.clip(totals, 0, capacity)

    totals = lengths + counts
    filled = max(totals.tolist(), default=0)
    if cache is None:
        capacity = filled if grow else tokens.time
    elif filled > capacity:
        if not grow:
            raise check.wrong_value("the cache's capacity", f"at least {filled} when grow is False", capacity)
        # Only a donated cache is appended to in place, so only it gains from room to spare.
        capacity = grown(capacity, filled) if donate else filled
    return Past(keys, values, lengths, offsets, capacity, filled), totals
