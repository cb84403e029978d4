"""Axis sizes that are known only when a graph runs."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn


class Axis:
    """An axis of a graph's input. `read` gives its size as a 0-d array, wherever the graph is being built."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read = read


class _Formula(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def read(self) -> Any:
        return self.function(*map(value_of, self.operands))


def _known(compare: Callable[[int, int], bool]) -> Callable[["Size", Any], bool]:
    def method(self: "Size", other: Any) -> bool:
        if not isinstance(other, int | Size):
            return NotImplemented  # type: ignore[no-any-return]
        difference = self - other
        return isinstance(difference, int) and compare(difference, 0)

    return method


class Size:
    """A constant plus whole multiples of unknowns. Arithmetic gives a plain int once the unknowns cancel.

    A comparison is true only if it is sure to be, and a `Size` is never falsy. So checks let it pass, and code
    written as "if a shortcut applies, take it" takes the general path.
    """

    def __init__(self, terms: Mapping[Axis | _Formula, int], constant: int = 0) -> None:
        self._terms, self._constant = terms, constant

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int):
            return Size(self._terms, self._constant + other)
        if not isinstance(other, Size):
            return NotImplemented
        sums = {term: self._terms.get(term, 0) + other._terms.get(term, 0) for term in {**self._terms, **other._terms}}
        terms, constant = {term: count for term, count in sums.items() if count}, self._constant + other._constant
        return Size(terms, constant) if terms else constant

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return _formula(operator.mul, self, other) if isinstance(other, Size) else NotImplemented
        return other and Size({term: count * other for term, count in self._terms.items()}, self._constant * other)

    def __floordiv__(self, other: Any) -> Any:
        if other == 1:
            return self
        if all(count < 0 for count in self._terms.values()):  # as in rounding up; exporters truncate what is negative
            return -(smaller(-self, 1) if other == larger(1, -self) else (other - 1 - self) // other)
        return _formula(operator.floordiv, self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return -((self - 1 - other) // self) if other < 0 else _formula(operator.floordiv, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: int) -> Any:
        return -self + other

    def __abs__(self) -> Any:
        return _formula(operator.abs, self)

    def __pow__(self, exponent: float) -> Any:
        return value_of(self).as_float() ** exponent

    __radd__, __rmul__ = __add__, __mul__
    __lt__, __le__, __gt__, __ge__ = map(_known, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _known(operator.eq), _known(operator.ne)

    def __hash__(self) -> int:
        terms: Hashable = frozenset(self._terms.items())
        return hash((terms, self._constant))

    def __index__(self) -> NoReturn:
        raise TypeError("unifops: this op needs a size to be fixed, and the graph leaves it unknown")

    def __repr__(self) -> str:
        return "?"


def _formula(function: Callable[..., Any], *operands: Any) -> Size:
    return Size({_Formula(function, operands): 1})


def value_of(size: Any) -> Any:
    """A `Size` as a 0-d array. Anything else is returned as it is."""
    if not isinstance(size, Size):
        return size
    first, *rest = (term.read() if count == 1 else term.read() * count for term, count in size._terms.items())
    return sum([*rest, size._constant] if size._constant else rest, first)


def _applied(function: str, a: Any, b: Any) -> Any:
    return (b if isinstance(a, int) else a).apply(function, a, b)


def larger(a: Any, b: Any) -> Any:
    if a >= b:
        return a
    return b if b >= a else _formula(_applied, "maximum", a, b)


def smaller(a: Any, b: Any) -> Any:
    if a <= b:
        return a
    return b if b <= a else _formula(_applied, "minimum", a, b)


def differ(shape: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two shapes that must be equal are sure not to be. What is unknown is left to the graph to require."""
    if len(shape) != len(other) or any(map(operator.ne, shape, other)):
        return True
    for a, b in zip(shape, other, strict=True):
        if isinstance(gap := a - b, Size):
            value_of(gap).graph.require_equal(a, b)
    return False
