from unifops.arguments import Conv
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, aligned, pad, take
from unifops.reference.sequences import Sequences


def causal_conv1d(arrays: Arrays, args: Conv) -> tuple[Array, Array]:
    xp, tokens = arrays.xp, args.tokens
    channels, width = args.weight.shape
    history, time = (width - 1) * args.dilation, tokens.time
    sequences = Sequences(arrays, tokens)
    x = sequences.clear(arrays.widen(args.x))
    state = arrays.full((tokens.sequences, history, channels), 0) if args.state is None else arrays.widen(args.state)

    lags = [history - tap * args.dilation for tap in range(width)]
    if sequences.whole:
        stream = xp.concat((state, x), axis=1)
        delayed = (stream[:, history - lag : history - lag + time, :] for lag in lags)
        state = xp.take(stream, arrays.arange(history) + time, axis=1)  # a slice would keep the whole stream alive
    else:
        held = tokens.sequences * history
        earlier = pad(arrays.framework, xp.reshape(state, (held, channels)), 0, held + 1)  # never empty

        def inputs(owner: Array, rank: Array) -> Array:
            """Each sequence's inputs by rank. Negative ranks reach into its state."""
            from_state = take(xp, earlier, xp.clip((owner + 1) * history + rank, 0, held))
            return xp.where(rank[..., None] < 0, from_state, sequences.gather(x, owner, rank))

        delayed = (sequences.clear(inputs(sequences.owner, sequences.rank - lag)) if lag else x for lag in lags)
        last_ranks = sequences.counts[:, None] - history + arrays.arange(history)
        state = inputs(arrays.arange(tokens.sequences)[:, None], last_ranks)

    out = arrays.full((channels,), 0) if args.bias is None else arrays.widen(args.bias)
    for tap, past in zip(xp.unstack(arrays.widen(args.weight), axis=1), delayed, strict=True):
        out = out + tap * past
    if args.silu:
        negative = out < 0
        small = xp.exp(xp.where(negative, out, -out))  # never overflows, so neither does the gradient
        out = out * xp.where(negative, small, 1.0) / (1 + small)
    state = arrays.narrow(state)
    if args.state is not None and not (sequences.whole and time > 0):  # widening may have changed a NaN's bits
        state = xp.where(aligned(sequences.counts > 0, state), state, args.state)
    return arrays.narrow(sequences.clear(out)), state
