"""A record of what one call allocates, launches and overwrites."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from unifops.plugin import Array


class Launch(NamedTuple):
    kernel: str
    nanoseconds: int
    arguments: tuple[Any, ...]


class Tape(NamedTuple):
    allocations: list[Array]
    launches: list[Launch]
    donations: list[Array]


recording: ContextVar[Tape | None] = ContextVar("unifops.tape", default=None)
