"""The checks: every case and law, on every subject and dtype."""

import math
import shlex
import time
import traceback
import unittest
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import NamedTuple

import numpy as np

import unifops
from unifops.options import names
from unifops.plugin import Framework

from . import filters
from .cases import CASES, Case
from .comparisons import MismatchError
from .discovery import installed
from .laws import GRADIENTS, PROFILES, REFUSALS, SEARCH, cases_of_laws
from .laws.search import CounterexampleError
from .subject import Subject, UnavailableError
from .trial import Effort, Trial
from .understudy import Understudy

Patterns = str | Sequence[str]

_SECONDS_PER_SAMPLE = 1.0  # of compiling, for each op and dtype


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "failed"
    DECLINED = "declined"
    UNAVAILABLE = "unavailable"


class Verdict(NamedTuple):
    """``detail`` is the complaint or the reason. ``choices`` repeat the example that a search found."""

    outcome: Outcome
    detail: str = ""
    law: str = ""
    choices: tuple[int, ...] = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class Check:
    """One cell of the matrix. ``place`` is the ``--subject`` that an adapter came from."""

    case: Case
    subject: Subject
    dtype: str
    effort: Effort = field(default_factory=Effort)
    place: str | None = None

    def __str__(self) -> str:
        return "-".join(self.labels.values())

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

    def run(self) -> "Result":
        started = time.perf_counter()
        verdict = self._attempt(self._trial(self.subject))
        if verdict.outcome is Outcome.DECLINED and self._deserves_an_understudy:
            understudy = Understudy(self._trial(self.subject))
            self._attempt(self._trial(understudy))
            if understudy.fault:
                verdict = _verdict(understudy.fault, self.case.law)
            elif understudy.taken:
                verdict = verdict._replace(detail=f"{verdict.detail}; the calls that it took were right")
        return Result(self, verdict._replace(seconds=time.perf_counter() - started))

    @property
    def _deserves_an_understudy(self) -> bool:
        """Not where the whole case is likely to be declined, or the reference is slow."""
        whole = self.dtype == "float64" or self.case.family in (GRADIENTS, REFUSALS, SEARCH)
        return self.case.op in unifops.OPS and not (whole or self.subject.framework.compile_seconds)

    def _trial(self, subject: Subject) -> Trial:
        return Trial(subject, self.case.op, self.dtype, self.case.random(self.effort.seed), self.effort)

    def _attempt(self, trial: Trial) -> Verdict:
        needs_float64 = self.dtype == "float64" or "float64" in self.case.name
        try:
            with self.subject.framework.with_float64() if needs_float64 else nullcontext():
                self.case.body(trial)
        except (Exception, SystemExit) as error:  # a crash fails this check and must not hide the others
            return _verdict(error, self.case.law)
        return Verdict(Outcome.PASSED)

    def verify(self) -> None:
        """For pytest: fail as a test does, or skip with the reason if the check did not run."""
        result = self.run()
        if result.outcome is Outcome.FAILED:
            raise AssertionError(result.complaint())
        if result.outcome is not Outcome.PASSED:
            raise unittest.SkipTest(f"{result.outcome.value}: {result.verdict.detail}")


class Result(NamedTuple):
    check: Check
    verdict: Verdict

    @property
    def outcome(self) -> Outcome:
        return self.verdict.outcome

    def command(self) -> str:
        """The command that repeats this check alone, or the call for an adapter that was given in Python."""
        check, effort, choices = self.check, self.check.effort, self.verdict.choices
        options: dict[str, object] = {"subject": check.place, **check.labels, "seed": effort.seed}
        if check.subject.device != "cpu":
            options["device"] = check.subject.device
        if check.case.name == SEARCH:
            options |= {"choices": choices} if choices else {"examples": effort.examples}
        given = {name: value for name, value in options.items() if value}
        if not (check.subject.registered or check.place):
            return f"conform(subject, {', '.join(f'{name}={value!r}' for name, value in given.items())})"
        given |= {"choices": ",".join(map(str, choices))} if choices else {}
        return shlex.join(["unifops", "conform", *(str(word) for name in given for word in (f"--{name}", given[name]))])

    def complaint(self) -> str:
        return f"law: {self.verdict.law}\n{self.verdict.detail}\nrerun: {self.command()}"


