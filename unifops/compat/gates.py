"""The delta rule's gates from a layer's raw projections, as flash-linear-attention and mlx-lm both define them."""

from typing import Any

from unifops.plugin import Array


def log_decay(xp: Any, raw: Array, log_rate: Array | None, bias: Array | None, lower_bound: float | None) -> Array:
    """`-rate * softplus(raw + bias)`, or `lower_bound * sigmoid(rate * (raw + bias))`, in float32."""
    x = xp.astype(raw, xp.float32)
    x = x if bias is None else x + bias
    rate = 1.0 if log_rate is None else xp.exp(xp.astype(log_rate, xp.float32))
    return -rate * xp.logaddexp(x, xp.zeros_like(x)) if lower_bound is None else lower_bound * xp.sigmoid(rate * x)


def write_strength(xp: Any, logits: Array, doubled: bool) -> Array:
    """Beta, in float32. Doubling it allows negative eigenvalues."""
    beta = xp.sigmoid(xp.astype(logits, xp.float32))
    return 2 * beta if doubled else beta
