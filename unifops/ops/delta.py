from unifops.arguments import Delta
from unifops.checks import Checker, Indices
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.padding import read_padding
from unifops.plugin import Array

_KEYS = ("batch", "time", "key_heads", "key_dim")
_PER_HEAD = ("batch", "time", "value_heads")


@replayable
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
    lengths: Indices | None = None,
    mask: Indices | None = None,
    cu_seqlens: Indices | None = None,
    donate: bool = False,
) -> tuple[Array, Array]:
    """Run the gated delta rule. Per token and value head, with `a` the decay:

        S = a * S;   S += outer(k, beta * (v - k @ S));   out = scale * q @ S

    Args:
        q: Queries, `(batch, time, key_heads, key_dim)`.
        k: Keys, like `q`. Value head h uses key head `h // (value_heads // key_heads)`.
        v: Values, `(batch, time, value_heads, value_dim)`.
        beta: Write strengths, `(batch, time, value_heads)`.
        log_decay: The logarithm of `a`, shaped like `beta` or with one more axis of `key_dim`. -inf resets.
        decay: `a` itself, instead of `log_decay`; it may be zero or negative. With neither, `a` is 1.
        state: `(sequences, value_heads, key_dim, value_dim)`; zeros if omitted.
        scale: `key_dim ** -0.5` if omitted.
        qk_l2norm: First replace `q` and `k` by `x / sqrt(sum(x * x) + 1e-6)`.
        lengths: Real tokens per row, `(batch,)`; the rest is padding.
        mask: True at real tokens, `(batch, time)`.
        cu_seqlens: Offsets of the sequences packed into a batch of one, `(sequences + 1,)`.
        donate: Give up `state`, so that its memory may be reused.

    Returns:
        The output, shaped like `v` and zero at padding, and the state after each sequence's last real token.
        The state is float32, or float64 for float64 input.
    """
    check = Checker("gated_delta")
    dtype = check.array("q", q, _KEYS)
    check.array("k", k, _KEYS, (dtype,))
    check.array("v", v, ("batch", "time", "value_heads", "value_dim"), (dtype,))
    check.grouped_heads("v", "value_heads", "key_heads")
    check.not_empty("q", "key_dim")
    check.not_empty("v", "value_dim")
    check.array("beta", beta, _PER_HEAD)
    if log_decay is not None and decay is not None:
        raise check.wrong_value("the gate", "at most one of log_decay and decay", "both")
    name, gate = ("decay", decay) if log_decay is None else ("log_decay", log_decay)
    if gate is not None:
        check.array(name, gate, (*_PER_HEAD, "key_dim") if getattr(gate, "ndim", 0) > 3 else _PER_HEAD)
    scale = check.sizes["key_dim"] ** -0.5 if scale is None else check.number("scale", scale)
    tokens = read_padding(check, lengths, mask, cu_seqlens)
    if state is not None:
        check.array("state", state, ("sequences", "value_heads", "key_dim", "value_dim"))
        state = check.cast(state, "float64" if dtype == "float64" else "float32")

    qk_l2norm, donate = check.flag("qk_l2norm", qk_l2norm), check.flag("donate", donate)
    arguments = Delta(q, k, v, beta, gate, log_decay is not None, state, scale, qk_l2norm, tokens, donate)
    result: tuple[Array, Array] = dispatch(check.call(), arguments)
    return result