def _verdict(error: BaseException, law: str) -> Verdict:
    match error:
        case unifops.DeclinedError():
            return Verdict(Outcome.DECLINED, error.reason)
        case UnavailableError():
            return Verdict(Outcome.UNAVAILABLE, str(error))
        case CounterexampleError(__cause__=BaseException() as cause):
            detail = f"{_verdict(cause, law).detail}\nwith {'; '.join(error.choices.described)}"
            return Verdict(Outcome.FAILED, detail, error.law, tuple(error.choices.picked))
        case MismatchError():
            return Verdict(Outcome.FAILED, str(error), error.law or law)
    return Verdict(Outcome.FAILED, "".join(traceback.format_exception(error, limit=-3)).rstrip(), law)


def bindings(frameworks: Iterable[Framework], device: str = "cpu") -> tuple[list[Subject], dict[str, str]]:
    """Every implementation that can run on the device, and by name why each other one, or its framework, cannot."""
    subjects, reasons, kind = list[Subject](), dict[str, str](), device.partition(":")[0]
    for framework in frameworks:
        try:
            framework.find_device(device)
        except LookupError as error:
            reasons[framework.name] = str(error)
            continue
        every = [each for op in unifops.OPS for each in unifops.implementations(op, framework)]
        able = dict.fromkeys(each.name for each in every if not each.unavailable(kind))
        subjects += (Subject(framework, name).on(device) for name in able)
        reasons |= {each.name: str(each.unavailable(kind)) for each in every if each.name not in able}
    return subjects, reasons


def checks_of(subject: Subject, effort: Effort, place: str | None = None) -> Iterator[Check]:
    for profile in subject.profiles(PROFILES):
        cases = [*cases_of_laws(profile, subject), *CASES.get(profile.op, ())]
        for dtype in subject.dtypes:
            yield from (Check(case, subject, dtype, effort, place) for case in cases if dtype in case.dtypes)


def matrix(subjects: Iterable[tuple[Subject, str | None]], effort: Effort, wanted: filters.Filters) -> list[Check]:
    """The checks that the filters select, for subjects and the places that they came from."""
    checks = [check for subject, place in subjects for check in checks_of(subject, effort, place)]
    for name, count in Counter(map(str, checks)).most_common(1):
        if count > 1:
            raise LookupError(f"two subjects have the check {name}; give each adapter its own name=")
    return filters.narrow(checks, wanted)


def select(
    *subjects: Subject,
    op: Patterns = (),
    framework: Patterns = (),
    implementation: Patterns = (),
    dtype: Patterns = (),
    case: Patterns = (),
    device: str = "cpu",
    examples: int = Effort.examples,
    seed: int = 0,
    choices: tuple[int, ...] = (),
) -> list[Check]:
    """The checks of some ``Function`` and ``Layer`` adapters, or else of all that is installed.

    The keywords are the command's options. A filter is a name or glob pattern, or a list of them.

    Raises:
        LookupError: A pattern selects nothing, or the device is not there.
    """
    labels = {"op": op, "framework": framework, "implementation": implementation, "dtype": dtype, "case": case}
    wanted = {label: names(each) if isinstance(each, str) else each for label, each in labels.items() if each}
    chosen = [each.on(device) for each in subjects]
    chosen = chosen or bindings(installed(wanted.get("framework", ())).frameworks.values(), device)[0]
    if not chosen:
        raise LookupError(f"no installed framework has the device {device}")
    return matrix(((each, None) for each in chosen), Effort(examples, seed, choices), wanted)


def sampled(checks: Iterable[Check], seed: int) -> list[Check]:
    """Thin out the reference where it is compiled for every call. It is the same code on every framework."""
    kept: list[Check] = []
    for (subject, _, dtype), group in groupby(checks, lambda check: (check.subject, check.case.op, check.dtype)):
        cell, seconds = list(group), subject.framework.compile_seconds * subject.registered
        if seconds and subject.implementation == "reference":
            cell = [check for check in cell if check.case.name != SEARCH]
            order = np.random.default_rng([seed, len(kept)]).permutation(len(cell))
            cell = [cell[at] for at in sorted(order[: math.ceil(_SECONDS_PER_SAMPLE / seconds)])]
        elif seconds and subject.implementation == "cpu" and dtype != "float32":  # its gradients are the reference's
            cell = [check for check in cell if check.case.family != GRADIENTS]
        kept += cell
    return kept
