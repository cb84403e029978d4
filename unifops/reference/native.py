"""Our rules around a framework's own fused ops, which know nothing of padding.

Attention and rotation have hooks inside the reference. These are the ops that a native one takes over whole.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from unifops.arguments import Delta, RopeAttention
from unifops.plugin import Array, Call
from unifops.reference import attention, delta
from unifops.reference.arrays import Arrays, aligned
from unifops.reference.sequences import Sequences

Maths: TypeAlias = Callable[[Arrays, Any], Any]


def declines(call: Call, args: Any, *, packed_attention: bool = False) -> str | None:
    """What fused ops cannot take. Packed sequences reach `Natives.attend`, but not the wrappers here."""
    if call.dtype == "float64":
        return "sums in float32, and the input is float64"
    if 0 in call.like.shape:
        return "needs at least one token"
    wrapped = call.op == "gated_delta" or (call.op == "rope_attention" and not packed_attention)
    return "takes no packed sequences" if wrapped and args.tokens.packed else None


def around_delta(native: Callable[[Arrays, Delta], tuple[Array, Array]]) -> Maths:
    """`native` gets whole rows in the dtype of sums, a state and a gate, and is not asked to normalise."""

    def maths(arrays: Arrays, args: Delta) -> tuple[Array, Array]:
        xp, sequences, state = arrays.xp, Sequences(arrays, args.tokens), delta.initial_state(arrays, args)
        q, k, v, beta = (sequences.clear(arrays.widen(x)) for x in (args.q, args.k, args.v, args.beta))
        if args.qk_l2norm:
            q, k = delta.normalised(arrays, q), delta.normalised(arrays, k)
        is_log = args.gate_is_log or args.gate is None
        gate = (
            xp.zeros_like(beta) if args.gate is None else sequences.clear(arrays.widen(args.gate), 0 if is_log else 1)
        )
        ready = args._replace(q=q, k=k, v=v, beta=beta, gate=gate, gate_is_log=is_log, state=state, qk_l2norm=False)
        out, final = native(arrays, ready)
        return arrays.narrow(sequences.clear(out)), final if sequences.whole else sequences.unless_idle(final, state)

    return maths


def around_cached_attention(native: Callable[..., tuple[Array, Array, Array]]) -> Maths:
    """`native(arrays, (q, k, v), (keys, values, capacity), lengths, counts, scoring)` appends and attends.

    It gets rotated rows that are padded on the right. It adds `counts` tokens of each to a cache that it makes
    `capacity` long, and is not asked for zeros at padding.
    """

    def maths(arrays: Arrays, args: RopeAttention) -> tuple[Array, Array, Array]:
        xp, past, tokens = arrays.xp, args.past, args.tokens
        sequences, lengths = Sequences(arrays, tokens), arrays.here(past.lengths)
        slots = sequences.per_token(lengths) + sequences.rank
        q, k = attention.rotated(sequences, args, slots, args.q, args.k)
        q, k, v = (sequences.compact(arrays.widen(x)) for x in (q, k, args.v))
        keys, values = (
            arrays.full((tokens.batch, x.shape[2], 0, x.shape[3]), 0) if held is None else arrays.widen(held)
            for x, held in ((k, past.keys), (v, past.values))
        )
        counts = xp.minimum(sequences.counts, past.capacity - lengths) if past.may_overflow else sequences.counts
        out, keys, values = native(arrays, (q, k, v), (keys, values, past.capacity), lengths, counts, args.scoring)
        out = sequences.spread(out)
        if past.may_overflow:
            out = xp.where(aligned(slots >= past.capacity, out), math.nan, out)
        return arrays.narrow(sequences.clear(out)), arrays.narrow(keys), arrays.narrow(values)

    return maths
