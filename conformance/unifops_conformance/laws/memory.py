"""An op reads only what it is given, and writes only what it is given leave to."""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np

import unifops

from ..cases.layouts import LAYOUTS, lay_out
from ..comparisons import require
from ..guards import EDGES, guarded
from ..subject import Subject
from ..trial import Trial
from .profiles import Profile
from .sample import Sample
from .statute import hardest_placing, law, placings


@law(lambda profile, subject: placings(profile, "lengths", "holes")[:1])
def inputs_are_unmodified(trial: Trial, profile: Profile, placing: str) -> None:
    """No argument is modified, so the same call gives the same result again."""
    sample = Sample.draw(trial, profile, ragged=True)
    batch = sample.batch(placing)
    arguments = sample.placed(batch)
    # Every call compares its arguments before and after. unifops replays a repeated call from the third on.
    first, *_, last = (sample.call(batch, arguments) for _ in range(3))
    sample.require_same(last, first, exactly=trial.subject.reproducible(profile.op))


def _donates(profile: Profile, subject: Subject) -> list[str]:
    return placings(profile, "holes", "packed") if profile.carry and profile.op in unifops.OPS else []


@law(_donates)
def donation_changes_nothing(trial: Trial, profile: Profile, placing: str) -> None:
    """Giving up the state or the cache changes no result."""
    sample = Sample.draw(trial, profile, ragged=True)
    kept, donated = sample.run(placing), sample.changed(donate=True).run(placing)
    sample.require_same(donated, kept, exactly=trial.subject.reproducible(profile.op))


@law(lambda profile, subject: ["middle_third", "column_major"] if subject.has_strides else [])
def strides_do_not_matter(trial: Trial, profile: Profile, layout: str) -> None:
    """A view gives the result of its contiguous copy."""
    sample = Sample.draw(trial, profile, ragged=True)
    batch = sample.batch(hardest_placing(profile))
    arguments = sample.placed(batch)
    sample.require_same(sample.call(batch, lay_out(arguments, LAYOUTS[layout])), sample.call(batch, arguments))


@law(lambda profile, subject: EDGES if subject.shares_memory else [])
def stays_in_bounds(trial: Trial, profile: Profile, edge: str) -> None:
    """No load or store strays outside an array: here the page beside each one ends the process when it is touched."""
    sample, framework = Sample.draw(trial, profile, ragged=True), trial.subject.framework
    batch = sample.batch(hardest_placing(profile))
    arguments = sample.placed(batch)
    expected = sample.call(batch, arguments)

    def allocator(shape: tuple[int, ...], dtype: str) -> object:
        return lambda: framework.from_numpy(guarded(np.full(shape, np.nan).astype(dtype), edge))

    def full(fill: float, shape: tuple[int, ...], *, dtype: object, device: object) -> object:
        with np.errstate(invalid="ignore"):
            return framework.from_numpy(guarded(np.full(shape, fill).astype(framework.dtype_names[dtype]), edge))

    with ExitStack() as stack:
        if trial.subject.implementation == "triton":
            stack.enter_context(patch.multiple(framework.xp, empty=partial(full, np.nan), zeros=partial(full, 0)))
        stack.enter_context(unifops.explain())  # or a replayed call would keep its own allocators
        if framework.host:
            stack.enter_context(patch.object(framework.host, "allocator", allocator))
        for donation in ({}, {"donate": True})[: 1 + bool(_donates(profile, trial.subject))]:
            seen = sample.call(batch, lay_out(arguments | donation, partial(guarded, edge=edge)))
            sample.require_same(seen, expected)


@law(lambda profile, subject: ["1", "3"] if subject.framework_threads() else [])
def thread_count_is_kept(trial: Trial, profile: Profile, count: str) -> None:
    """The framework's thread count is left as the caller set it."""
    with trial.subject.framework.with_threads(int(count)):
        before = trial.subject.framework_threads()
        Sample.draw(trial, profile, ragged=False, times=(150,)).run("none")
        after = trial.subject.framework_threads()
    require(after == before, f"the thread count is {after}, expected {before}")
