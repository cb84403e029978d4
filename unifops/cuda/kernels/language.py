"""What every kernel is written with: addresses, loads, stores and products that mean the same in the interpreter.

The interpreter holds bfloat16 as integers, so its arithmetic on them is garbage, and its cast to them truncates.
Kernels therefore compute in float32, and leave 16-bit numbers to the functions here.
"""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))
if INTERPRETED.value != triton.knobs.runtime.interpret:
    raise RuntimeError("unifops: TRITON_INTERPRET must be set before triton is imported, and then left as it is")


def helper(function: Any) -> Any:
    """`triton.jit` for a function that only kernels call."""
    jitted = triton.jit(function)
    # The interpreter would patch the whole language anew at each call, which takes longer than most kernels do.
    return jitted.rewrite() if INTERPRETED else jitted


@helper
def at(view, *indices):
    """Pointers to `view[indices]`, with 64-bit offsets. Indices broadcast, and those left out are 0."""
    pointers = view.data
    for axis in tl.static_range(len(indices)):
        pointers += tl.cast(indices[axis], tl.int64) * view.strides[axis]
    return pointers


@helper
def widen(x):
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@helper
def narrow(x, dtype: tl.constexpr):
    """float32 in `dtype`, rounded to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@helper
def load(pointers, mask):
    """As float32, and zero where `mask` is false."""
    return widen(tl.load(pointers, mask, other=0))


@helper
def store(pointers, x, mask):
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@helper
def operand(x, dtype: tl.constexpr):
    """`x` as `dot` will take it."""
    if x.dtype == dtype:
        return x
    else:
        return narrow(widen(x), dtype)


@helper
def split(x, dtype: tl.constexpr):
    """float32 as a sum of two 16-bit numbers, for a `dot` that must not lose what one rounding would."""
    if dtype == tl.bfloat16:  # a cast there and back would not be done in pairs, and alone it is slow
        high = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    else:
        high = widen(narrow(tl.minimum(tl.maximum(x, -65504.0), 65504.0), dtype))
    return narrow(high, dtype), narrow(x - high, dtype)


@helper
def dot(a, b, total, dtype: tl.constexpr):
    """`total + a @ b` in float32, with the operands rounded to `dtype`. `total` may be None.

    16-bit operands go to the tensor cores. float32 ones do not, since TF32 would drop 13 of their bits.
    """
    a, b = operand(a, dtype), operand(b, dtype)
    if INTERPRETED or dtype == tl.float32:
        return tl.dot(widen(a), widen(b), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@helper
def sigmoid(x):
    """`exp` and a division each guard against subnormals, at as many instructions as the rest of a conv takes."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root
