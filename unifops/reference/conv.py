from collections.abc import Callable, Iterator
from typing import TypeAlias

from unifops.arguments import Conv
from unifops.plugin import Array
from unifops.reference.activations import silu
from unifops.reference.arrays import Arrays, take
from unifops.reference.sequences import Sequences

_Filter: TypeAlias = Callable[[Iterator[Array]], Array]
"""From each tap's inputs, oldest first, to the output."""


def causal_conv1d(arrays: Arrays, args: Conv) -> tuple[Array, Array]:
    sequences, shape = Sequences(arrays, args.tokens), (args.tokens.sequences, _history(args), args.weight.shape[0])
    state = arrays.full(shape, 0) if args.state is None else arrays.widen(args.state)
    out, last = (_whole if sequences.whole else _padded)(sequences, args, state, _filter(arrays, args))
    if args.state is not None and args.state.dtype != arrays.wide:  # widening may have changed a NaN's bits
        last = sequences.unless_idle(last, args.state)
    return out, last


def _history(args: Conv) -> int:
    return int((args.weight.shape[1] - 1) * args.dilation)


def _whole(sequences: Sequences, args: Conv, state: Array, filtered: _Filter) -> tuple[Array, Array]:
    """Each tap reads a slice of the state followed by the input."""
    arrays, xp, time, history = sequences.arrays, sequences.arrays.xp, args.tokens.time, _history(args)

    def stream(start: int, stop: int) -> Array:
        """The inputs from `start` to `stop`, after the history that they need."""
        if start > history:
            return arrays.widen(args.x[:, start - history : stop, :])
        return xp.concat((state[:, start:, :], arrays.widen(args.x[:, :stop, :])), axis=1)

    def outputs(inputs: Array) -> Array:
        length = inputs.shape[1] - history
        return filtered(inputs[:, at : at + length, :] for at in range(0, history + 1, args.dilation))

    if arrays.call.traced:  # where comparing the time with the history would tie the trace to the answer
        inputs = stream(0, time)
        return outputs(inputs), arrays.narrow(inputs[:, time:, :])
    out = arrays.in_slabs(lambda start, stop: outputs(stream(start, stop)), args.x.shape, 1)
    last = state[:, min(time, history) :, :], arrays.widen(args.x[:, max(time - history, 0) :, :])
    return out, arrays.narrow(xp.concat(last, axis=1))


def _padded(sequences: Sequences, args: Conv, state: Array, filtered: _Filter) -> tuple[Array, Array]:
    """Each tap gathers what the real tokens read from one pool: a row of zeros, the states, and the input."""
    arrays, xp, (count, history, channels) = sequences.arrays, sequences.arrays.xp, state.shape
    parts = arrays.full((1, channels), 0), xp.reshape(state, (count * history, channels)), sequences.flat(args.x)
    pool = xp.concat([arrays.widen(part) for part in parts], axis=0)

    def source(owner: Array, rank: Array) -> Array:
        """Negative ranks reach into the state."""
        return 1 + xp.where(rank < 0, (owner + 1) * history + rank, count * history + sequences.position(owner, rank))

    def outputs(start: int, stop: int) -> Array:
        return filtered(take(xp, pool, each) for each in xp.unstack(sources[:, start:stop]))

    real, owner, rank = map(sequences.listed, (sequences.real, sequences.owner, sequences.rank))
    lags = history - arrays.arange(args.weight.shape[1])[:, None] * args.dilation
    sources = xp.where(real, source(owner, rank - lags), 0)
    out = arrays.in_slabs(outputs, (real.shape[0], channels), 0)
    last = source(arrays.arange(count)[:, None], sequences.counts[:, None] - history + arrays.arange(history))
    return sequences.unlisted(out), arrays.narrow(take(xp, pool, last))


def _filter(arrays: Arrays, args: Conv) -> _Filter:
    xp, bias = arrays.xp, None if args.bias is None else arrays.widen(args.bias)
    taps = xp.unstack(xp.stack(xp.unstack(arrays.widen(args.weight), axis=1)))  # copied, since strides stop vectors

    def filtered(delayed: Iterator[Array]) -> Array:
        out = taps[0] * next(delayed)
        for tap, inputs in zip(taps[1:], delayed, strict=True):
            out = arrays.add_product(out, tap, inputs)
        out = out if bias is None else out + bias
        return arrays.narrow(silu(arrays, out) if args.silu else out)

    return filtered
