"""Padding has one meaning, and rows keep apart."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import unifops

from ..subject import Subject
from ..trial import Trial
from .profiles import Profile
from .sample import Sample, Seen
from .statute import hardest_placing, law, placings


def _solo(sample: Sample) -> Seen:
    """An op's empty rows are left to the oracle, so that one which declines a time of 0 still meets these laws."""
    idle = (sample.stops == 0) & (sample.profile.op in unifops.OPS)
    return Seen([{} if skip else each.run("none").sequences[0] for each, skip in zip(sample.each(), idle, strict=True)])


@law(lambda profile, subject: placings(profile))
def padded_equals_solo(trial: Trial, profile: Profile, placing: str) -> None:
    """A row's result is what it would be alone, with its padding deleted."""
    sample = Sample.draw(trial, profile, ragged=True)
    sample.require_same(sample.run(placing), _solo(sample))


@law(lambda profile, subject: placings(profile, "lengths", "holes", "packed") if profile.paddings else [])
def nan_in_padding_is_inert(trial: Trial, profile: Profile, placing: str) -> None:
    """What padding holds never matters, not even NaN or an infinity."""
    sample = Sample.draw(trial, profile, ragged=True)
    batch = sample.batch(placing)
    clean, *poisoned = (sample.call(batch, sample.placed(batch, filler)) for filler in (0, np.nan, -np.inf))
    for each in poisoned:
        sample.require_same(each, clean, exactly=trial.subject.reproducible(profile.op))


@law(lambda profile, subject: placings(profile, "right", "lengths", "packed")[1:])
def padding_forms_agree(trial: Trial, profile: Profile, placing: str) -> None:
    """A mask, lengths and cu_seqlens give the same result for the same sequences."""
    sample = Sample.draw(trial, profile, ragged=True)
    sample.require_same(sample.run(placing), sample.run(placings(profile, "right", "lengths")[0]))


@contextmanager
def _threads(subject: Subject, count: int) -> Iterator[None]:
    before = unifops.get_num_threads()
    unifops.set_num_threads(count)
    try:
        with subject.framework.with_threads(count):
            yield
    finally:
        unifops.set_num_threads(None)
        if unifops.get_num_threads() != before:
            unifops.set_num_threads(before)


@law(lambda profile, subject: ["2_threads", "5_threads"] if subject.reproducible(profile.op) else [])
def bit_identical(trial: Trial, profile: Profile, threads: str) -> None:
    """A row's result has the same bits whatever the thread count and whatever else is in the batch."""
    # Long enough to be worth sharing among threads.
    sample = Sample.draw(trial, profile, ragged=True, times=(700, 1, 3, 17, 150))
    batch = sample.batch(hardest_placing(profile))
    with _threads(trial.subject, int(threads.partition("_")[0])):
        together = sample.call(batch, sample.placed(batch))
    with _threads(trial.subject, 1):
        # The order of a linear op's sums follows the number of tokens, so there the other rows only change places.
        if profile.op.endswith("linear"):
            alone = Seen(sample.only(slice(None, None, -1)).run("none").sequences[::-1])
        else:
            alone = _solo(sample)
    sample.require_same(together, alone, exactly=True)
