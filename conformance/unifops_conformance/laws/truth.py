"""Results and gradients are those of the float64 oracle."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import unifops

from ..cases.catalog import FLOATS, Arguments
from ..comparisons import require_form, require_within
from ..oracle import Array, KVCache
from ..subject import Subject
from ..tolerances import TOLERANCES
from ..trial import Trial
from .profiles import Profile
from .sample import Sample
from .statute import hardest_placing, law, placings

_STEP = 1e-5  # of a central difference, whose error is then about 1e-9 of the loss
_ELEMENTS_TRIED = 3
_DECODE_MIXES = 12
# Past the chunks and blocks that kernels work in, and with the options that a plain draw leaves off.
_LONG = {
    "time": 140,
    "rows": 1,
    "real share of each row": (1,),
    "margin": 2,
    "channels": 130,
    "dilation": 2,
    "key heads": 1,
    "key size": 33,
    "value size": 96,
    "gate": ("decay", -1, 1),
    "gate per channel": True,
    "qk_l2norm": True,
    "reach": {"window": 100},
}


@law(lambda profile, subject: placings(profile, "lengths", "holes", "packed") if profile.op in unifops.OPS else [])
def matches_the_oracle(trial: Trial, profile: Profile, placing: str) -> None:
    """The result is the float64 oracle's, within the op's tolerance."""
    sample = Sample.draw(trial, profile, ragged=True)
    trial(**sample.placed(sample.batch(placing), np.nan))


@law(lambda profile, subject: ["one_token"] if profile.per_token and profile.op in unifops.OPS else [])
def decoding_matches_the_oracle(trial: Trial, profile: Profile, variant: str) -> None:
    """One token per row, which often has a path of its own, is the oracle's under any mix of options."""

    def at_random(name: str, options: Sequence[Any]) -> Any:
        return options[int(trial.random.integers(len(options)))]

    for _ in range(1 if trial.chooser else _DECODE_MIXES):
        mixing = replace(trial, chooser=trial.chooser or at_random)
        trial(**Sample.draw(mixing, profile, ragged=False, times=(1,)).arguments)


def _inputs(profile: Profile, arguments: Arguments) -> dict[str, Array]:
    """The arrays that must have gradients, with a cache's parts under dotted names."""
    named = {name: value for name, value in arguments.items() if name not in profile.constants}
    if "cache" in named:
        named |= {"cache.keys": named["cache"].keys, "cache.values": named["cache"].values}
    return {
        name: value for name, value in named.items() if isinstance(value, np.ndarray) and value.dtype.name in FLOATS
    }


def _with_inputs(arguments: Arguments, inputs: dict[str, Any]) -> Arguments:
    changed = dict(arguments)
    for name, value in inputs.items():
        whole, _, part = name.partition(".")
        changed[whole] = changed[whole]._replace(**{part: value}) if part else value
    return changed


def _outputs(result: Any) -> list[Any]:
    if not isinstance(result, tuple):
        return [result]
    return [result[0], *(result[1][:2] if isinstance(result[1], tuple) else result[1:])]


def _weights(trial: Trial, result: Any) -> list[Array]:
    """A random weight for each element of a result. A cache's are cut to the slots in use, and 0 in the others."""
    weights = [trial.normal(*each.shape).astype(np.float64) for each in _outputs(result)]
    if isinstance(result, tuple) and isinstance(cache := result[1], KVCache):
        used = np.arange(cache.lengths.max())[:, None] < cache.lengths[:, None, None, None]
        weights[1:] = (each[:, :, : used.shape[2]] * used for each in weights[1:])
    return weights


def _weighted(result: Any, weights: list[Any], total: Callable[[Any, Any], Any]) -> Any:
    pairs = zip(_outputs(result), weights, strict=True)
    return sum(total(each[tuple(map(slice, weight.shape))], weight) for each, weight in pairs)


def _differentiates(profile: Profile, subject: Subject) -> list[str]:
    if not (profile.smooth and subject.has_gradients):
        return []
    is_kernel = subject.implementation != "reference" and not subject.framework.compile_seconds
    return placings(profile, "holes", "packed") + (["long"] if profile.paddings and is_kernel else [])


@law(_differentiates)
def gradients_agree(trial: Trial, profile: Profile, placing: str) -> None:
    """Gradients are the oracle's, by central differences, and exactly 0 at padding."""
    if placing == "long":
        placing = hardest_placing(profile)
        trial = replace(trial, chooser=trial.chooser or (lambda name, options: _LONG.get(name, options[0])))
    sample, subject, smooth = Sample.draw(trial, profile, ragged=True, times=(9, 1, 70)), trial.subject, profile.smooth
    assert smooth
    arguments = sample.placed(sample.batch(placing), np.nan)
    inputs, xp = _inputs(profile, arguments), subject.framework.xp
    wide = _with_inputs(arguments, {name: each.astype(np.float64) for name, each in inputs.items()})
    weights = _weights(trial, smooth(**wide))

    sent = {name: subject.send(value) for name, value in arguments.items()}
    sent_weights = [subject.send(each.astype("f8" if trial.dtype == "float64" else "f4")) for each in weights]

    def loss(*arrays: Any) -> Any:
        result = subject.invoke(profile.op, _with_inputs(sent, dict(zip(inputs, arrays, strict=True))))
        return _weighted(result, sent_weights, lambda each, weight: xp.sum(xp.astype(each, weight.dtype) * weight))

    @np.errstate(invalid="ignore")  # unused slots of a cache hold infinities, and have no weight
    def slope(name: str, direction: Array) -> float:
        start = inputs[name].astype(np.float64)
        ahead, behind = (smooth(**_with_inputs(wide, {name: start + step * direction})) for step in (_STEP, -_STEP))
        rise, fall = (_weighted(each, weights, lambda a, b: np.nansum(a * b)) for each in (ahead, behind))
        return float(rise - fall) / (2 * _STEP)

    gradients = subject.gradients(loss, [subject.send(each) for each in inputs.values()])
    for (name, given), gradient in zip(inputs.items(), map(subject.fetch, gradients), strict=True):
        _check_gradient(trial, f"the gradient of {name}", given, gradient, partial(slope, name))


def _check_gradient(trial: Trial, name: str, given: Array, gradient: Array, slope: Callable[..., float]) -> None:
    """A few elements one by one, and then all of them along a random direction."""
    require_form(name, gradient, given.shape, given.dtype)
    real, found = np.isfinite(given.astype(np.float64)), gradient.astype(np.float64)
    expected = np.where(real, np.nan_to_num(found), 0)
    for at in trial.random.permutation(np.flatnonzero(real))[:_ELEMENTS_TRIED]:
        expected.flat[at] = slope(np.arange(given.size).reshape(given.shape) == at)
    allowed = TOLERANCES["gradients"].bound(expected, np.dtype(trial.dtype)) * real
    require_within(name, found, expected, allowed)
    direction = trial.random.choice([-1.0, 1.0], given.shape) * real
    along = np.array([(found * direction).sum()])
    require_within(
        f"{name}, along a random direction,", along, np.array([slope(direction)]), float(np.linalg.norm(allowed))
    )
