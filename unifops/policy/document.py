"""Reads a YAML file that may be hostile: only plain data, within limits, and with no key given twice."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from unifops.files import FileError, read_bytes
from unifops.text import printable

MAX_BYTES = 1 << 20
MAX_VALUE_LENGTH = 10_000
# These hold with every alias expanded.
MAX_VALUES = 100_000
MAX_CHARACTERS = 1 << 22
MAX_DEPTH = 32

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read_document(path: Path) -> Any:
    data = read_bytes(path, MAX_BYTES)
    try:
        _Census().take(yaml.parse(data, _Loader))
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        cause = place + ", ".join(filter(None, (error.context, error.problem)))
        if isinstance(error, yaml.scanner.ScannerError):
            cause += "; look for a tab, a no-break space, or text that needs quotes"
    except yaml.reader.ReaderError as error:
        cause = f"is not text in UTF-8, or in UTF-16 with a byte order mark: {error.reason} at byte {error.position}"
    except (ValueError, LookupError, AttributeError) as error:  # PyYAML's, for values such as the date 2025-13-01
        cause = f"has a value that does not fit its YAML type: {error}"
    raise FileError(path, printable(cause))


@dataclass
class _Open:
    """A mapping or a list whose end has not come yet, with the census at its start."""

    event: Any
    values: int
    characters: int
    levels: int = 1
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def expects_key(self) -> bool:
        return isinstance(self.event, yaml.MappingStartEvent) and self.children % 2 == 0


class _Census:
    """Measures a document from the parser's events, before anything recurses into it or expands an alias."""

    def __init__(self) -> None:
        self.values = self.characters = 0
        self.anchored: dict[str, tuple[int, int, int]] = {}  # values, characters and levels
        self.open: list[_Open] = []
        self.section: str | None = None

    def take(self, events: Iterable[Any]) -> None:
        for event in events:
            if isinstance(event, yaml.CollectionEndEvent):
                closed = self.open.pop()
                size = self.values - closed.values, self.characters - closed.characters, closed.levels
                self.anchored[closed.event.anchor] = size
                self._nest(event, closed.levels)
            elif isinstance(event, yaml.NodeEvent):
                self._place(event)
                self._count(event)

    def _place(self, event: Any) -> None:
        if not self.open:
            return
        parent = self.open[-1]
        if parent.expects_key() and isinstance(event, yaml.ScalarEvent):
            if len(self.open) == 1:
                self.section = event.value
            if event.value in parent.keys and event.value != "<<":
                raise self._refusal(event, f"the key {event.value[:80]!r} is given twice")
            parent.keys.add(event.value)
        parent.children += 1

    def _count(self, event: Any) -> None:
        values, characters = 1, 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchored:
                raise self._refusal(event, f"the alias *{event.anchor} must come after the whole of its anchor's value")
            values, characters, levels = self.anchored[event.anchor]
            self._nest(event, levels)
        elif isinstance(event, yaml.ScalarEvent):
            if (characters := len(event.value)) > MAX_VALUE_LENGTH:
                raise self._refusal(event, f"a value has {characters} characters, and the limit is {MAX_VALUE_LENGTH}")
            if event.anchor:
                self.anchored[event.anchor] = values, characters, 0
        else:
            self._nest(event, 1)
            self.open.append(_Open(event, self.values, self.characters))
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limits = f"{MAX_VALUES} values and {MAX_CHARACTERS} characters"
            raise self._refusal(event, f"with its aliases expanded, the file is past the limit of {limits}")

    def _nest(self, event: Any, levels: int) -> None:
        """Put a value of this many levels into the innermost open one."""
        if len(self.open) + levels > MAX_DEPTH:
            raise self._refusal(event, f"values are nested deeper than the limit of {MAX_DEPTH} levels")
        if self.open:
            self.open[-1].levels = max(self.open[-1].levels, levels + 1)

    def _refusal(self, event: Any, problem: str) -> yaml.MarkedYAMLError:
        context = None if self.section is None else f"in section {self.section[:80]!r}"
        return yaml.MarkedYAMLError(context, None, problem, event.start_mark)
