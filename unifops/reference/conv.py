from unifops.arguments import Conv
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take
from unifops.reference.sequences import Sequences


def causal_conv1d(arrays: Arrays, args: Conv) -> tuple[Array, Array]:
    xp, tokens, (channels, width) = arrays.xp, args.tokens, args.weight.shape
    sequences, history = Sequences(arrays, tokens), (width - 1) * args.dilation
    x = sequences.clear(arrays.widen(args.x))
    state = arrays.full((tokens.sequences, history, channels), 0) if args.state is None else arrays.widen(args.state)

    lags = [(width - 1 - tap) * args.dilation for tap in range(width)]
    rows, last_ranks = arrays.arange(tokens.sequences)[:, None], sequences.counts[:, None] + arrays.arange(history)
    if tokens.packed:
        owner, rank = sequences.owner, sequences.rank
        delayed = (sequences.clear(_inputs(sequences, x, state, owner, rank - lag)) if lag else x for lag in lags)
        last = _inputs(sequences, x, state, rows, last_ranks - history)
    else:
        stream, length = xp.concat((state, sequences.compact(x)), axis=1), history + tokens.time
        delayed = (stream[:, history - lag : length - lag, :] for lag in lags)
        last = take(xp, xp.reshape(stream, (tokens.batch * length, channels)), rows * length + last_ranks)

    first, *rest = (
        tap * past for tap, past in zip(xp.unstack(arrays.widen(args.weight), axis=1), delayed, strict=True)
    )
    out = sum(rest, first if args.bias is None else first + arrays.widen(args.bias))
    out, state = _silu(arrays, out) if args.silu else out, arrays.narrow(last)
    if args.state is not None and args.state.dtype != arrays.wide:  # widening may have changed a NaN's bits
        state = xp.where(aligned(sequences.counts > 0, state), state, args.state)
    return arrays.narrow(sequences.clear(out if tokens.packed else sequences.spread(out))), state


def _inputs(sequences: Sequences, x: Array, state: Array, owner: Array, rank: Array) -> Array:
    """Each sequence's inputs by rank. Negative ranks reach into its state."""
    xp, (count, history, channels) = sequences.arrays.xp, state.shape
    held = count * history
    earlier = pad(sequences.arrays.framework, xp.reshape(state, (held, channels)), 0, held + 1)  # never empty
    from_state = take(xp, earlier, xp.clip((owner + 1) * history + rank, 0, held))
    return xp.where(rank[..., None] >= 0, sequences.gather(x, owner, rank), from_state)


def _silu(arrays: Arrays, x: Array) -> Array:
    xp = arrays.xp
    # A plugin may add this to its namespace. torch's own sigmoid will not do: its last bit depends on the position.
    if hasattr(xp, "logistic"):
        return x * xp.logistic(x)
    negative = x < 0
    small = xp.exp(xp.where(negative, x, -x))  # never overflows, so neither does the gradient
    return x * xp.where(negative, small, 1.0) / (1 + small)
