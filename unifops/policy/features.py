"""What a section does to its layers: each feature's lists and structs, flattened to settings by GEMM and tensor."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from unifops.policy.fields import Place

GEMMS = {
    "fprop": ("activation", "weight", "output"),
    "dgrad": ("gradient", "weight", "dgrad"),
    "wgrad": ("gradient", "activation", "wgrad"),
}
"""The two operands and the result of each."""
TENSORS = ("activation", "weight", "gradient", "output", "dgrad", "wgrad")
_GRADIENTS = ("gradient", "dgrad", "wgrad")
_CHOICES = {"gemm": tuple(GEMMS), "tensor": TENSORS}

FEATURES = {
    "FakeQuant": ("gemm", "tensor"),
    "PerTensorScaling": ("gemm", "tensor"),
    "DisableFP8GEMM": ("gemm",),
    "DisableFP8Layer": (),
}
"""What each one selects by."""
SYNONYMS = {"DisableQuantizationGEMM": "DisableFP8GEMM", "DisableQuantizationLayer": "DisableFP8Layer"}
OBSERVERS = ("LogTensorStats", "LogFp8TensorStats", "LogNvfp4TensorStats", "DumpTensors")

_FORMATS = {"FP8E4M3": "e4m3", "FP8E5M2": "e5m2", "MXFP8E4M3": "e4m3", "MXFP8E5M2": "e5m2"}

Key: TypeAlias = tuple[str, ...]
"""A feature, followed by as much of a GEMM and a tensor as it selects by."""
Settings: TypeAlias = dict[str, str]


class Rounding(NamedTuple):
    """A round trip through FP8. `block`, `format` and `pow2` are for `fp8_fake_quantize`, on the tensor as a matrix."""

    feature: str
    quant_format: str
    block: tuple[int | None, int | None]
    format: str
    pow2: bool


def read_features(place: Place, features: object) -> dict[Key, Settings]:
    table: dict[Key, Settings] = {}
    for name, body in place.mapping(features, (*FEATURES, *SYNONYMS, *OBSERVERS), "feature").items():
        here = place.inside(name)
        if not here.enabled(body):
            continue
        if name in OBSERVERS:
            raise here.error("only records tensors, which unifops does not do; remove it or set `enabled: False`")
        feature = SYNONYMS.get(name, name)
        levels, options = FEATURES[feature], ("quant_format",) if feature == "FakeQuant" else ()
        here.mapping(body, ("enabled", *_selecting_keys(levels), *options))
        for settings in _flatten(here, body, levels, options):
            key = (feature, *(settings[level] for level in levels))
            if options and "quant_format" not in settings:
                raise here.error(f"lacks the key 'quant_format' for the {settings['tensor']} of {settings['gemm']}")
            table[key] = settings
    return table


def disabled_gemms(table: Mapping[Key, Settings]) -> dict[str, str]:
    """Each with the feature that disables it."""
    if ("DisableFP8Layer",) in table:
        return dict.fromkeys(GEMMS, "DisableFP8Layer")
    return {gemm: "DisableFP8GEMM" for gemm in GEMMS if ("DisableFP8GEMM", gemm) in table}


def roundings(place: Place, table: Mapping[Key, Settings]) -> dict[tuple[str, str], Rounding]:
    """By GEMM and tensor. PerTensorScaling stands for real FP8, so it can be disabled, and FakeQuant cannot."""
    found, disabled = {}, disabled_gemms(table)
    for gemm, tensors in GEMMS.items():
        for tensor in tensors:
            fake, scaled = table.get(("FakeQuant", gemm, tensor)), ("PerTensorScaling", gemm, tensor) in table
            if fake and scaled:
                raise place.error(f"both FakeQuant and PerTensorScaling select the {tensor} of {gemm}")
            if fake:
                found[gemm, tensor] = _rounding("FakeQuant", fake["quant_format"])
            elif scaled and gemm not in disabled:
                found[gemm, tensor] = _rounding("PerTensorScaling", "FP8E5M2" if tensor in _GRADIENTS else "FP8E4M3")
    return found


def _rounding(feature: str, quant_format: str) -> Rounding:
    microscaled = quant_format.startswith("MX")
    return Rounding(
        feature, quant_format, (1, 32) if microscaled else (None, None), _FORMATS[quant_format], microscaled
    )


def _selecting_keys(levels: tuple[str, ...]) -> list[str]:
    return [f"{level}{form}" for level in levels for form in ("s", "s_struct")]


def _flatten(
    place: Place, body: Mapping[str, Any], levels: tuple[str, ...], options: tuple[str, ...]
) -> Iterator[Settings]:
    """One dict for each choice at every level. An entry's keys override those around it."""
    if "quant_format" in body:
        place.choice(body["quant_format"], _FORMATS, "quant_format")
    if not levels:
        yield {key: body[key] for key in (*_CHOICES, *options) if key in body}
        return
    level, inner = levels[0], levels[1:]
    inner_keys, seen = _selecting_keys(inner), set()
    for here, entry in _entries(place, body, level):
        here.mapping(entry, (level, *inner_keys, *options))
        choice = here.choice(here.required(entry, level), _CHOICES[level], level)
        if choice not in seen:  # the first entry for a choice is the only one that counts
            seen.add(choice)
            overridden = inner_keys if any(key in entry for key in inner_keys) else ()
            around = {key: value for key, value in body.items() if key not in overridden}
            yield from _flatten(here if inner and overridden else place, {**around, **entry}, inner, options)


def _entries(place: Place, body: Mapping[str, Any], level: str) -> list[tuple[Place, Any]]:
    """A struct's entries, or those that a list is short for. The struct counts if there are both."""
    listed, struct = _selecting_keys((level,))
    if struct in body:
        entries = place.inside(struct).items(body[struct])
        return [(place.inside(f"entry {at} of {struct}"), entry) for at, entry in enumerate(entries, 1)]
    if listed in body:
        return [(place.inside(listed), {level: choice}) for choice in place.inside(listed).items(body[listed])]
    raise place.error(f"needs {listed} or {struct}")
