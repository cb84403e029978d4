"""Comparisons of NumPy arrays that say, on failure, which element is the worst."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from .oracle import Array
from .tolerances import Tolerance


class MismatchError(AssertionError):
    """An op broke the contract. ``law`` is set if the rule is one that every call is held to, whatever the case."""

    law: str | None = None


@contextmanager
def under_law(law: str) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        error.law = law
        raise


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise MismatchError(complaint)


def require_form(name: str, actual: Array, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    require(actual.shape == shape, f"{name} has shape {actual.shape}, expected {shape}")
    require(actual.dtype == np.dtype(dtype), f"{name} has dtype {actual.dtype}, expected {np.dtype(dtype)}")


def require_identical(name: str, actual: Array, expected: Array) -> None:
    """Require the same shape, dtype and bits, except that any NaN equals any other."""
    require_form(name, actual, expected.shape, expected.dtype)
    bits = f"u{actual.itemsize}"
    differs = actual.view(bits) != expected.view(bits)
    if differs.any():
        with np.errstate(invalid="ignore"):
            wrong = differs & ~(np.isnan(actual) & np.isnan(expected))
        _reject(name, actual, expected, wrong, allowed=np.zeros(()))


def require_close(
    name: str, actual: Array, expected: Array, dtype: DTypeLike, tolerance: Tolerance, *, within: float = 0.0
) -> None:
    """Require ``actual`` to have ``dtype`` and to match float64 values, which are themselves right to ``within``."""
    require_form(name, actual, expected.shape, dtype)
    require_within(name, actual, expected, tolerance.bound(expected, actual.dtype) + within)


@np.errstate(invalid="ignore")
def require_within(name: str, actual: Array, expected: Array, allowed: Array | float) -> None:
    """Require each element to lie within ``allowed`` of the expected one, or to be NaN or infinite like it."""
    values = actual.astype(np.float64)
    right = (np.abs(values - expected) <= allowed) | (values == expected) | (np.isnan(values) & np.isnan(expected))
    _reject(name, actual, expected, ~right, np.asarray(allowed))


@np.errstate(invalid="ignore")
def _reject(name: str, actual: Array, expected: Array, wrong: Array, allowed: Array) -> None:
    if not wrong.any():
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    excess = np.nan_to_num(np.abs(actual - expected) - allowed, nan=np.inf)
    worst = np.unravel_index(np.where(wrong, excess, -np.inf).argmax(), wrong.shape)
    bound = np.broadcast_to(allowed, wrong.shape)[worst]
    raise MismatchError(
        f"{name}[{', '.join(map(str, worst))}] is {actual[worst]}, expected {expected[worst]} "
        f"{f'within {bound:.2g}' if bound else 'exactly'} ({wrong.sum()} of {wrong.size} elements are wrong)"
    )
