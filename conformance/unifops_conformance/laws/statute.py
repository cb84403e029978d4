"""How laws are declared."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ..cases.catalog import FLOATS, Case
from ..subject import Subject
from ..trial import Trial
from .profiles import Profile
from .sample import PLACINGS

Body = TypeVar("Body", bound=Callable[[Trial, Profile, str], None])
Variants = Callable[[Profile, Subject], Sequence[str]]


@dataclass(frozen=True)
class Law:
    """``body(trial, profile, variant)``, whose docstring states the law. It applies wherever it has variants."""

    body: Callable[[Trial, Profile, str], None]
    variants: Variants

    def cases(self, profile: Profile, subject: Subject) -> Iterator[Case]:
        statement = (self.body.__doc__ or "").partition("\n")[0]
        for variant in self.variants(profile, subject):
            body = partial(self._run, profile, variant)
            yield Case(profile.op, f"law/{self.body.__name__}/{variant}", body, FLOATS, statement)

    def _run(self, profile: Profile, variant: str, trial: Trial) -> None:
        self.body(trial, profile, variant)


LAWS: list[Law] = []


def law(variants: Variants) -> Callable[[Body], Body]:
    def add(body: Body) -> Body:
        LAWS.append(Law(body, variants))
        return body

    return add


def placings(profile: Profile, *wanted: str) -> list[str]:
    """Those of the ways to pad that the op takes, or "none" if it takes none of them."""
    return [placing for placing in wanted or PLACINGS if PLACINGS[placing] in profile.paddings] or ["none"]


def hardest_placing(profile: Profile) -> str:
    return placings(profile, "holes", "lengths", "packed")[0]
