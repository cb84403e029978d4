from typing import NamedTuple

from unifops.arguments import Attention, Past, RopeAttention, Scoring
from unifops.cuda.launch import (
    TokenView,
    gpu,
    launch,
    power_of_two,
    splits,
    tile_count,
    tiles,
    token_view,
    typical_time,
)
from unifops.cuda.memory import bridge, empty, in_vectors, on_device, reclaimed, zeros
from unifops.cuda.rope import Cached, Move, rotate
from unifops.padding import Tokens
from unifops.plugin import Array, Call
from unifops.reference import attention as reference
from unifops.reference import runner
from unifops.reference.arrays import Natives

_LEAST_SHARE = 256  # keys that make a program worth starting
_MOST_SHARES = 64


class Shape(NamedTuple):
    key_heads: int
    group: int
    dim: int
    value_dim: int


class Tile(NamedTuple):
    """A program has `tokens * heads` rows, and `value_dim` of their channels."""

    tokens: int
    heads: int
    keys: int
    dim: int
    value_dim: int


class Queries(NamedTuple):
    """`rest`, if given, is to be added to `q`."""

    q: Array
    rest: Array | None
    tokens: Tokens
    view: TokenView


class Keys(NamedTuple):
    """Both arrays have slots before heads. No row has more than `most` keys, which `view` or else `cached` marks."""

    keys: Array
    values: Array
    most: int
    view: TokenView | None
    cached: Cached


def attention(call: Call, args: Attention) -> Array:
    q, k, v, mask, scoring, tokens, key_tokens = args
    if mask is None and key_tokens.order is None and _suits_framework(call, tokens, key_tokens.time, scoring):
        return _by_framework(call, args)
    if mask is not None:
        mask = call.framework.xp.broadcast_to(mask, (tokens.batch, *mask.shape[1:]))
    keys = Keys(k, v, key_tokens.time, token_view(call, key_tokens), Cached())
    return _attend(call, Queries(q, None, tokens, token_view(call, tokens)), keys, mask, scoring)


def rope_attention(call: Call, args: RopeAttention) -> tuple[Array, Array, Array]:
    xp, (q, k, v, rotation, past, scoring, tokens, _) = call.framework.xp, args
    keys, values = _room(call, args, past.keys, k, past.values), _room(call, args, past.values, v, past.keys)
    cached, view = _cached(call, past), token_view(call, tokens)
    held = Keys(xp.moveaxis(keys, 1, 2), xp.moveaxis(values, 1, 2), past.filled, None, cached)
    moves, rest = [Move(k, held.keys, appended=True), Move(v, held.values, rotated=False, appended=True)], None
    if rotation is not None:
        q = empty(call, q.shape, call.dtype)
        rest = None if call.dtype == "float32" else empty(call, q.shape, call.dtype)
        moves.append(Move(args.q, q, rest))
    rotate(call, moves, rotation, tokens, view, cached)
    if past.keys is None and _suits_framework(call, tokens, past.capacity, scoring):
        return _by_framework(call, Attention(q, held.keys, held.values, None, scoring, tokens, tokens)), keys, values
    return _attend(call, Queries(q, rest, tokens, view), held, None, scoring), keys, values


def _suits_framework(call: Call, tokens: Tokens, keys: int, scoring: Scoring) -> bool:
    """The framework's fused attention has our accuracy only in float32, and needs no mask only for a plain prompt."""
    plain = scoring.window is None and scoring.softcap is None and scoring.sinks is None
    prompt = tokens.order is None and tokens.batch > 0 and tokens.time == keys > 1
    return plain and prompt and call.dtype == "float32" and bridge(call).attend is not None


def _by_framework(call: Call, args: Attention) -> Array:
    return runner(reference.attention, Natives(attend=bridge(call).attend))(call, args)


def _cached(call: Call, past: Past) -> Cached:
    lengths = None if past.keys is None else on_device(call, past.lengths)
    return Cached(lengths, None if past.offsets is None else on_device(call, past.offsets), past.capacity)


def _room(call: Call, args: RopeAttention, old: Array | None, new: Array, other: Array | None) -> Array:
    """The cache's keys or values, ready for the new ones: the array that was donated, or a copy."""
    capacity, rotation = args.past.capacity, args.rotation
    if old is not None and args.donate and old.shape[2] == capacity:
        tables = rotation.rope[:2] if rotation and isinstance(rotation.rope, tuple) else ()
        own = reclaimed(call, old, other, args.q, args.k, args.v, args.scoring.sinks, *tables)
        if own is not None:
            return own
    room, held = empty(call, (args.tokens.sequences, new.shape[2], capacity, new.shape[3]), call.dtype), 0
    if old is not None:
        held = old.shape[2]
        room[:, :, :held, :] = old
    if held < capacity and (old is not None or args.tokens.starts is not None):
        room[:, :, held:, :] = 0  # a slot may hold anything, but stale memory should not reach a saved cache
    return room


