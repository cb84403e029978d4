"""Descriptions of a rotary position embedding: by its parameters, or by ready angles."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from unifops.checks import Checker
from unifops.plugin import Array
from unifops.rotary.config import read_config
from unifops.rotary.spectrum import Spectrum, read_scaling

MAX_DIM = 1 << 16


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding.

    Attributes:
        dim: How many leading channels of each head rotate. Even.
        base: Pair i turns by `base ** (-2 * i / dim)` radians per position, before scaling.
        interleaved: Pair adjacent channels, instead of channel i with channel `i + dim / 2`.
        scaling: transformers' `rope_parameters`: linear, dynamic, llama3, yarn, longrope or proportional,
            and `mrope_section`.
    """

    dim: int
    base: float = 10000.0
    interleaved: bool = False
    scaling: Mapping[str, Any] | None = field(default=None, compare=False)
    spectrum: Spectrum = field(init=False, repr=False, compare=False)
    _identity: tuple[Any, ...] = field(init=False, repr=False)  # the spectrum, in a form that compares and hashes

    def __post_init__(self) -> None:
        check = Checker("Rope")
        dim, base = check.integer("dim", self.dim, 2, MAX_DIM), check.number("base", self.base, positive=True)
        if dim % 2:
            raise check.wrong_value("dim", "even", dim)
        if not isinstance(self.scaling, Mapping | None):
            raise check.wrong_type("scaling", "a dict like transformers' rope_parameters", type(self.scaling).__name__)
        scaling = None if self.scaling is None else copy.deepcopy(dict(self.scaling))
        spectrum = read_scaling(dim, base, scaling or {})
        vars(self).update(
            dim=dim,
            base=base,
            interleaved=check.flag("interleaved", self.interleaved),
            scaling=scaling,
            spectrum=spectrum,
            _identity=tuple(part.tobytes() if isinstance(part, np.ndarray) else part for part in spectrum),
        )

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


class RopeTable(NamedTuple):
    """Ready angles: `cos` and `sin` are `(batch or 1, time, dim / 2)`, with one column per rotated pair."""

    cos: Array
    sin: Array
    interleaved: bool = False
