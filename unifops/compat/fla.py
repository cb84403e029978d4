"""The functions of flash-linear-attention, on torch tensors.

A delta rule takes log gates, and returns the output and the final state, which is None unless `output_final_state`.
"""

# ruff: noqa: N803
from typing import Any

import numpy as np

import unifops
from unifops.checks import Checker
from unifops.compat.fla_delta import DeltaCall, activated_gate
from unifops.compat.fla_options import read_offsets, refuse_unknown
from unifops.compat.history import advance, last_inputs, our_activation
from unifops.padding import read_padding
from unifops.plugin import INTEGERS, Array

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "causal_conv1d_update_states",
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_gdn_gate",
    "fused_kda_gate",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_fwd",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
    "fused_recurrent_kda_fwd",
    "rotary_embedding",
]

_CHUNK_KEYWORDS = "use_gate_in_kernel", "A_log", "dt_bias", "chunk_size", "transpose_state_layout"


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The delta rule with a gate per head."""
    return DeltaCall("chunk_gated_delta_rule", locals(), *_CHUNK_KEYWORDS).result()


def fused_recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The delta rule with a gate `g` per head, a gate `gk` per key channel, both or neither."""
    return DeltaCall("fused_recurrent_gated_delta_rule", locals(), "transpose_state_layout").result()


def fused_recurrent_gated_delta_rule_fwd(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: Array | None = None,
    gv: Array | None = None,
    beta: Array | None = None,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, ...]:
    """The same, able to update `initial_state` in place and to write into `out`. `A_log` marks `g` as raw."""
    return DeltaCall(
        "fused_recurrent_gated_delta_rule_fwd", locals() | {"use_gate_in_kernel": A_log is not None}
    ).result()


def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The delta rule with a gate per key channel."""
    return DeltaCall("chunk_kda", locals(), *_CHUNK_KEYWORDS, per_key=True).result()


def fused_recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The delta rule with a gate per key channel."""
    return DeltaCall("fused_recurrent_kda", locals(), "transpose_state_layout", per_key=True).result()


