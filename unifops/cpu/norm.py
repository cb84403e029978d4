import math

from unifops.arguments import Norm
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty, merged
from unifops.plugin import Array, Call


def rms_norm(call: Call, args: Norm) -> Array:
    x, weight, gate, offset, eps = args
    out = empty(call, tuple(x.shape), call.dtype)
    rows = (None if array is None else merged(call, array, 1) for array in (x, gate, out))
    launch("norm.rms_norm", bridge(call), math.prod(x.shape) // 4, *rows, weight, offset, eps)
    return out
