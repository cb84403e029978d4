"""The frequency of every rotated pair, under each of transformers' scalings. All of it is float64."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unifops.checks import Checker, either
from unifops.plugin import Array, HostArray

_ALIASES = {"mrope": "default", "su": "longrope"}
_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor"),
    *("max_position_embeddings", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"),
    *("mrope_section", "mrope_interleaved"),
    *("finetuned", "interleaved", "llama_4_scaling_beta"),  # found in published configs; no effect on the angles
}


class Spectrum(NamedTuple):
    """Radians per position for each pair, and how they change once a row is longer than `context`.

    Attributes:
        magnitude: The factor on cos and sin.
        long: longrope's frequencies past the context.
        stretch: dynamic scaling's factor.
        axes: Which of three positions each pair follows, under `mrope_section`.
        fraction: The share of a head that the parameters say is rotated.
    """

    frequencies: HostArray
    magnitude: float = 1.0
    context: float | None = None
    long: HostArray | None = None
    stretch: float = 1.0
    axes: HostArray | None = None
    fraction: float | None = None

    def at_lengths(self, xp: Any, constant: Callable[[HostArray], Array], lengths: Array) -> Array:
        """The frequencies `(..., pairs)` of rows with these `lengths` `(..., 1)`. `constant` makes `xp`'s arrays."""
        assert self.context is not None
        frequencies, lengths = constant(self.frequencies), xp.astype(lengths, xp.float64)
        if self.long is not None:
            return xp.where(lengths > self.context, constant(self.long), frequencies)
        excess = xp.clip(lengths / self.context - 1, 0.0, None)
        return frequencies * (1 + self.stretch * excess) ** constant(np.linspace(0, -1, len(self.frequencies)))


class _Parameters:
    def __init__(self, dim: int, base: float, values: Mapping[str, Any]) -> None:
        self.check, self.base, self.pairs = Checker("Rope"), base, dim // 2
        self.values = {key: value for key, value in values.items() if value is not None}
        self.frequencies = base ** (-np.arange(self.pairs) / self.pairs)

    def number(self, key: str, default: float | None = None) -> float:
        if key not in self.values and default is None:
            raise self.check.wrong_value(f"scaling[{key!r}]", "given for this rope_type", "nothing")
        return self.check.number(f"scaling[{key!r}]", self.values.get(key, default), positive=True)

    def sequence(self, key: str, length: int, meaning: str) -> list[Any]:
        values = self.values.get(key)
        if not isinstance(values, Sequence | np.ndarray) or len(values) != length:
            got = len(values) if isinstance(values, Sequence | np.ndarray) else repr(values)
            raise self.check.wrong_value(f"scaling[{key!r}]", f"a list of {length} {meaning}", got)
        return list(values)

    def divided_by(self, key: str) -> HostArray:
        factors = self.sequence(key, self.pairs, "numbers, one per pair")
        return self.frequencies / [self.check.number(f"scaling[{key!r}]", each, positive=True) for each in factors]

    def context(self) -> float:
        return self.number("original_max_position_embeddings", self.values.get("max_position_embeddings"))

    def extension(self) -> float:
        """How many times longer the context is than in pretraining."""
        if "factor" in self.values or "max_position_embeddings" not in self.values:
            return self.number("factor")
        return self.number("max_position_embeddings") / self.context()

    def slowed(self, factor: float, share: HostArray) -> HostArray:
        """Frequencies moved by `share`, clipped to 0..1, of the way to being `factor` times lower."""
        return np.asarray(self.frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1)))


def _dynamic(given: _Parameters) -> Spectrum:
    context = given.number("max_position_embeddings", given.values.get("original_max_position_embeddings"))
    return Spectrum(given.frequencies, context=context, stretch=given.number("factor"))


