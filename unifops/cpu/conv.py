from unifops.arguments import Conv
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, reclaimed
from unifops.plugin import Array, Call


def causal_conv1d(call: Call, args: Conv) -> tuple[Array, Array]:
    x, weight, bias, state, silu, dilation, tokens, donate = args
    host, (channels, width) = bridge(call), weight.shape
    out = empty(call, (tokens.batch, tokens.time, channels), call.dtype)
    if donate and (new_state := reclaimed(host, state, x, weight, bias)) is not None:
        state = new_state
    else:
        new_state = empty(call, (tokens.sequences, (width - 1) * dilation, channels), call.dtype)
    work = (tokens.batch * tokens.time + tokens.sequences) * channels * width // 8
    launch("conv.causal_conv1d", host, work, x, weight, bias, state, out, new_state, tokens, dilation, silu)
    return out, new_state