def _attend(call: Call, queries: Queries, keys: Keys, mask: Array | None, scoring: Scoring) -> Array:
    xp, tokens, (batch, time, heads, dim) = call.framework.xp, queries.tokens, queries.q.shape
    key_heads, value_dim = keys.values.shape[2:]
    shape = Shape(key_heads, heads // key_heads, dim, value_dim)
    rows = batch, time, heads
    allocate = empty if tokens.starts is None else zeros
    out = allocate(call, (*rows, value_dim), call.dtype)

    def programs(tile: Tile) -> int:
        return tile_count(tokens, tile.tokens) * shape.key_heads * tiles(shape.group, tile.heads)

    def start(tile: Tile, options: dict[str, int], parts: Array, weights: Array | None, careful: bool) -> None:
        launch(
            call, "attention.attend", (programs(tile), parts.shape[0], tiles(value_dim, tile.value_dim)), *queries[:2],
            *keys[:2], mask, scoring.sinks, parts, weights, queries.view, keys.view, keys.cached.lengths,
            keys.cached.capacity, scoring.window, scoring.scale, scoring.softcap, shape=shape, tile=tile,
            causal=scoring.causal, careful=careful, maxnreg=255, **options,
            enable_fp_fusion=False,  # or the largest score, less itself, would be its own rounding error
        )  # fmt: skip

    aligned = all(in_vectors(call, each) for each in (queries.q, *keys[:2]))
    tile, options = _tiling(call, shape, tokens, aligned)
    seen = min(keys.most, scoring.window or keys.most)
    shares = splits(call, programs(tile), min(seen // _LEAST_SHARE, _MOST_SHARES))
    if shares == 1:
        start(tile, options, out[None, ...], None, False)
    else:
        parts, weights = (allocate(call, (shares, *rows, size), "float32") for size in (value_dim, 2))
        start(tile, options, parts, weights, False)
        count, channels = batch * time * heads, min(power_of_two(value_dim), 64)
        flat = xp.reshape(parts, (shares, count, value_dim)), xp.reshape(weights, (shares, count, 2))
        launch(
            call, "attention.merge", (count, tiles(value_dim, channels)), *flat, xp.reshape(out, (count, value_dim)),
            shares, value_dim=value_dim, tile_parts=_MOST_SHARES, tile_values=channels,
        )  # fmt: skip
    if mask is not None or (scoring.causal and time > 1):  # otherwise a program sees every key that it loads
        start(*_careful_tiling(call, shape, aligned), out[None, ...], None, True)
    return out


def _tiling(call: Call, shape: Shape, tokens: Tokens, aligned: bool) -> tuple[Tile, dict[str, int]]:
    """The largest tiles that neither spill nor outgrow shared memory. A head past `whole` is taken in parts."""
    few, size = typical_time(tokens) * power_of_two(shape.group) <= 32, max(shape.dim, shape.value_dim)
    if not aligned:
        rows, keys, whole, outputs, warps, stages = 16 if few else 32, 16, 32, 64, 4, 2
    elif call.dtype == "float32":
        rows, keys, whole, outputs, warps, stages = 16 if few else 32, 16 if size % 32 else 32, 32, 128, 4, 2
    elif few:
        rows, keys, whole, outputs, warps, stages = 16, 64 if size <= 128 else 32, 256, 256, 4, 3
    elif gpu(call).capability == 90:
        rows, keys, whole, outputs, warps, stages = 128, 64 if size <= 128 else 32, 256, 128, 8, 3
    elif size <= 128:  # from here on, the queries must stay in registers
        rows, keys, whole, outputs, warps, stages = 64, 32 if size <= 64 else 16, 128, 128, 4, 3
    else:
        rows, keys, whole, outputs, warps, stages = 64, 16, 256, 256, 8, 2
    # Many tokens fill a tile by themselves, so they take no more heads than leave none of its rows idle.
    heads = min(power_of_two(shape.group) if few else shape.group & -shape.group, rows)
    dim = power_of_two(shape.dim, 16) if shape.dim <= whole else max(whole // 4, 32)
    tile = Tile(rows // heads, heads, keys, dim, min(power_of_two(shape.value_dim, 16), outputs))
    return tile, {"num_warps": warps, "num_stages": stages}


def _careful_tiling(call: Call, shape: Shape, aligned: bool) -> tuple[Tile, dict[str, int]]:
    rows = 32 if call.dtype == "float32" or shape.dim > 128 or not aligned else 64
    return Tile(rows, 1, 16, 32, min(power_of_two(shape.value_dim, 16), 64)), {"num_warps": 4, "num_stages": 1}
