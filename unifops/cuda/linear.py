from typing import NamedTuple

from unifops.arguments import Blocks, Linear, WideLinear
from unifops.cuda.fp8 import as_bytes
from unifops.cuda.launch import gpu, launch, power_of_two, splits, tiles
from unifops.cuda.memory import empty, in_vectors, merged
from unifops.plugin import Array, Call

_LEAST_SHARE = 512  # inputs that make a program worth starting


class Tile(NamedTuple):
    tokens: int
    features: int
    inputs: int


def linear(call: Call, args: WideLinear) -> Array:
    x, weight, bias = args
    return _product(call, x, weight, None, bias, None, 64 if weight.dtype == x.dtype else 0)


def fp8_linear(call: Call, args: Linear) -> Array:
    (codes, scales), blocks = as_bytes(call, args.weight), args.weight.blocks
    step = 128 if blocks.columns >= codes.shape[1] else min(blocks.columns & -blocks.columns, 128)
    return _product(call, args.x, codes, scales[None, ...], args.bias, blocks, step)


def _product(
    call: Call, x: Array, weight: Array, scales: Array | None, bias: Array | None, blocks: Blocks | None, step: int
) -> Array:
    """`step` is how many inputs may be multiplied at once in the dtype of `x`."""
    xp, (features, inputs) = call.framework.xp, weight.shape
    out, x = empty(call, (*x.shape[:-1], features), call.dtype), merged(call, x, 1)
    count, narrow = x.shape[0], call.dtype != "float32" and step >= 16
    if not (in_vectors(call, x) and in_vectors(call, weight)):
        tile = Tile(16 if count <= 16 else 32, 64, min(step, 32) if narrow else 16)
    elif not narrow:
        tile = Tile(16 if count <= 16 else 64, 64, 32 if (count <= 16 if blocks is None else step >= 32) else 16)
    elif count <= 64:
        tile = Tile(power_of_two(count, 16), 64, step if count <= 32 else min(step, 64))
    else:
        tile = Tile(128 if gpu(call).capability == 90 else 64, 128, min(step, 64))
    programs, steps = tiles(count, tile.tokens) * tiles(features, tile.features), tiles(inputs, tile.inputs)
    shares = splits(call, programs, inputs // _LEAST_SHARE)
    parts = merged(call, out, 1)[None, ...] if shares == 1 else empty(call, (shares, count, features), "float32")
    launch(
        call, "linear.linear", (programs, shares), x, weight, scales, bias, parts, count, features, inputs,
        tiles(steps, shares), tile=tile, narrow=narrow, blocks=blocks and blocks[:2], format=blocks and blocks.format,
        capability=gpu(call).capability, num_warps=tile.features // 16, num_stages=4 if narrow and count <= 16 else 3,
        maxnreg=255,  # or ptxas spills a few to stay at 128
    )  # fmt: skip
    if shares > 1:
        size = count * features
        flat = xp.reshape(parts, (shares, size)), xp.reshape(out, (size,))
        launch(call, "linear.add_up", (tiles(size, 512),), *flat, shares, size, tile=512)
    return out
