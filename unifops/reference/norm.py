from unifops.arguments import Norm
from unifops.plugin import Array
from unifops.reference.activations import silu
from unifops.reference.arrays import Arrays


def rms_norm(arrays: Arrays, args: Norm) -> Array:
    xp, x, weight = arrays.xp, arrays.widen(args.x), arrays.widen(args.weight)
    out = x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / weight.shape[0] + args.eps) * (weight + args.offset)
    return arrays.narrow(out if args.gate is None else out * silu(arrays, arrays.widen(args.gate)))
