"""Rotary position embedding, with its frequency scalings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .dtypes import Array
from .padding import Padding, Sequence


@dataclass(frozen=True)
class Rope:
    dim: int
    base: float = 10000.0
    interleaved: bool = False
    scaling: Mapping[str, Any] | None = None


class RopeTable(NamedTuple):
    cos: Array
    sin: Array
    interleaved: bool = False


def apply_rope(x: Array, rope: Rope | RopeTable, positions: Array | None = None) -> Array:
    return Padding(x.shape).run(lambda sequence: rotate(x, sequence, rope, positions), x.shape[2:])


def rotate(
    x: Array, sequence: Sequence, rope: Rope | RopeTable | None, positions: Array | None, start: int = 0
) -> Array:
    """One sequence of ``x`` ``[B, T, H, D]``, rotated. Without ``positions``, its tokens count up from ``start``."""
    heads = sequence.of(x)
    if rope is None:
        return heads
    if isinstance(rope, RopeTable):
        cos, sin = (sequence.of(np.broadcast_to(part, x.shape[:2] + part.shape[2:])) for part in (rope.cos, rope.sin))
    elif positions is None:
        cos, sin = _cos_sin(rope, start + np.arange(len(heads)))
    else:
        cos, sin = _cos_sin(rope, positions[..., sequence.row, sequence.tokens])
    pairs = cos.shape[-1]
    out = heads.copy()
    for pair in range(pairs):
        first, second = (2 * pair, 2 * pair + 1) if rope.interleaved else (pair, pair + pairs)
        c, s = cos[:, pair, None], sin[:, pair, None]
        out[..., first] = heads[..., first] * c - heads[..., second] * s
        out[..., second] = heads[..., first] * s + heads[..., second] * c
    return out


def _cos_sin(rope: Rope, positions: Array) -> tuple[Array, Array]:
    """Both ``[T, dim / 2]``, from positions ``[T]`` or ``[3, T]``."""
    frequencies, amplitude = _frequencies(rope, length=int(positions.max()) + 1)
    per_pair = positions[_mrope_axes(rope.scaling or {})].T if positions.ndim == 2 else positions[:, None]
    return amplitude * np.cos(per_pair * frequencies), amplitude * np.sin(per_pair * frequencies)


def _mrope_axes(scaling: Mapping[str, Any]) -> list[int]:
    """Which of the three positions (time, height, width) turns each pair."""
    sections = scaling["mrope_section"]
    if scaling.get("mrope_interleaved"):
        return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))]
    return [axis for axis, size in enumerate(sections) for _ in range(size)]


def _frequencies(rope: Rope, length: int) -> tuple[Array, float]:
    """Each pair's radians per position in a row of ``length`` tokens, and the factor on cos and sin."""
    scaling = rope.scaling or {}
    exponents = -np.arange(0, rope.dim, 2) / rope.dim
    plain = rope.base**exponents
    factor = scaling.get("factor", 1.0)
    trained = scaling.get("original_max_position_embeddings", 0)

    def blend(kept: Array) -> Array:
        """The plain frequency where ``kept`` is 1 or more, the linearly scaled one where it is 0 or less."""
        share = np.clip(kept, 0, 1)
        return np.asarray(share * plain + (1 - share) * plain / factor)

    match scaling.get("rope_type", "default"):
        case "default":
            return plain, 1.0
        case "linear":
            return plain / factor, 1.0
        case "dynamic":
            stretch = factor * max(length / scaling["max_position_embeddings"], 1) - (factor - 1)
            return (rope.base * stretch ** (rope.dim / (rope.dim - 2))) ** exponents, 1.0
        case "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            return blend((trained * plain / math.tau - low) / (high - low)), 1.0
        case "yarn":
            first, last = _yarn_ramp(rope, scaling)
            return blend((last - np.arange(len(plain))) / (last - first)), _yarn_amplitude(scaling)
        case "longrope":
            divisors = np.array(scaling["long_factor" if length > trained else "short_factor"])
            amplitude = math.sqrt(1 + math.log(max(factor, 1), trained))
            return plain / divisors, scaling.get("attention_factor", amplitude)
        case unknown:
            raise ValueError(f"the oracle has no rope_type {unknown!r}")


def _yarn_ramp(rope: Rope, scaling: Mapping[str, Any]) -> tuple[float, float]:
    """The pairs that make ``beta_fast`` and ``beta_slow`` full turns over the trained length."""
    first, last = (
        rope.dim / 2 * math.log(scaling["original_max_position_embeddings"] / (math.tau * turns), rope.base)
        for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dim - 1)
    return first, last if last != first else last + 0.001


def _yarn_amplitude(scaling: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    over, under = scaling.get("mscale"), scaling.get("mscale_all_dim")
    amplitude = (1 + growth * over) / (1 + growth * under) if over and under else 1 + growth
    return float(scaling.get("attention_factor", amplitude))
