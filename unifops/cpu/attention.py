from typing import Any

from unifops.arguments import Attention, RopeAttention, Scoring
from unifops.cpu.frames import Table, View
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, reclaimed
from unifops.cpu.rope import Angles, angles
from unifops.cpu.tape import recording
from unifops.padding import Tokens
from unifops.plugin import Array, Call, HostBridge
from unifops.rotary import Rope


def attention(call: Call, args: Attention) -> Array:
    host, keys, out = bridge(call), args.key_tokens, empty(call, (*args.q.shape[:3], args.v.shape[3]), call.dtype)
    source = _head_major(host, args.k), _head_major(host, args.v), keys, None
    _attend(call, out, args.query_tokens, Angles(), source, keys.time, args.scoring, args.attn_mask)
    return out


def rope_attention(call: Call, args: RopeAttention) -> tuple[Array, Array, Array]:
    q, k, v, rotation, past, scoring, tokens, donate = args
    host, (_, _, key_heads, dim), value_dim = bridge(call), k.shape, v.shape[3]
    out, lengths = empty(call, (*q.shape[:3], value_dim), call.dtype), Table(past.lengths, advances=True)
    turns = angles(rotation, tokens, past.lengths if past.offsets is None else past.lengths + past.offsets)
    has_room = past.keys is not None and past.keys.shape[2] == past.capacity
    by_length = rotation is not None and isinstance(rotation.rope, Rope) and rotation.rope.spectrum.context is not None
    if has_room and not by_length and (tape := recording.get()):
        tape.longest = (past.capacity - tokens.counts()).tolist()
    inputs = q, k, v, scoring.sinks, turns.cos, turns.sin

    def old_and_new(old: Array | None, other: Array | None, size: int) -> tuple[Array | None, Array]:
        if donate and has_room and (kept := reclaimed(host, old, other, *inputs)) is not None:
            return kept, kept
        return old, empty(call, (tokens.sequences, key_heads, past.capacity, size), call.dtype)

    old_keys, keys = old_and_new(past.keys, past.values, dim)
    old_values, values = old_and_new(past.values, old_keys, value_dim)
    moved = tokens.batch * tokens.time + (0 if keys is old_keys else tokens.sequences * past.capacity)
    work = moved * key_heads * (dim + value_dim) // 4
    launch("rope.append", host, work, k, v, old_keys, old_values, keys, values, lengths, tokens, *turns)
    source = keys, values, Tokens(tokens.sequences, past.capacity, tokens.sequences), lengths
    _attend(call, out, tokens, turns, source, past.filled, scoring, None)
    return out, keys, values


def _attend(
    call: Call,
    out: Array,
    tokens: Tokens,
    rotation: Angles,
    source: tuple[Any, ...],
    keys: int,
    scoring: Scoring,
    attn_mask: Array | None,
) -> None:
    """`source` holds the fields of the kernel's `Keys`, of which no sequence has more than `keys`."""
    q, (batch, time, heads, dim) = call.like, call.like.shape
    scale, causal, window, softcap, sinks = scoring
    work = batch * (time + 3) * heads * (min(keys, window or keys) + 16) * (dim + out.shape[3]) // 100
    rules = scale, causal, window or 0, softcap or 0.0, sinks, attn_mask
    launch("attention.attend", bridge(call), work, q, out, tokens, *rotation, *source, *rules)


def _head_major(host: HostBridge, array: Array) -> View:
    """`(batch, time, heads, dim)` seen as `(batch, heads, time, dim)`, which is how a cache is laid out."""
    address, dtype, (batch, time, heads, dim), (per_row, per_token, per_head, step), unit = host.buffer(array)
    return View(array, (address, dtype, (batch, heads, time, dim), (per_row, per_head, per_token, step), unit))
