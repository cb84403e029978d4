"""Sizes as torch's symbolic integers."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from unifops_torch.exporting.steps import Recorder, Step

require: Callable[[Any], None] = torch._check
_POLYNOMIAL = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **_POLYNOMIAL,
    "floor_divide": operator.floordiv,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
}


class Integer(NamedTuple):
    """One size in two forms. Shapes take the `general` one.

    torch settles questions about an `exact` size by its value for the example inputs, and holds every call to the
    answer: if eight tokens make one chunk, then so must all inputs.
    """

    exact: Step | int
    general: Step | int


def combined(steps: Recorder, function: str, a: Integer, b: Integer) -> Integer:
    exact = steps.add(ARITHMETIC[function], a.exact, b.exact, outermost=True)
    if function in _POLYNOMIAL:
        return Integer(exact, steps.add(ARITHMETIC[function], a.general, b.general, outermost=True))
    return Integer(exact, steps.add(_without_example, exact, outermost=True))


def as_tensor(size: Any, device: torch.device) -> torch.Tensor:
    return torch.scalar_tensor(size, dtype=torch.int64, device=device)


def _without_example(size: Any) -> Any:
    """A size that has been through a tensor has no example value. Its bounds are kept, for ExecuTorch to plan by."""
    if isinstance(size, int) or size.node.expr.is_Atom:
        return size
    unknown = as_tensor(size, torch.device("cpu")).item()
    # torch takes every axis to have at least 2 elements, and then runs the program on fewer.
    least, most = bounds(size, 0).lower, bounds(size, 1).upper
    require(unknown >= (max(int(least), 0) if least.is_Integer else 0))
    if most.is_Integer:
        require(unknown <= int(most))
    return unknown


def bounds(size: torch.SymInt, shortest_axis: int) -> Any:
    formula, ranges = size.node.expr, size.node.shape_env.var_to_range
    return bound_sympy(formula, {each: ValueRanges(shortest_axis, ranges[each].upper) for each in formula.free_symbols})
