from unifops.arguments import Conv
from unifops.checks import Checker, Indices
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.padding import read_padding
from unifops.plugin import Array

MAX_HISTORY = 1 << 20


@replayable
def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    activation: str | None = None,
    dilation: int = 1,
    lengths: Indices | None = None,
    mask: Indices | None = None,
    cu_seqlens: Indices | None = None,
    donate: bool = False,
) -> tuple[Array, Array]:
    """Convolve each channel with its own recent past.

    Args:
        x: Inputs, `(batch, time, channels)`.
        weight: Taps, `(channels, width)`, oldest first.
        bias: `(channels,)`.
        state: Earlier inputs, `(sequences, (width - 1) * dilation, channels)`, oldest first; zeros if omitted.
        activation: None or "silu".
        dilation: Real tokens from one tap to the next.
        lengths: Real tokens per row, `(batch,)`; the rest is padding.
        mask: True at real tokens, `(batch, time)`.
        cu_seqlens: Offsets of the sequences packed into a batch of one, `(sequences + 1,)`.
        donate: Give up `state`, so that its memory may be reused.

    Returns:
        The output, zero at padding, and the state after each sequence's last real token, both in the dtype of `x`.
    """
    check = Checker("causal_conv1d")
    dtype = check.array("x", x, ("batch", "time", "channels"))
    check.array("weight", weight, ("channels", "width"))
    check.not_empty("weight", "width")
    if bias is not None:
        check.array("bias", bias, ("channels",))
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise check.wrong_value("activation", "None or 'silu'", repr(activation))
    dilation = check.integer("dilation", dilation, 1, MAX_HISTORY)
    history = check.sizes["history"] = (check.sizes["width"] - 1) * dilation
    if history > MAX_HISTORY:
        raise check.wrong_value("(width - 1) * dilation", f"at most {MAX_HISTORY}", history)
    tokens = read_padding(check, lengths, mask, cu_seqlens)
    if state is not None and check.array("state", state, ("sequences", "history", "channels")) != dtype:
        state = check.cast(state, dtype)
    call = check.call()
    if call.needs_grad and state is not None:  # callers write the new state over it before the backward pass reads it
        state = check.framework.xp.concat((state,), axis=0)

    arguments = Conv(x, weight, bias, state, activation is not None, dilation, tokens, check.flag("donate", donate))
    result: tuple[Array, Array] = dispatch(call, arguments)
    return result
