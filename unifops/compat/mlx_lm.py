"""The functions of `mlx_lm.models.gated_delta`. States end in `(value_dim, key_dim)`, and q is not scaled."""

# ruff: noqa: N803
from contextlib import nullcontext
from typing import Any

import unifops
from unifops.checks import Checker
from unifops.compat import gates
from unifops.plugin import Array

__all__ = [
    "compute_g",
    "compute_lower_bound_g",
    "gated_delta_kernel",
    "gated_delta_ops",
    "gated_delta_update",
    "normalize_qk",
]


def gated_delta_update(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    A_log: Array,
    dt_bias: Array,
    state: Array | None = None,
    mask: Array | None = None,
    *,
    use_kernel: bool = True,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
) -> tuple[Array, Array]:
    """The delta rule on the raw gate `a` and beta's logits `b`. Without `use_kernel`, the reference runs."""
    xp = _namespace("gated_delta_update", q=q, a=a, b=b)
    beta, log_decay = gates.write_strength(xp, b, allow_neg_eigval), gates.log_decay(xp, a, A_log, dt_bias, lower_bound)
    with nullcontext() if use_kernel else unifops.use("reference"):
        return _run("gated_delta_update", q, k, v, state, mask, beta=beta, log_decay=log_decay)


def gated_delta_ops(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None = None, mask: Array | None = None
) -> tuple[Array, Array]:
    """The delta rule on the linear gate `g`. A 16-bit state stays so only if all that updates it has its dtype."""
    out, new = _run("gated_delta_ops", q, k, v, state, mask, beta=beta, decay=g)
    if state is not None and {each.dtype for each in (k, v, g, beta)} == {state.dtype}:
        new = new.astype(state.dtype)
    return out, new


def gated_delta_kernel(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array, mask: Array | None = None
) -> tuple[Array, Array]:
    """The delta rule on the linear gate `g`. The state keeps its dtype."""
    _namespace("gated_delta_kernel", state=state)
    out, new = _run("gated_delta_kernel", q, k, v, state, mask, beta=beta, decay=g)
    return out, new.astype(state.dtype)


def compute_g(A_log: Array, a: Array, dt_bias: Array) -> Array:
    """The linear gate `exp(-exp(A_log) * softplus(a + dt_bias))`."""
    return gates.log_decay(_namespace("compute_g", a=a), a, A_log, dt_bias, None).exp()


def compute_lower_bound_g(A_log: Array, a: Array, dt_bias: Array, lower_bound: float) -> Array:
    """The linear gate `exp(lower_bound * sigmoid(exp(A_log) * (a + dt_bias)))`."""
    return gates.log_decay(_namespace("compute_lower_bound_g", a=a), a, A_log, dt_bias, lower_bound).exp()


def normalize_qk(q: Array, k: Array, *, inv_scale: float, eps: float) -> tuple[Array, Array]:
    """For an `inv_scale` of `key_dim ** -0.5`: k of unit length, and q of length `inv_scale`."""
    norm = _namespace("normalize_qk", q=q, k=k).fast.rms_norm
    q, k = (norm(x, None, eps * inv_scale**2) for x in (q, k))
    return q * inv_scale**2, k * inv_scale


def _namespace(op: str, **arrays: Array) -> Any:
    check = Checker(op)
    for name, array in arrays.items():
        check.array(name, array, None)
    return check.framework.xp


def _run(
    op: str, q: Array, k: Array, v: Array, state: Array | None, mask: Array | None, **gating: Any
) -> tuple[Array, Array]:
    check = Checker(op)
    keys = "batch", "time", "key_heads", "key_dim"
    dtypes = {check.array("q", q, keys), check.array("k", k, keys)}
    dtypes.add(check.array("v", v, ("batch", "time", "value_heads", "value_dim")))
    if state is not None:
        check.array("state", state, ("batch", "value_heads", "value_dim", "key_dim"))
        state = state.swapaxes(2, 3)  # a view, which undoes the one that the last call returned
    inputs = (q, k, v) if len(dtypes) == 1 else [check.cast(x, "float32") for x in (q, k, v)]
    out, state = unifops.gated_delta(*inputs, state=state, scale=1.0, mask=mask, **gating)
    return check.cast(out, check.dtype), state.swapaxes(2, 3)