def fused_recurrent_kda_fwd(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    initial_state: Array | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    ssm_state_indices: Array | None = None,
    num_accepted_tokens: Array | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    out: Array | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The same, updating `initial_state` in place.

    With `ssm_state_indices` that is a pool. Sequence n resumes from the slot in column `num_accepted_tokens[n] - 1`,
    or else 0, and leaves the state after its token t in the slot in column t.
    """
    return DeltaCall("fused_recurrent_kda_fwd", locals(), per_key=True).result()


def chunk_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    **kwargs: Any,
) -> tuple[Array, ...]:
    """The delta rule with no gate."""
    return DeltaCall("chunk_delta_rule", locals(), "chunk_size").result()


def fused_recurrent_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Array | None = None,
) -> tuple[Array, ...]:
    """The delta rule with no gate."""
    return DeltaCall("fused_recurrent_delta_rule", locals()).result()


chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule


def fused_gdn_gate(g: Array, A_log: Array, dt_bias: Array | None = None, output_dtype: Any = "float32") -> Array:
    """The log decay `-exp(A_log) * softplus(g + dt_bias)`, for `g` that ends in heads."""
    return _gate(Checker("fused_gdn_gate"), g, A_log, dt_bias, None, output_dtype, per_key=False)


def fused_kda_gate(
    g: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    output_dtype: Any = "float32",
) -> Array:
    """The same for `g` that ends in heads and key channels, or `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`."""
    return _gate(Checker("fused_kda_gate"), g, A_log, dt_bias, lower_bound, output_dtype, per_key=True)


def causal_conv1d(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    residual: Array | None = None,
    initial_state: Array | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Array, Array | None]:
    """Convolve `x`, `(batch, time, channels)`, and add `residual`. States are `(sequences, channels, width)`."""
    arguments = dict(locals())
    check, state = Checker("causal_conv1d"), None
    refuse_unknown(check, arguments)
    if backend not in ("triton", "cuda", "mix"):
        raise check.wrong_value("backend", "'triton', 'cuda' or 'mix'", repr(backend))
    _check_conv(check, x, weight, residual)
    tokens, offsets = x.flatten(2) if x.ndim > 3 else x, read_offsets(check, arguments)
    if initial_state is not None:
        check.array("initial_state", initial_state, ("sequences", "channels", "width"))
        state = initial_state[..., 1:].mT
    out, _ = unifops.causal_conv1d(
        tokens, weight, bias, state=state, activation=our_activation(activation), cu_seqlens=offsets
    )
    final = (
        last_inputs(tokens, check.sizes["width"], initial_state, offsets).contiguous() if output_final_state else None
    )
    return _with_residual(out.reshape(x.shape), residual), final


def causal_conv1d_update(
    x: Array,
    cache: Array,
    residual: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
) -> tuple[Array, Array]:
    """Convolve one token for each row of `cache`, `(sequences, channels, width)`, which is updated in place."""
    check = Checker("causal_conv1d_update")
    _check_conv(check, x, weight, residual)
    check.array("cache", cache, ("sequences", "channels", "width"))
    rows, channels, _ = cache.shape
    if x.numel() != rows * channels or channels not in (x.shape[-1], x.shape[2:].numel()):
        raise check.wrong_value("x", f"one token of {channels} channels for each of {rows} sequences", tuple(x.shape))
    out = advance(check, x.reshape(rows, 1, channels), cache, weight, bias, activation)
    return _with_residual(out.reshape(x.shape), residual), cache


def causal_conv1d_update_states(
    x: Array, state_len: int, initial_state: Array | None = None, cu_seqlens: Array | None = None
) -> Array:
    """Each sequence's last inputs, `(sequences, channels, state_len)`. A packed `x` may lack its batch axis."""
    check = Checker("causal_conv1d_update_states")
    check.array("x", x, None)
    x = x[None] if cu_seqlens is not None and x.ndim == 2 else x
    return last_inputs(x, check.integer("state_len", state_len, 0), initial_state, cu_seqlens).contiguous()


def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Array = 0,
    cu_seqlens: Array | None = None,
    chunk_indices: Array | None = None,
) -> Array:
    """Rotate `x` by rows of `cos` and `sin`, `(positions, pairs)`. Each sequence starts at its offset."""
    arguments = dict(locals())
    check = Checker("rotary_embedding")
    check.array("x", x, ("batch", "time", "heads", "dim"))
    for name, table in (("cos", cos), ("sin", sin)):
        check.array(name, table, ("positions", "pairs"))
    tokens = read_padding(check, None, None, read_offsets(check, arguments))
    if isinstance(seqlen_offsets, int):
        firsts = np.full(tokens.sequences, seqlen_offsets)
    else:
        check.array("seqlen_offsets", seqlen_offsets, ("sequences",), INTEGERS)
        firsts = check.framework.to_numpy(seqlen_offsets)
    counts = np.array(tokens.counts().tolist(), int)
    positions = np.arange(counts.sum()) + np.repeat(firsts - counts.cumsum() + counts, counts)
    if (outside := (positions < 0) | (positions >= len(cos))).any():
        raise check.wrong_value("positions", f"within the {len(cos)} rows of cos", positions[outside][0])
    real = len(positions) if tokens.packed else tokens.time
    rows = check.framework.from_numpy(positions.reshape(tokens.batch, real), x.device)
    rotated = unifops.apply_rope(x[:, :real], unifops.RopeTable(cos.detach()[rows], sin.detach()[rows], interleaved))
    if not inplace and real == tokens.time:
        return rotated
    out = x if inplace else x.new_zeros(x.shape)
    out[:, :real] = rotated
    return out


def _gate(
    check: Checker, g: Array, A_log: Array, dt_bias: Array, lower_bound: float | None, dtype: Any, *, per_key: bool
) -> Array:
    check.array("g", g, None)
    return activated_gate(check, g, A_log, dt_bias, lower_bound, per_key).to(check.framework.dtypes.get(dtype, dtype))


def _check_conv(check: Checker, x: Array, weight: Array, residual: Array | None) -> None:
    check.array("x", x, None)
    check.array("weight", weight, ("channels", "width"))
    if residual is not None:
        check.array("residual", residual, None)
        if residual.numel() != x.numel():
            raise check.wrong_value("residual", f"{tuple(x.shape)} like x", tuple(residual.shape))


def _with_residual(out: Array, residual: Array | None) -> Array:
    return out if residual is None else (out + residual.reshape(out.shape)).to(out.dtype)
