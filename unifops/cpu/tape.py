"""A record of what one call allocates and launches."""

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


recording: ContextVar[Tape | None] = ContextVar("unifops.tape", default=None)
