"""Lets Hypothesis choose the law, the shapes, the options and the padding, and shrink what fails."""

import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..cases.catalog import Case
from ..comparisons import MismatchError
from ..subject import NOT_RUN
from ..trial import Trial


class Choices:
    """Answers ``Trial.choose``, and remembers the answers so that a failure can be repeated without a search."""

    def __init__(self, pick: Callable[[int], int]) -> None:
        self._pick = pick
        self.picked: list[int] = []
        self.described: list[str] = []

    def __call__(self, name: str, options: Sequence[Any]) -> Any:
        self.picked.append(self._pick(len(options)))
        self.described.append(f"{name}: {options[self.picked[-1]]}")
        return options[self.picked[-1]]


class CounterexampleError(AssertionError):
    """A law failed, by the error that is this one's cause."""

    def __init__(self, law: str, choices: Choices) -> None:
        super().__init__(law)
        self.law, self.choices = law, choices


def search(cases: Sequence[Case], trial: Trial) -> None:
    """Try ``trial.effort.examples`` calls. The search is declined only if all of them are."""
    declined: list[Exception] = []
    passed: list[Case] = []
    by_name = {case.name: case for case in cases}

    def attempt(pick: Callable[[int], int]) -> None:
        choices = Choices(pick)
        case = by_name[choices("case", list(by_name))]
        try:
            case.body(replace(trial, chooser=choices, random=case.random(trial.effort.seed)))
        except NOT_RUN as error:
            declined.append(error)
        except Exception as error:
            raise CounterexampleError((isinstance(error, MismatchError) and error.law) or case.law, choices) from error
        else:
            passed.append(case)

    if trial.effort.choices:
        given: Iterator[int] = iter(trial.effort.choices)
        attempt(lambda count: next(given, 0) % count)
    else:
        _generate(attempt, trial)
    if not passed:
        raise declined[0]


def _generate(attempt: Callable[[Callable[[int], int]], None], trial: Trial) -> None:
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", os.devnull)  # or it leaves a folder where the user stands
    import hypothesis
    from hypothesis import HealthCheck, Phase, strategies

    # Each subject and dtype gets its own examples, so that a short run still covers much ground.
    @hypothesis.seed(zlib.crc32(f"{trial.op} {trial.subject} {trial.dtype} {trial.effort.seed}".encode()))
    @hypothesis.settings(
        max_examples=trial.effort.examples,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategies.data())
    def holds(data: strategies.DataObject) -> None:
        attempt(lambda count: data.draw(strategies.integers(0, count - 1)))

    holds()