def _llama3(given: _Parameters) -> Spectrum:
    low, high = given.number("low_freq_factor"), given.number("high_freq_factor")
    if high < low:
        raise given.check.wrong_value("scaling['high_freq_factor']", f"at least low_freq_factor={low}", high)
    turns = given.frequencies * given.context() / math.tau
    share = (high - turns) / (high - low) if high > low else 1.0 * (turns < low)
    return Spectrum(given.slowed(given.number("factor"), share))


def _yarn(given: _Parameters) -> Spectrum:
    factor = given.extension()
    if given.base <= 1:
        raise given.check.wrong_value("base", "above 1 for yarn", given.base)

    def pair_that_turns(key: str, default: float) -> float:
        turns = given.number(key) if given.values.get(key) else default
        return given.pairs * math.log(given.context() / (turns * math.tau), given.base)

    def temperature(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if given.values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * given.pairs - 1)
    share = (np.arange(given.pairs) - first) / (last - first or 0.001)
    magnitude = temperature(1)
    if given.values.get("mscale") and given.values.get("mscale_all_dim"):
        magnitude = temperature(given.number("mscale")) / temperature(given.number("mscale_all_dim"))
    return Spectrum(given.slowed(factor, share), given.number("attention_factor", magnitude))


def _longrope(given: _Parameters) -> Spectrum:
    context = given.context()
    if "attention_factor" in given.values:
        magnitude = given.number("attention_factor")
    else:
        magnitude = math.sqrt(1 + math.log(max(given.extension(), 1), max(context, 2)))
    return Spectrum(given.divided_by("short_factor"), magnitude, context, given.divided_by("long_factor"))


def _proportional(given: _Parameters) -> Spectrum:
    turning = np.arange(given.pairs) < int(given.number("partial_rotary_factor", 1.0) * given.pairs)
    return Spectrum(given.frequencies * turning / given.number("factor", 1.0))


_SCALINGS: dict[str, Callable[[_Parameters], Spectrum]] = {
    "default": lambda given: Spectrum(given.frequencies),
    "linear": lambda given: Spectrum(given.frequencies / given.number("factor")),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}


def interleaved_axes(section: Sequence[int], pairs: int) -> HostArray:
    """Time, height and width take turns; time also gets the turns that the other two have no pairs left for."""
    turn, axis = np.divmod(np.arange(pairs), 3)
    return np.where(turn < np.asarray(section)[axis], axis, 0)


def _axes(given: _Parameters) -> HostArray:
    name = "scaling['mrope_section']"
    section = [given.check.integer(name, each, 0) for each in given.sequence("mrope_section", 3, "integers")]
    if sum(section) != given.pairs:
        raise given.check.wrong_value(name, f"sizes that sum to dim / 2 = {given.pairs}", section)
    if given.values.get("mrope_interleaved"):
        return interleaved_axes(section, given.pairs)
    return np.repeat(np.arange(3), section)


def scaling_type(scaling: Mapping[str, Any]) -> str:
    named = str(scaling.get("rope_type") or scaling.get("type") or "default")
    return _ALIASES.get(named, named)


def read_scaling(dim: int, base: float, scaling: Mapping[str, Any]) -> Spectrum:
    given, kind = _Parameters(dim, base, scaling), scaling_type(scaling)
    check, keys = given.check, given.values.keys()
    if kind not in _SCALINGS or ("factor" in keys and not keys & {"rope_type", "type"}):
        raise check.wrong_value(
            "scaling['rope_type']", either(_SCALINGS), "nothing" if kind in _SCALINGS else repr(kind)
        )
    if unknown := keys - _KEYS:
        raise check.wrong_value(
            "scaling", "made of transformers' rope_parameters", f"unknown {sorted(map(str, unknown))}"
        )
    if given.number("rope_theta", base) != base:
        raise check.wrong_value("scaling['rope_theta']", f"equal to base={base}", scaling["rope_theta"])
    partial = "partial_rotary_factor" in keys and kind != "proportional"
    return _SCALINGS[kind](given)._replace(
        axes=_axes(given) if "mrope_section" in keys else None,
        fraction=given.number("partial_rotary_factor") if partial else None,
    )
