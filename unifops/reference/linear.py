from unifops.arguments import WideLinear
from unifops.plugin import Array
from unifops.reference.arrays import Arrays


def linear(arrays: Arrays, args: WideLinear) -> Array:
    out = arrays.widen(args.x) @ arrays.widen(args.weight).mT
    return arrays.narrow(out if args.bias is None else out + arrays.widen(args.bias))
