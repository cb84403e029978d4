"""The causal convolution."""

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import Array
from .padding import Padding, Sequence


def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **padding: ArrayLike | None,
) -> tuple[Array, Array]:
    batch = Padding(x.shape, **padding)
    channels, width = weight.shape
    reach = (width - 1) * dilation
    states = np.zeros((len(batch.sequences), reach, channels))
    if state is not None:
        states[:] = state.astype(x.dtype)
    taps = weight.astype(np.float64).T

    def solo(sequence: Sequence) -> Array:
        time = len(sequence.tokens)
        history = np.concatenate([states[sequence.number], sequence.of(x)])
        states[sequence.number] = history[time:]
        out = np.zeros((time, channels))
        for t in range(time):
            out[t] = (taps * history[t : t + reach + 1 : dilation]).sum(axis=0)
        if bias is not None:
            out += bias.astype(np.float64)
        if activation == "silu":
            out *= np.exp(-np.logaddexp(0, -out))
        return out

    with np.errstate(invalid="ignore"):
        return batch.run(solo, (channels,)), states
