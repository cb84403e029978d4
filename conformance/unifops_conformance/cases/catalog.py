"""How cases are declared."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..trial import ORACLE_LAW, Trial

FLOATS = ("float32", "bfloat16", "float16", "float64")
EACH_FLOAT = {dtype: dtype for dtype in FLOATS}

Arguments = dict[str, Any]
Body = TypeVar("Body", bound=Callable[..., None])


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    body: Callable[[Trial], None]
    dtypes: tuple[str, ...]
    law: str = ORACLE_LAW

    @property
    def family(self) -> str:
        """The name without its variant."""
        return "/".join(self.name.split("/")[: 1 + self.name.startswith("law/")])

    def random(self, seed: int = 0) -> np.random.Generator:
        """Seeded by name alone: a case draws the same numbers on every subject, and whatever ran before it."""
        return np.random.default_rng(zlib.crc32(f"{self.op}/{self.name}".encode()) + (seed << 32))


@dataclass(frozen=True)
class Catalog:
    """One op's cases, and the decorator that adds to them."""

    op: str
    cases: list[Case] = field(default_factory=list)

    def __call__(
        self, variants: Mapping[Any, Any] | None = None, *, dtypes: tuple[str, ...] = FLOATS
    ) -> Callable[[Body], Body]:
        """Add ``body(trial)`` under its own name, or ``body(trial, value)`` as ``name/key`` for each variant."""

        def add(body: Body) -> Body:
            def bind(*values: Any) -> Callable[[Trial], None]:
                return lambda trial: body(trial, *values)

            if variants is None:
                self.cases.append(Case(self.op, body.__name__, bind(), dtypes))
            for key, value in (variants or {}).items():
                self.cases.append(Case(self.op, f"{body.__name__}/{key}", bind(value), dtypes))
            return body

        return add
