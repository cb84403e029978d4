"""The gated delta rule."""

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import Array, accumulator
from .padding import Padding, Sequence


def gated_delta(
    q: Array,
    k: Array,
    v: Array,
    *,
    beta: Array,
    log_decay: Array | None = None,
    decay: Array | None = None,
    state: Array | None = None,
    scale: float | None = None,
    qk_l2norm: bool = False,
    **padding: ArrayLike | None,
) -> tuple[Array, Array]:
    batch = Padding(q.shape, **padding)
    (key_heads, key_dim), (heads, value_dim) = k.shape[2:], v.shape[2:]
    key_head = np.arange(heads) // (heads // key_heads)
    states = np.zeros((len(batch.sequences), heads, key_dim, value_dim))
    if state is not None:
        states[:] = state.astype(accumulator(q.dtype))
    if decay is None:
        decay = np.ones(beta.shape) if log_decay is None else np.exp(log_decay.astype(np.float64))

    def solo(sequence: Sequence) -> Array:
        queries, keys = sequence.of(q)[:, key_head], sequence.of(k)[:, key_head]
        values, betas, gates = sequence.of(v), sequence.of(beta), sequence.of(decay)
        if qk_l2norm:
            queries, keys = _normalize(queries), _normalize(keys)
        memory = states[sequence.number]
        out = np.zeros(values.shape)
        for t in range(len(out)):
            memory *= gates[t].reshape(heads, -1, 1)  # one gate per head, or per key channel
            error = values[t] - np.einsum("hk,hkv->hv", keys[t], memory)
            memory += np.einsum("hk,hv->hkv", keys[t], betas[t, :, None] * error)
            out[t] = np.einsum("hk,hkv->hv", queries[t], memory)
        return out * (key_dim**-0.5 if scale is None else scale)

    return batch.run(solo, (heads, value_dim)), states


def _normalize(x: Array) -> Array:
    norm: Array = np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
    return x / norm
