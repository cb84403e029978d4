"""The kinds of value that the commands' options take, as `argparse` types."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def at_least(least: int, *, at_most: int | None = None) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, got {text}")
        if at_most is not None and int(text) > at_most:
            raise argparse.ArgumentTypeError(f"must be at most {at_most}, got {text}")
        return int(text)

    return integer


def writable(text: str) -> Path:
    """Checked now, so that a long run is not lost to a typing error."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}: it must be a file that can be written")
    return path
