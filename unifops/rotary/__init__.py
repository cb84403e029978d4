"""Descriptions of a rotary position embedding: by its parameters, or by ready angles."""

import copy
import functools
import json
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from unifops.checks import Checker
from unifops.plugin import Array
from unifops.rotary.config import read_config
from unifops.rotary.spectrum import Spectrum, read_scaling
from unifops.tracing import untraced

MAX_DIM = 1 << 16


class Rope:
    """A rotary position embedding.

    Attributes:
        dim: How many leading channels of each head rotate. Even.
        base: Pair i turns by `base ** (-2 * i / dim)` radians per position, before scaling.
        interleaved: Pair adjacent channels, instead of channel i with channel `i + dim / 2`.
        scaling: transformers' `rope_parameters`: linear, dynamic, llama3, yarn, longrope or proportional,
            and `mrope_section`.
        json: Those four as text, which is how a compiled graph holds them.
    """

    # Not a dataclass, which tracers take apart and rebuild field by field.
    dim: int
    base: float
    interleaved: bool
    scaling: Mapping[str, Any] | None
    spectrum: Spectrum
    json: str
    _identity = ""  # a tracer may hash a Rope before it is built

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scaling: Mapping[str, Any] | None = None
    ) -> None:
        dim, base, interleaved, text, identity, parts = _checked(dim, base, interleaved, scaling)
        spectrum = Spectrum._make(np.array(part) if isinstance(part, tuple) else part for part in parts)
        scaling = None if scaling is None else copy.deepcopy(dict(scaling))
        vars(self).update(dim=dim, base=base, interleaved=interleaved, scaling=scaling, json=text)
        vars(self).update(spectrum=spectrum, _identity=identity)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Rope: {name} cannot be changed; make a new Rope")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rope) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Rope({self.dim}, base={self.base}, interleaved={self.interleaved}, scaling={self.scaling})"

    @classmethod
    def from_config(cls, config: Any, layer_type: str | None = None, *, interleaved: bool | None = None) -> "Rope":
        """The embedding of a transformers config, or of the dict in a `config.json`.

        Args:
            config: A multimodal config gives the embedding of its text model.
            layer_type: Needed when the config has one embedding per type of layer.
            interleaved: Configs rarely state the pairing. It is looked up by `model_type`, and is otherwise taken
                to be halves; this overrides it.
        """
        dim, base, adjacent, scaling = read_config(config, layer_type)
        return cls(dim, base, adjacent if interleaved is None else interleaved, scaling)

    @staticmethod
    @functools.lru_cache(64)
    def from_json(text: str) -> "Rope":
        """The inverse of the attribute `json`."""
        return Rope(*json.loads(text))


@untraced
def _checked(dim: int, base: float, interleaved: bool, scaling: Mapping[str, Any] | None) -> tuple[Any, ...]:
    """A rope's parameters, JSON, identity and spectrum, all as literals, so that compiled code can make a `Rope`."""
    check = Checker("Rope")
    dim, base = check.integer("dim", dim, 2, MAX_DIM), check.number("base", base, positive=True)
    if dim % 2:
        raise check.wrong_value("dim", "even", dim)
    if not isinstance(scaling, Mapping | None):
        raise check.wrong_type("scaling", "a dict like transformers' rope_parameters", type(scaling).__name__)
    interleaved, spectrum = check.flag("interleaved", interleaved), read_scaling(dim, base, scaling or {})
    text = json.dumps([dim, base, interleaved, scaling and dict(scaling)], default=_plain)
    parts = tuple(tuple(part.tolist()) if isinstance(part, np.ndarray) else part for part in spectrum)
    return dim, base, interleaved, text, repr((interleaved, *parts)), parts


def _plain(value: Any) -> Any:
    """NumPy's arrays and numbers, and the other sequences and reals that the checks let through."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) else float(value) if isinstance(value, Real) else bool(value)


class RopeTable(NamedTuple):
    """Ready angles: `cos` and `sin` are `(batch or 1, time, dim / 2)`, with one column per rotated pair."""

    cos: Array
    sin: Array
    interleaved: bool = False
