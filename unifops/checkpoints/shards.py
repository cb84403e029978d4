"""safetensors files, read and written a piece at a time. The library would hold a whole file in memory to write it."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and float8)
import numpy as np
import safetensors

from unifops.files import DTYPE_CODES, DTYPES, FileError, reading
from unifops.plugin import HostArray

_PREFIX = 8  # bytes that give the header's length
_LONGEST_HEADER = 100_000_000
_CACHE_LINE = 64


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Stored:
    """A tensor's place in a file. Indexing or slicing its first axis gives the place of that part."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def layout(self) -> Layout:
        return Layout(self.dtype, self.shape)

    def __getitem__(self, index: int | slice) -> "Stored":
        chosen, rest = range(self.shape[0])[index], self.shape[1:]
        first, shape = (chosen, rest) if isinstance(chosen, int) else (chosen.start, (len(chosen), *rest))
        return replace(self, shape=shape, offset=self.offset + first * Layout(self.dtype, rest).nbytes)

    def flat(self) -> "Stored":
        return replace(self, shape=(math.prod(self.shape),))

    def error(self, cause: str) -> FileError:
        return FileError(self.file, f"{self.name} {cause}")

    def read(self) -> HostArray:
        with reading(self.file):
            data = np.fromfile(self.file, np.uint8, self.layout.nbytes, offset=self.offset)
        if data.size < self.layout.nbytes:
            raise self.error("was cut short while it was being read")
        return data.view(self.dtype).reshape(self.shape)

    def write(self, values: HostArray) -> None:
        with self.file.open("r+b") as file:
            file.seek(self.offset)
            file.write(values.reshape(-1).view(np.uint8).data)


class Shard(NamedTuple):
    tensors: dict[str, Stored]
    metadata: dict[str, str]


def open_shard(path: Path) -> Shard:
    with reading(path) as size:
        try:
            safetensors.safe_open(path, "numpy", backend="pread")
        except safetensors.SafetensorError as error:
            cause = f"is truncated or not in safetensors format ({size} bytes; {error})"
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                cut = [each for each in _read_header(path).tensors.values() if each.offset + each.layout.nbytes > size]
                cause = f"is truncated: it ends after {size} bytes, within {cut[0].name}"
            raise FileError(path, cause) from None
        return _read_header(path)


def _read_header(path: Path) -> Shard:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_PREFIX), "little")
        header = json.loads(file.read(length if length <= _LONGEST_HEADER else 0))
    metadata, tensors = header.pop("__metadata__", None) or {}, {}
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in DTYPES:
            raise FileError(path, f"{name} has the dtype {entry['dtype']}, which unifops cannot read")
        offset = _PREFIX + length + entry["data_offsets"][0]
        tensors[name] = Stored(path, name, DTYPES[entry["dtype"]], tuple(entry["shape"]), offset)
    return Shard(tensors, metadata)


def create_shard(path: Path, layouts: Mapping[str, Layout], metadata: Mapping[str, str]) -> dict[str, Stored]:
    """Write a header, and return the places that are yet to be filled."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    starts, end = {}, 0
    # The format allows no gaps, so only this order keeps large tensors on cache lines, and all on their element size.
    for name, layout in sorted(layouts.items(), key=lambda item: -math.gcd(item[1].nbytes, _CACHE_LINE)):
        starts[name], end = end, end + layout.nbytes
        header[name] = {"dtype": DTYPE_CODES[layout.dtype], "shape": layout.shape, "data_offsets": (starts[name], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_PREFIX + len(text)) % _CACHE_LINE)
    path.write_bytes(len(text).to_bytes(_PREFIX, "little") + text)
    return {name: Stored(path, name, *layouts[name], _PREFIX + len(text) + start) for name, start in starts.items()}


def flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
