"""bfloat16 two to a lane, for processors that multiply such pairs at twice the rate of float32.

The products are exact and summed in float32. Every FP8 code is a bfloat16 too, which a table finds.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from unifops.cpu.frames import KINDS
from unifops.cpu.kernels.native import BF16, F32, I8, Scalar, Value, Vec, builder, call, constant, read, shuffle
from unifops.cpu.kernels.simd import fma
from unifops.cpu.target import LANES, has
from unifops.float8 import FORMATS, Format

HAS_PAIRS = has("avx512bf16") and has("avx512vbmi")
PAIR_STEP = 4 * LANES
"""Elements in two vectors of pairs."""


def add_pairs(a: Vec, b: Vec, total: Vec) -> Vec:
    if not HAS_PAIRS:  # never run, but Numba compiles both sides of a branch
        return fma(a, b, total)
    pairs = (Value(builder().bitcast(each.ir, ir.VectorType(BF16, 2 * LANES))) for each in (a, b))
    return call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def _look_up(table: list[int], codes: Vec) -> Vec:
    """A byte for the low seven bits of each code."""
    if not HAS_PAIRS:
        return codes
    low, high = (constant(half, I8, PAIR_STEP) for half in (table[:PAIR_STEP], table[PAIR_STEP:]))
    return call("llvm.x86.avx512.vpermi2var.qi.512", codes.type, low, codes, high)


def _from_codes(format: Format, address: Scalar, at: Scalar) -> Vec:
    codes, octets = read(address + at, I8, PAIR_STEP), format.values()[:128].view("u1").tolist()
    low, high = _look_up(octets[2::4], codes), _look_up(octets[3::4], codes) | codes & 0x80
    return shuffle(low, [lane // 2 + lane % 2 * PAIR_STEP for lane in range(2 * PAIR_STEP)], high).view(F32)


PAIR_LOADERS: dict[int, Callable[[Scalar, Scalar], Vec]] = {
    KINDS["bfloat16"]: lambda address, at: read(address + 2 * at, F32, 2 * LANES),
    **{KINDS[each.dtype]: partial(_from_codes, each) for each in FORMATS.values()},
}
"""By kind, `load(address, at)`: `PAIR_STEP` elements of a dense row, from number `at` on."""
