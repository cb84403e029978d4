"""Adds a fast path: the conv's decode step on NumPy, which also serves the float64 that the kernels decline."""

import numpy as np

from unifops.arguments import Conv
from unifops.plugin import Call, HostArray, Implementation


def declines(call: Call, args: Conv) -> str | None:
    if args.tokens.time != 1 or args.tokens.starts is not None:
        return "takes one unpadded token per row"
    if args.state is None:
        return "needs a state"
    return None


def step(call: Call, args: Conv) -> tuple[HostArray, HostArray]:
    wide = np.promote_types(args.x.dtype, np.float32)
    window = np.concatenate([args.state, args.x], axis=1)
    out = np.einsum("bwc,cw->bc", window[:, :: args.dilation].astype(wide), args.weight.astype(wide))
    if args.bias is not None:
        out += args.bias.astype(wide)
    if args.silu:
        out *= np.exp(-np.logaddexp(0, -out))
    return out[:, None].astype(args.x.dtype), window[:, 1:]


IMPLEMENTATIONS = [
    Implementation("causal_conv1d", "step", step, declines, serves=lambda each: each.name == "numpy", priority=-1)
]
