from typing import Any

from unifops.arguments import Attention, RopeAttention, Scoring
from unifops.cpu.frames import Table, View
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, reusable
from unifops.cpu.rope import angles
from unifops.padding import Tokens
from unifops.plugin import Array, Call, HostBridge


def attention(call: Call, args: Attention) -> Array:
    host, keys, value_dim = bridge(call), args.key_tokens, args.v.shape[3]
    source = _head_major(host, args.k), _head_major(host, args.v), keys, None
    rotation = angles(None, keys, None)
    return _attend(call, args.query_tokens, rotation, source, keys.time, value_dim, args.scoring, args.attn_mask)


def rope_attention(call: Call, args: RopeAttention) -> tuple[Array, Array, Array]:
    q, k, v, rotation, past, scoring, tokens, donate = args
    host, (_, _, key_heads, dim), value_dim = bridge(call), k.shape, v.shape[3]
    keys, values, lengths = past.keys, past.values, Table(past.lengths)
    slots = tokens.sequences, key_heads, past.capacity
    in_place = donate and keys is not None and keys.shape[2] == past.capacity
    if not (in_place and reusable(host, keys, values, q, k, v) and reusable(host, values, q, k, v)):
        keys, values = empty(call, (*slots, dim), call.dtype), empty(call, (*slots, value_dim), call.dtype)
    turns = angles(rotation, tokens, past.lengths if past.offsets is None else past.lengths + past.offsets)

    moved = tokens.batch * tokens.time + (0 if keys is past.keys else tokens.sequences * past.capacity)
    work = moved * key_heads * (dim + value_dim) // 4
    launch("rope.append", host, work, k, v, past.keys, past.values, keys, values, lengths, tokens, *turns)
    source = keys, values, Tokens(tokens.sequences, past.capacity, tokens.sequences), lengths
    return _attend(call, tokens, turns, source, past.filled, value_dim, scoring, None), keys, values


def _attend(
    call: Call,
    tokens: Tokens,
    rotation: tuple[Any, ...],
    source: tuple[Any, ...],
    keys: int,
    value_dim: int,
    scoring: Scoring,
    attn_mask: Array | None,
) -> Array:
    """`source` holds the fields of the kernel's `Keys`, of which no sequence has more than `keys`."""
    q, (batch, time, heads, dim) = call.like, call.like.shape
    out = empty(call, (batch, time, heads, value_dim), call.dtype)
    scale, causal, window, softcap, sinks = scoring
    work = batch * (time + 3) * heads * (min(keys, window or keys) + 16) * (dim + value_dim) // 100
    rules = scale, causal, window or 0, softcap or 0.0, sinks, attn_mask
    launch("attention.attend", bridge(call), work, q, out, tokens, *rotation, *source, *rules)
    return out


def _head_major(host: HostBridge, array: Array) -> View:
    """`(batch, time, heads, dim)` seen as `(batch, heads, time, dim)`, which is how a cache is laid out."""
    address, dtype, (batch, time, heads, dim), (per_row, per_token, per_head, step), unit = host.buffer(array)
    return View(array, (address, dtype, (batch, heads, time, dim), (per_row, per_head, per_token, step), unit))
