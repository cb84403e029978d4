"""Bad input, made from a good call by one change at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import unifops

from ..cases.catalog import Arguments
from ..subject import Subject
from ..trial import Trial
from .profiles import Profile
from .sample import Sample
from .statute import law

Changes = Iterator[tuple[str, Arguments]]


def _arrays(arguments: Arguments) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in arguments.items() if isinstance(value, np.ndarray)]


def _dtypes(profile: Profile, good: Arguments) -> Changes:
    for name, array in _arrays(good):
        dtype = "float32" if array.dtype == np.int64 else "int16"
        yield f"{name} of {dtype}", {name: np.ones(array.shape, dtype)}


def _shapes(profile: Profile, good: Arguments) -> Changes:
    for name, array in _arrays(good):
        yield f"{name} without axes", {name: array.reshape(-1)[:1].reshape(())}
    for name, array in _arrays(good)[1:]:  # the first sets the sizes
        yield f"{name} with its first axis too long", {name: np.concatenate([array] * 3)}


def _options(profile: Profile, good: Arguments) -> Changes:
    for name, value in profile.refused:
        yield f"{name}={value!r}", {name: value}


def _padding(profile: Profile, good: Arguments) -> Changes:
    rows, time = good[profile.per_token[0]].shape[:2]
    lengths, mask = np.full(rows, time), np.ones((rows, time), np.int64)
    changes: dict[str, Arguments] = {
        "lengths past the end": {"lengths": lengths + 1},
        "negative lengths": {"lengths": -lengths},
        "too many lengths": {"lengths": np.tile(lengths, 2)},
        "a mask of twos": {"mask": 2 * mask},
        "a mask that is too long": {"mask": np.tile(mask, 2)},
        "both lengths and a mask": {"lengths": lengths, "mask": mask},
        "cu_seqlens past the end": {"cu_seqlens": np.array([0, time + 1])},
        "cu_seqlens that do not start at 0": {"cu_seqlens": np.array([1, time])},
        "cu_seqlens that fall": {"cu_seqlens": np.array([0, time, time - 1]), profile.carry or "": None},
    }
    return ((what, change) for what, change in changes.items() if change.keys() <= {*profile.paddings, profile.carry})


_FAULTS = {"dtypes": _dtypes, "shapes": _shapes, "options": _options, "padding": _padding}


def _kinds(profile: Profile, subject: Subject) -> list[str]:
    return [kind for kind in _FAULTS if profile.op in unifops.OPS and (kind != "padding" or profile.paddings)]


@law(_kinds)
def bad_input_is_refused(trial: Trial, profile: Profile, kind: str) -> None:
    """Bad input raises ValueError or TypeError before anything is written."""
    sample = Sample.draw(trial.unsearched(), profile, ragged=False)
    good = (sample.only(slice(1)) if kind == "padding" else sample).arguments  # one row, as cu_seqlens needs
    trial.subject.call(profile.op, good)
    donation = {"donate": True} if profile.carry else {}
    for what, change in _FAULTS[kind](profile, good):
        trial.expect_refusal(profile.op, what, **good | change | donation)
