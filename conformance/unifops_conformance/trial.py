"""What a case works with: seeded inputs in the dtype under test, and an op whose every call is judged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .comparisons import require, require_close, require_identical, under_law
from .judges import judge
from .oracle import FORMATS, Array
from .subject import Subject
from .tolerances import TOLERANCES

ORACLE_LAW = "The result is the float64 oracle's, within the op's tolerance."

Option = TypeVar("Option")


@dataclass(frozen=True)
class Effort:
    """How hard the search tries, from which seed all numbers are drawn, and the choices to repeat instead."""

    examples: int = 5
    seed: int = 0
    choices: tuple[int, ...] = ()


@dataclass(frozen=True)
class Trial:
    """One run of one case."""

    subject: Subject
    op: str
    dtype: str
    random: np.random.Generator
    effort: Effort = field(default_factory=Effort)
    chooser: Callable[[str, Sequence[Any]], Any] | None = None

    def __call__(self, **arguments: Any) -> Any:
        """Call the case's op, hold the result to the oracle, and return it in NumPy arrays."""
        return self.call(self.op, **arguments)

    def call(self, op: str, **arguments: Any) -> Any:
        """Call and judge any op, such as one that prepares the input of the case's own."""
        result, originals = self.subject.call(op, arguments)
        if op == "fp8_quantize":  # the one dtype that depends on the framework, which a judge does not know
            float8 = FORMATS[arguments.get("format", "e4m3")].dtype
            right = float8 if self.subject.has(float8) else "uint8"
            require(result[0].dtype == right, f"codes has dtype {result[0].dtype}, expected {right}")
        with under_law(ORACLE_LAW):
            judge(op, result, originals)
        return result

    def expect(self, name: str, actual: Array, values: ArrayLike, *, within: float = 0.0) -> None:
        """Hold a result to values known without the oracle: one for all elements, or one each in row-major order.

        ``within`` is the precision of the values themselves, such as 0.0005 for three decimals.
        """
        known = np.asarray(values, np.float64)
        expected = known.reshape(actual.shape) if known.ndim else np.full(actual.shape, known)
        if self.op in TOLERANCES:
            require_close(name, actual, expected, actual.dtype, TOLERANCES[self.op], within=within)
        else:
            require_identical(name, actual.astype(np.float64), expected)

    def expect_refusal(self, op: str, what: str = "bad input", /, **arguments: Any) -> None:
        self.subject.require_refusal(op, what, arguments)

    def choose(self, name: str, *options: Option) -> Option:
        """The first option, unless a search is choosing."""
        return options[0] if self.chooser is None else self.chooser(name, options)

    def unsearched(self) -> "Trial":
        return replace(self, chooser=None)

    def array(self, values: ArrayLike, *shape: int, dtype: DTypeLike | None = None) -> Array:
        """``values`` in the dtype under test, repeated as needed to fill ``shape``."""
        array = np.asarray(values, np.float64)
        return (np.resize(array, shape) if shape else array).astype(dtype or self.dtype)

    def normal(self, *shape: int, std: float = 1.0, dtype: DTypeLike | None = None) -> Array:
        return self.array(self.random.normal(0, std, shape), dtype=dtype)

    def uniform(self, low: float, high: float, *shape: int, dtype: DTypeLike | None = None) -> Array:
        return self.array(self.random.uniform(low, high, shape), dtype=dtype)
