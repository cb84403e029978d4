"""`x @ weight.T`, a tile of the result to a program.

The weight is the left operand, which tensor cores take from registers: FP8 codes go from decoding straight into the
product, and a few tokens make a narrow right operand. Codes are exact in 16 bits, and a step of the sum lies within
one block, so its scale multiplies the step's float32 product and nothing is rounded early. Where there are too few
tiles to fill the GPU, several programs share each sum and `add_up` finishes it, in a fixed order.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.float8 import decode, load_scales
from unifops.cuda.kernels.language import at, dot, load, store

_BAND = tl.constexpr(8)  # tiles of tokens that run side by side, and so share a tile of the weight in the cache


@triton.jit(do_not_specialize=["count"])
def linear(
    x, weight, scales, bias, out, count, features, inputs, share,
    tile: tl.constexpr, narrow: tl.constexpr, blocks: tl.constexpr, format: tl.constexpr, capability: tl.constexpr,
):  # fmt: skip
    """`out` has a matrix for each `share` of steps. If `narrow`, operands have the dtype of `x`, and else float32."""
    dtype: tl.constexpr = x.data.dtype.element_ty if narrow else tl.float32
    across = tl.cdiv(features, tile.features)
    band, within = tl.program_id(0) // (_BAND * across) * _BAND, tl.program_id(0) % (_BAND * across)
    height = tl.minimum(tl.cdiv(count, tile.tokens) - band, _BAND)
    tokens = ((band + within % height) * tile.tokens + tl.arange(0, tile.tokens))[None, :]
    rows = (within // height * tile.features + tl.arange(0, tile.features))[:, None]
    total = tl.zeros((tile.features, tile.tokens), tl.float32)
    first = tl.program_id(1) * share
    for step in range(first, tl.minimum(first + share, tl.cdiv(inputs, tile.inputs))):
        columns = step * tile.inputs + tl.arange(0, tile.inputs)
        inside = (rows < features) & (columns[None, :] < inputs)
        left = tl.load(at(weight, rows, columns[None, :]), inside, other=0)
        right = tl.load(at(x, tokens, columns[:, None]), (tokens < count) & (columns[:, None] < inputs), other=0)
        if scales is None:
            total = dot(left, right, total, dtype)
        elif narrow:
            scale = load_scales(scales, 0, rows // blocks[0], step * tile.inputs // blocks[1], rows < features)
            total += dot(decode(left, format, capability), right, None, dtype) * scale
        else:
            scale = load_scales(scales, 0, rows // blocks[0], columns[None, :] // blocks[1], inside)
            total = dot(decode(left, format, capability).to(tl.float32) * scale, right, total, dtype)
    if bias is not None:
        total += load(at(bias, rows), rows < tl.where(first == 0, features, 0))
    store(at(out, tl.program_id(1), tokens, rows), total, (tokens < count) & (rows < features))


@triton.jit
def add_up(parts, out, count, size, tile: tl.constexpr):
    indices = tl.program_id(0) * tile + tl.arange(0, tile)
    total = tl.zeros((tile,), tl.float32)
    for part in range(count):
        total += load(at(parts, part, indices), indices < size)
    store(at(out, indices), total, indices < size)
