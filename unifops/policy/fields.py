"""Checks the values in a policy. Every error says where the value is, what was expected and what came."""

import difflib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from unifops.checks import either
from unifops.text import printable

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring = 2, 200


class PolicyError(ValueError):
    """A policy is wrong, or does not fit a model."""


class Place(NamedTuple):
    """The way to a value: the file, the section, and then keys."""

    steps: tuple[str, ...]

    def inside(self, step: str) -> "Place":
        return Place((*self.steps, step))

    def error(self, cause: str) -> PolicyError:
        return PolicyError(printable(": ".join((*self.steps, cause))))

    def wrong(self, expected: str, got: object) -> PolicyError:
        return self.error(f"must be {expected}, got {'nothing' if got is None else _brief.repr(got)}")

    def mapping(self, value: object, keys: Collection[str] | None = None, kind: str = "key") -> Mapping[Any, Any]:
        if not isinstance(value, Mapping):
            raise self.wrong("a mapping", value)
        if keys is not None:
            for key in value:
                self.choice(key, keys, kind)
        return value

    def choice(self, value: object, choices: Collection[str], kind: str) -> str:
        if isinstance(value, str) and value in choices:
            return value
        spellings = {choice.lower(): choice for choice in choices}
        close = difflib.get_close_matches(value.lower(), spellings, 1, 0.8) if isinstance(value, str) else []
        hint = f"did you mean {spellings[close[0]]}?" if close else f"expected {either(choices)}"
        raise self.error(f"unknown {kind} {_brief.repr(value)}; {hint}")

    def required(self, mapping: Mapping[str, Any], key: str) -> Any:
        if key not in mapping:
            misspelt = [each for each in mapping if isinstance(each, str) and each.lower() == key]
            raise self.error(f"lacks the key {key!r}" + (f", which {misspelt[0]!r} is not" if misspelt else ""))
        return mapping[key]

    def enabled(self, value: object) -> bool:
        flag = self.required(self.mapping(value), "enabled")
        if not (isinstance(flag, int) and flag in (0, 1)):  # the text "false" would count as true
            raise self.inside("enabled").wrong("True or False", flag)
        return bool(flag)

    def items(self, value: object) -> list[Any]:
        """A list, for which a lone item may stand."""
        if value is None:
            raise self.wrong("a list", value)
        return list(value) if isinstance(value, list | tuple) else [value]
