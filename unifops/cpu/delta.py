import math

from unifops.arguments import Delta
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, reclaimed
from unifops.plugin import Array, Call


def gated_delta(call: Call, args: Delta) -> tuple[Array, Array]:
    q, k, v, beta, gate, gate_is_log, state, scale, qk_l2norm, tokens, donate = args
    host, (batch, time, heads, value_dim) = bridge(call), v.shape
    out, head_states = empty(call, (batch, time, heads, value_dim), call.dtype), (heads, q.shape[3], value_dim)
    if donate and (new_state := reclaimed(host, state, q, k, v, beta, gate)) is not None:
        state = new_state
    else:
        new_state = empty(call, (tokens.sequences, *head_states), "float32")
    work = (batch * time + tokens.sequences) * math.prod(head_states) // 16
    operands = q, k, v, beta, gate, state, out, new_state
    launch("delta.gated_delta", host, work, *operands, tokens, scale, gate_is_log, qk_l2norm)
    return out, new_state
