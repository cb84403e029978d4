from unifops.arguments import Conv
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take
from unifops.reference.sequences import Sequences


def causal_conv1d(arrays: Arrays, args: Conv) -> tuple[Array, Array]:
    xp, time, width = arrays.xp, args.tokens.time, args.weight.shape[1]
    sequences, state = Sequences(arrays, args.tokens), initial_state(arrays, args)
    x, history = sequences.clear(arrays.widen(args.x)), state.shape[1]
    lags = [(width - 1 - tap) * args.dilation for tap in range(width)]
    if sequences.whole:
        stream = xp.concat((state, x), axis=1)
        delayed = (stream[:, history - lag : history - lag + time, :] for lag in lags)
        last = xp.take(stream, arrays.arange(history) + time, axis=1)  # a slice would keep the whole stream alive
    else:
        owner, rank = sequences.owner, sequences.rank
        delayed = (sequences.clear(_inputs(sequences, x, state, owner, rank - lag)) if lag else x for lag in lags)
        last = last_inputs(sequences, x, state)

    first, *rest = (
        tap * past for tap, past in zip(xp.unstack(arrays.widen(args.weight), axis=1), delayed, strict=True)
    )
    out = sum(rest, first if args.bias is None else first + arrays.widen(args.bias))
    return results(sequences, args, _silu(arrays, out) if args.silu else out, last)


def initial_state(arrays: Arrays, args: Conv) -> Array:
    shape = args.tokens.sequences, (args.weight.shape[1] - 1) * args.dilation, args.x.shape[2]
    return arrays.full(shape, 0) if args.state is None else arrays.widen(args.state)


def last_inputs(sequences: Sequences, x: Array, state: Array) -> Array:
    arrays, (count, history, _) = sequences.arrays, state.shape
    ranks = sequences.counts[:, None] - history + arrays.arange(history)
    return _inputs(sequences, x, state, arrays.arange(count)[:, None], ranks)


def results(sequences: Sequences, args: Conv, out: Array, state: Array) -> tuple[Array, Array]:
    arrays = sequences.arrays
    state = arrays.narrow(state)
    if args.state is not None and args.state.dtype != arrays.wide:  # widening may have changed a NaN's bits
        state = arrays.xp.where(aligned(sequences.counts > 0, state), state, args.state)
    return arrays.narrow(sequences.clear(out)), state


def _inputs(sequences: Sequences, x: Array, state: Array, owner: Array, rank: Array) -> Array:
    """Each sequence's inputs by rank. Negative ranks reach into its state."""
    xp, (count, history, channels) = sequences.arrays.xp, state.shape
    held = count * history
    earlier = pad(sequences.arrays.framework, xp.reshape(state, (held, channels)), 0, held + 1)  # never empty
    from_state = take(xp, earlier, xp.clip((owner + 1) * history + rank, 0, held))
    return xp.where(rank[..., None] >= 0, sequences.gather(x, owner, rank), from_state)


def _silu(arrays: Arrays, x: Array) -> Array:
    xp = arrays.xp
    if hasattr(xp, "sigmoid"):  # not in the standard, but one pass where this takes six
        return x * xp.sigmoid(x)
    negative = x < 0
    small = xp.exp(xp.where(negative, x, -x))  # never overflows, so neither does the gradient
    return x * xp.where(negative, small, 1.0) / (1 + small)
