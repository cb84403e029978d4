"""Which layers a section is for, by their names."""

import re
from collections.abc import Callable
from typing import TypeAlias

from unifops.checks import either
from unifops.policy.fields import Place

Selector: TypeAlias = Callable[[str], bool]

_RANGE = re.compile(r" *([0-9]{1,9}) *(?:- *([0-9]{1,9}) *)?")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a dotted name
_NUMBER = re.compile(r"(?<!fc)(?<!\d)\d+")


def read_selector(place: Place, layers: object) -> Selector:
    """Names decide if they are given, and else the pattern. Otherwise both the types and the numbers must hold."""
    given = place.mapping(layers, _READERS)
    tests = {key: read(place.inside(key), given[key]) for key, read in _READERS.items() if given.get(key) is not None}
    if not tests:
        raise place.error(f"needs {either(_READERS)}")
    deciding = tests.get("exact_layer_names") or tests.get("layer_name_regex_pattern")
    return deciding or (lambda layer: all(test(layer) for test in tests.values()))


def _by_name(place: Place, value: object) -> Selector:
    return frozenset(_texts(place, value)).__contains__


def _by_pattern(place: Place, value: object) -> Selector:
    if not isinstance(value, str):
        raise place.wrong("a regular expression, in quotes", value)
    try:
        pattern = re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        raise place.error(f"is not a regular expression: {error}") from None
    return lambda layer: pattern.search(layer) is not None


def _by_type(place: Place, value: object) -> Selector:
    parts = _texts(place, value)
    return lambda layer: "all" in parts or any(part in layer for part in parts)


def _by_number(place: Place, value: object) -> Selector:
    items = place.items(value)
    ranges = [_range(place, item) for item in items if not (isinstance(item, str) and item.lower() == "all")]
    if len(ranges) < len(items):
        return lambda layer: True

    def matches(layer: str) -> bool:
        numbers = _INDEX.findall(layer)[:1] or _NUMBER.findall(layer)
        if len(numbers) > 1:
            raise place.error(f"cannot tell which number in {layer!r} is the layer's; select it by name or by pattern")
        return any(int(number) in each for number in numbers for each in ranges)

    return matches


def _range(place: Place, item: object) -> range:
    if type(item) is int and item >= 0:
        return range(item, item + 1)
    found = _RANGE.fullmatch(item) if isinstance(item, str) else None
    if not found or not (numbers := range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise place.wrong("numbers from 0 up, rising ranges such as 2-5, or all", item)
    return numbers


def _texts(place: Place, value: object) -> list[str]:
    texts = place.items(value)
    for text in texts:
        if not isinstance(text, str):
            raise place.wrong("text, in quotes if it looks like a number", text)
    return texts


_READERS = {
    "exact_layer_names": _by_name,
    "layer_name_regex_pattern": _by_pattern,
    "layer_types": _by_type,
    "layer_numbers": _by_number,
}
