"""The contract's rules, each written once for all ops.

Most compare a subject with itself, and so also serve a layer that has no oracle.
"""

from functools import partial

from ..cases.catalog import FLOATS, Case
from ..subject import Subject
from . import memory, order, padding, refusals, truth  # noqa: F401  (each adds its laws)
from .profiles import PROFILES, Profile
from .search import search
from .statute import LAWS

SEARCH, GRADIENTS, REFUSALS = "law/random", "law/gradients_agree", "law/bad_input_is_refused"


def cases_of_laws(profile: Profile, subject: Subject) -> list[Case]:
    """Each law that applies on one fixed call, and then a search over them all."""
    fixed = [case for law in LAWS for case in law.cases(profile, subject)]
    searched = [case for case in fixed if not (case.family == GRADIENTS and subject.framework.compile_seconds)]
    return [*fixed, Case(profile.op, SEARCH, partial(search, searched), FLOATS)]


__all__ = ["GRADIENTS", "PROFILES", "REFUSALS", "SEARCH", "Profile", "cases_of_laws"]
