"""Operations on vectors of float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from unifops.cpu.kernels.native import (
    F32,
    F64,
    I32,
    Floats,
    Scalar,
    Value,
    Variable,
    Vec,
    builder,
    call,
    constant,
    loop,
    matched,
    primitive,
    read,
    shuffle,
    write,
)
from unifops.cpu.target import LANES, STRIP

_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number, plus the exponent bias, in the low bits


@primitive
def load(source: Floats) -> Vec:
    return read(source, F32, LANES)


@primitive
def load_strip(source: Floats) -> Vec:
    return read(source, F32, STRIP)


@primitive
def store(target: Floats, value: Vec) -> None:
    write(target, value)


@primitive
def splat(number: Scalar) -> Vec:
    return constant(number, F32, LANES)


def vectors_of(wide: Vec) -> list[Vec]:
    return [shuffle(wide, range(at, at + LANES)) for at in range(0, wide.lanes, LANES)]


@primitive
def lanes_below(count: Scalar) -> Vec:
    """True in the first `count` lanes. `count` may be negative, and must fit 32 bits."""
    return constant(list(range(LANES)), I32, LANES) < count


@primitive
def where(condition: Vec, chosen: Vec, otherwise: Vec) -> Vec:
    chosen, otherwise = matched(chosen, otherwise)
    return Value(builder().select(condition.ir, chosen.ir, otherwise.ir))


@primitive
def fma(a: Vec, b: Vec, c: Vec) -> Vec:
    """`a * b + c`, fused where the processor can."""
    a, b, c = matched(a, b, c)
    return call(f"llvm.fmuladd.v{a.lanes}{a.element.intrinsic_name}", a.type, a, b, c)


@primitive
def maximum(a: Vec, b: Vec) -> Vec:
    """`a` if either is NaN."""
    return where(b > a, b, a)


@primitive
def minimum(a: Vec, b: Vec) -> Vec:
    """`a` if either is NaN."""
    return where(b < a, b, a)


@primitive
def magnitude(x: Vec) -> Vec:
    return call(f"llvm.fabs.v{x.lanes}f32", x.type, x)


@primitive
def is_finite(x: Vec) -> Vec:
    return magnitude(x) < math.inf


@primitive
def first_lane(x: Vec) -> Scalar:
    return Value(builder().extract_element(x.ir, I32(0)))


def _fold(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Scalar:
    while (half := x.lanes // 2) > 0:
        x = combine(shuffle(x, range(half)), shuffle(x, range(half, 2 * half)))
    return first_lane(x)


@primitive
def lane_sum(x: Vec) -> Scalar:
    return _fold(x, lambda a, b: a + b)


@primitive
def lane_max(x: Vec) -> Scalar:
    return _fold(x, maximum)


@primitive
def dot(a: Floats, b: Floats, count: Scalar) -> Scalar:
    """For rows that are zero to the end of their last vector."""
    total = Variable(splat(0.0))
    for at in loop(0, count, LANES):
        total.set(fma(load(a + at), load(b + at), total.get()))
    return lane_sum(total.get())


@primitive
def all_finite(x: Floats, count: Scalar) -> Scalar:
    """Looks to the end of the last vector."""
    residue = Variable(splat(0.0))
    for at in loop(0, count, LANES):
        residue.set(fma(load(x + at), 0.0, residue.get()))
    return lane_sum(residue.get()) == 0.0


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _exp_factors(degree: int) -> list[float]:
    """The polynomial nearest to `(exp(r) - 1) / r` while `exp(r)` is within a factor of sqrt(2) of 1."""
    reach = math.log(2) / 2
    points = reach * chebyshev.chebpts1(2 * degree + 2)
    return list(polynomial.polyfit(points, np.expm1(points) / points, degree).tolist())


def _exp_parts(x: Vec, degree: int) -> tuple[Vec, Vec, Vec]:
    """A power of two p, a small r and a factor f with `exp(x) = p * (1 + r * f)`. Out of range, p is 0 or infinity."""
    x = minimum(maximum(x, -88.0), 89.0)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    rest = fma(shifted - _ROUNDER, -math.log(2), x)
    return (shifted.view(I32) << 23).view(F32), rest, _polynomial(rest, _exp_factors(degree))


@primitive
def exp(x: Vec) -> Vec:
    power, rest, factor = _exp_parts(x, 4)  # right to 3 roundings
    return power * fma(rest, factor, 1.0)


@primitive
def tanh(x: Vec) -> Vec:
    power, rest, factor = _exp_parts(minimum(x + x, 40.0), 5)
    excess = fma(power, rest * factor, power - 1.0)  # exp(2x) - 1, without cancellation near 0
    return excess / (excess + 2.0)


@primitive
def silu(x: Vec) -> Vec:
    return x / (1.0 + exp(0.0 - x))


@primitive
def silu_and_slope(x: Vec) -> tuple[Vec, Vec]:
    sigmoid = 1.0 / (1.0 + exp(0.0 - x))
    return x * sigmoid, fma(x * sigmoid, 1.0 - sigmoid, sigmoid)


@primitive
def cos_and_sin(radians: Any, amplitude: Scalar) -> tuple[Vec, Vec]:
    """For the float64 angles at an address. All is float64 until the result, so large angles lose nothing."""
    turns, rounder = read(radians, F64, LANES) * (1 / math.tau), 1.5 * 2**52
    half = (turns - ((turns + rounder) - rounder)) * math.pi
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(18)]
    cos, sin = _polynomial(half * half, terms[::2]), half * _polynomial(half * half, terms[1::2])
    return ((cos * cos - sin * sin) * amplitude).to(F32), (2.0 * sin * cos * amplitude).to(F32)
