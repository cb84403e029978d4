"""The filters that single out checks and vectors by their labels."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

Filters = Mapping[str, Sequence[str]]

_MOST_LISTED = 20
_EXAMPLES = {
    "op": "gated_delta",
    "framework": "numpy,torch",
    "implementation": "cpu",
    "dtype": "bfloat16",
    "case": "padding/mask or 'ollama*'",
}


class Labelled(Protocol):
    @property
    def labels(self) -> Mapping[str, str]: ...


Item = TypeVar("Item", bound=Labelled)


def add_filters(parser: argparse.ArgumentParser, labels: Iterable[str] = _EXAMPLES) -> None:
    from unifops.options import names  # late, like all of unifops here, which loads NumPy

    for label in labels:
        advice = f"only these, such as {_EXAMPLES[label]}"
        parser.add_argument(f"--{label}", type=names, action="extend", metavar="NAMES", help=advice)


def chosen_filters(arguments: argparse.Namespace) -> Filters:
    return {label: patterns for label in _EXAMPLES if (patterns := getattr(arguments, label, None))}


def fits(name: str, pattern: str) -> bool:
    """Whether a name fits a glob pattern. A case's name also stands for its variants, ``name/variant``."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


def narrow(items: Iterable[Item], filters: Filters) -> list[Item]:
    """The items that fit, for each label, one of its patterns.

    Raises:
        LookupError: A pattern selects nothing, so that a typing error or a missing framework cannot pass for success.
    """
    kept = everything = list(items)
    for label, patterns in filters.items():
        known = dict.fromkeys(item.labels[label] for item in everything)
        if unknown := [pattern for pattern in patterns if not any(fits(name, pattern) for name in known)]:
            advice = f"; there are {', '.join(known)}" if 0 < len(known) <= _MOST_LISTED else ""
            raise LookupError(f"nothing matches --{label} {','.join(unknown)}{advice}")
        kept = [item for item in kept if any(fits(item.labels[label], pattern) for pattern in patterns)]
    idle = [
        f"--{label} {pattern}"
        for label, patterns in filters.items()
        for pattern in patterns
        if not any(fits(item.labels[label], pattern) for item in kept)
    ]
    if idle:
        raise LookupError(f"nothing matches {' '.join(idle)}")
    return kept
