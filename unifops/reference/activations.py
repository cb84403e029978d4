from unifops.plugin import Array
from unifops.reference.arrays import Arrays


def silu(arrays: Arrays, x: Array) -> Array:
    xp = arrays.xp
    if hasattr(xp, "silu") and not arrays.call.traced:
        return xp.silu(x)
    if hasattr(xp, "logistic"):
        return x * xp.logistic(x)
    if arrays.forward_only:
        return x / (1 + xp.exp(-x))
    negative = x < 0
    small = xp.exp(xp.where(negative, x, -x))  # never overflows, so neither does the gradient
    return x * xp.where(negative, small, 1.0) / (1 + small)
