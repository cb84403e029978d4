"""Precision policies, in the YAML of Transformer Engine's debug tools. Reading one needs no framework."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unifops.files import FileError
from unifops.policy.document import read_document
from unifops.policy.features import (
    FEATURES,
    GEMMS,
    OBSERVERS,
    SYNONYMS,
    TENSORS,
    Key,
    Rounding,
    Settings,
    disabled_gemms,
    read_features,
    roundings,
)
from unifops.policy.fields import Place, PolicyError
from unifops.policy.selectors import Selector, read_selector

__all__ = ["GEMMS", "TENSORS", "Policy", "PolicyError", "Rounding", "Section"]

_NAMESPACE = "transformer_engine"


class Section(NamedTuple):
    """An enabled section.

    Attributes:
        matches: Whether it selects the layer of a given name.
        roundings: What becomes of each tensor that does not stay wide, by GEMM and tensor.
        disabled: The GEMMs in which real FP8 is off, each with the feature that says so.
    """

    name: str
    place: Place
    matches: Selector
    settings: Mapping[Key, Settings]
    roundings: Mapping[tuple[str, str], Rounding]
    disabled: Mapping[str, str]


class Policy:
    """Says, per layer, GEMM and tensor, whether and how to quantize. Every fault in it raises `PolicyError`."""

    def __init__(self, sections: Mapping[str, Any], source: str = "policy") -> None:
        """`sections` is what the YAML holds, and `source` its name in errors."""
        top = Place((source,))
        if not isinstance(sections, Mapping) or not sections:
            raise top.wrong("a mapping from names to sections", sections)
        places = {name: top.inside(f"section {str(name)!r}") for name in sections}
        self.source = source
        self.sections = tuple(
            _read_section(str(name), places[name], body)
            for name, body in sections.items()
            if places[name].enabled(body)
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Policy":
        try:
            return cls(read_document(Path(path)), str(path))
        except FileError as error:
            raise PolicyError(str(error)) from None

    def lookup(self, layer: str, feature: str, gemm: str | None = None, tensor: str | None = None) -> Settings | None:
        """A feature's flat settings, such as `{"gemm": "fprop", "tensor": "weight", "quant_format": "FP8E4M3"}`.

        None if it does not select that layer, GEMM and tensor. What a feature does not select by may be left out.
        """
        asked = Place(("lookup",))
        asked.choice(feature, (*FEATURES, *SYNONYMS), "feature")
        feature = SYNONYMS.get(feature, feature)
        for level, value, choices in (("gemm", gemm, GEMMS), ("tensor", tensor, TENSORS)):
            if value is not None or level in FEATURES[feature]:
                asked.choice(value, choices, level)
        section = self.section_for(layer)
        key: Any = (feature, gemm, tensor)[: 1 + len(FEATURES[feature])]
        return dict(section.settings[key]) if section and key in section.settings else None

    def section_for(self, *names: str) -> Section | None:
        """The one section that selects a layer, by any of the names that it goes by."""
        found = [section for section in self.sections if any(map(section.matches, names))]
        if len(found) > 1:
            raise found[0].place.error(f"selects the layer {names[0]!r}, and so does section {found[1].name!r}")
        return found[0] if found else None

    def assign(self, layers: Iterable[list[str]]) -> list[Section | None]:
        """The section for each of a model's layers, given their names. Every section must find a layer."""
        layers = list(layers)
        assigned = [self.section_for(*names) for names in layers]
        used = {section.place for section in assigned if section}
        for section in self.sections:
            if section.place not in used:
                examples = ", ".join(repr(names[0]) for names in layers[:4]) + ", ..." * (len(layers) > 4)
                raise section.place.error(f"matches no layer; the model's linear layers are: {examples or 'none'}")
        return assigned


def _read_section(name: str, place: Place, body: Mapping[str, Any]) -> Section:
    # Transformer Engine also takes a logger of this name outside its namespace.
    loose = {key: value for key, value in body.items() if key in OBSERVERS}
    read_features(place, loose)
    for key in body:
        if key in FEATURES or key in SYNONYMS:
            raise place.error(f"the feature {key} must be under the key {_NAMESPACE!r}")
    place.mapping({key: None for key in body if key not in loose}, ("enabled", "layers", _NAMESPACE))
    matches = read_selector(place.inside("layers"), place.required(body, "layers"))
    settings = read_features(place.inside(_NAMESPACE), body.get(_NAMESPACE, {}))
    return Section(name, place, matches, settings, roundings(place, settings), disabled_gemms(settings))
