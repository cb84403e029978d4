"""Runs every case on every framework, implementation and dtype."""

import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

import unifops

from .cases import CASES, Case
from .comparisons import MismatchError
from .subject import Subject, UnavailableError
from .trial import Trial


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    DECLINED = "declined"
    UNAVAILABLE = "unavailable"


@dataclass(frozen=True)
class Check:
    """One cell of the matrix."""

    case: Case
    subject: Subject
    dtype: str

    @property
    def labels(self) -> dict[str, str]:
        """This check's value for each filter."""
        return {
            "op": self.case.op,
            "framework": self.subject.framework.name,
            "implementation": self.subject.implementation,
            "dtype": self.dtype,
            "case": self.case.name,
        }

    @property
    def needs_float64(self) -> bool:
        return self.dtype == "float64" or "float64" in self.case.name

    def matches(self, label: str, pattern: str) -> bool:
        """Whether a label fits a glob pattern. A case's name also stands for its variants, ``name/variant``."""
        return any(fnmatchcase(self.labels[label], glob) for glob in (pattern, f"{pattern}/*"))


class Result(NamedTuple):
    check: Check
    outcome: Outcome
    detail: str = ""


def select(**filters: Sequence[str]) -> list[Check]:
    """The checks that fit, for each label, one of the given patterns.

    Raises:
        LookupError: A pattern selects nothing, so that a typing error or a missing framework cannot pass for success.
    """
    checks = [
        check
        for check in _matrix()
        if all(any(check.matches(label, pattern) for pattern in patterns) for label, patterns in filters.items())
    ]
    idle = [
        f"--{label} {pattern}"
        for label, patterns in filters.items()
        for pattern in patterns
        if not any(check.matches(label, pattern) for check in checks)
    ]
    if idle:
        raise LookupError(f"no check matches {' '.join(idle)}")
    return checks


def run(check: Check) -> Result:
    case = check.case
    # Seeded by name alone: a case draws the same numbers on every subject, and whatever ran before it.
    random = np.random.default_rng(zlib.crc32(f"{case.op}/{case.name}".encode()))
    try:
        with check.subject.framework.with_float64() if check.needs_float64 else nullcontext():
            case.body(Trial(check.subject, case.op, check.dtype, random))
    except unifops.DeclinedError as error:
        return Result(check, Outcome.DECLINED, error.reason)
    except UnavailableError as error:
        return Result(check, Outcome.UNAVAILABLE, str(error))
    except MismatchError as error:
        return Result(check, Outcome.FAILED, str(error))
    except Exception as error:  # a crash fails this check and must not hide the others
        return Result(check, Outcome.FAILED, "".join(traceback.format_exception(error, limit=-5)).rstrip())
    return Result(check, Outcome.PASSED)


def _matrix() -> Iterator[Check]:
    for framework in unifops.frameworks().values():
        with framework.with_float64():
            dtypes = set(framework.dtypes)
        for op in unifops.OPS:
            for implementation in unifops.implementations(op, framework):
                subject = Subject(framework, implementation.name)
                for case in CASES[op]:
                    yield from (Check(case, subject, dtype) for dtype in case.dtypes if dtype in dtypes)
