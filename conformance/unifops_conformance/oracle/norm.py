"""The RMS norm."""

import numpy as np

from .dtypes import Array


def rms_norm(x: Array, weight: Array, *, gate: Array | None = None, offset: float = 0.0, eps: float = 1e-6) -> Array:
    x = x.astype(np.float64)
    out: Array = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * (offset + weight.astype(np.float64))
    if gate is not None:
        gate = gate.astype(np.float64)
        out *= gate * np.exp(-np.logaddexp(0, -gate))
    return out
