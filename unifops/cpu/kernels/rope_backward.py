"""A rotation's gradient, which is the cotangent turned the other way."""

from unifops.cpu.kernels.matrices import scale_line
from unifops.cpu.kernels.native import inline
from unifops.cpu.kernels.rope import Angles, Turn, aim, new_turn, rotate
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import Tensor, narrow, row, widen
from unifops.cpu.kernels.tokens import Sequence, Tokens, locate

_TOKENS = 16


@inline
def aim_back(turn: Turn, angles: Angles, sequence: Sequence, rank: int) -> None:
    aim(turn, angles, sequence, rank)
    scale_line(turn.sin, turn.sin, -1.0, turn.pairs)


@kernel
def apply_rope(worker: Worker, d_out: Tensor, d_x: Tensor, tokens: Tokens, angles: Angles) -> None:
    batch, time, heads, dim = d_x.shape
    turn, values = new_turn(worker, angles), scratch(worker, dim)
    for task in tasks(worker, ceil_div(batch * time, _TOKENS)):
        for index in range(task * _TOKENS, min((task + 1) * _TOKENS, batch * time)):
            sequence, t = locate(tokens, index)
            aim_back(turn, angles, sequence, t)
            for head in range(heads):
                widen(values, row(d_out, sequence.row, t, head), dim)
                rotate(values, turn)
                narrow(row(d_x, sequence.row, t, head), values, dim)
