"""A record of what one call allocates, launches and overwrites."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unifops.plugin import Array


class Launch(NamedTuple):
    kernel: str
    nanoseconds: int
    arguments: tuple[Any, ...]


@dataclass
class Tape:
    allocations: list[Array] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    donations: list[Array] = field(default_factory=list)
    longest: list[int] | None = None
    """For each row, a length of the cache up to which the call would have done the same."""


recording: ContextVar[Tape | None] = ContextVar("unifops.tape", default=None)
