"""The manifest, which lists a folder's vectors. Every later release must go on reading format 1."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import unifops
from unifops.files import DTYPES, FileError, read_bytes

from .calls import OPTIONS
from .files import MAX_BYTES

MANIFEST, INPUTS, EXPECTED = Path("manifest.json"), Path("inputs"), Path("expected")
FORMAT, VERSION = "unifops-vectors", 1
MAX_DEPTH = 16

# A name becomes part of a path and of a shell command, so it has no separator and nothing to quote.
_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)


@dataclass(frozen=True)
class Vector:
    name: str
    op: str
    case: str
    dtype: str
    options: dict[str, Any]
    outputs: dict[str, str]  # each one's safetensors dtype

    @property
    def labels(self) -> dict[str, str]:
        return {"op": self.op, "dtype": self.dtype, "case": self.case, "name": self.name}

    @property
    def file(self) -> str:
        return f"{self.name}.safetensors"


def encode_manifest(vectors: Iterable[Vector]) -> bytes:
    """JSON with a line per vector, so that grep finds all of one."""
    heading = f'"format": "{FORMAT}", "version": {VERSION}, "written_by": "unifops {unifops.__version__}"'
    lines = ",\n".join(json.dumps(asdict(vector), allow_nan=False) for vector in vectors)
    return f'{{{heading}, "vectors": [\n{lines}\n]}}\n'.encode()


def read_manifest(folder: Path) -> list[Vector]:
    path = folder / MANIFEST
    text = read_bytes(path, MAX_BYTES)
    try:
        manifest = json.loads(text)
        _limit_depth(manifest)
    except RecursionError:
        raise FileError(path, f"is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise FileError(path, f"is truncated or not JSON ({error})") from None
    try:
        return _vectors(manifest)
    except ValueError as error:
        raise FileError(path, error) from None


def _limit_depth(value: object, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for inner in value.values() if isinstance(value, dict) else value:
            _limit_depth(inner, depth + 1)


def _vectors(manifest: Any) -> list[Vector]:
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f'is not a manifest of vectors, which has "format": "{FORMAT}"')
    version, entries = manifest.get("version"), manifest.get("vectors")
    if version != VERSION:
        advice = "; upgrade unifops" if isinstance(version, int) and version > VERSION else ""
        raise ValueError(f"has format version {version!r:.40}, and this unifops reads {VERSION}{advice}")
    if not isinstance(entries, list) or not entries:
        raise ValueError('"vectors" must be a list of at least one vector')
    vectors = [_vector(f"vectors[{index}]", entry) for index, entry in enumerate(entries)]
    [(name, count)] = Counter(vector.name for vector in vectors).most_common(1)
    if count > 1:
        raise ValueError(f"{count} vectors are named {name}")
    return vectors


def _vector(place: str, entry: Any) -> Vector:
    def require(key: str, holds: object, expected: str) -> None:
        if not holds:
            raise ValueError(f"{place}.{key} must be {expected}, got {entry.get(key)!r:.200}")

    if not isinstance(entry, dict):
        raise ValueError(f"{place} must be an object, got {entry!r:.200}")
    for key in ("name", "op", "case", "dtype"):
        require(key, isinstance(entry.get(key), str), "a string")
    for key in ("options", "outputs"):
        require(key, isinstance(entry.get(key), dict), "an object")
    vector = Vector(*(entry[field.name] for field in fields(Vector)))
    require("name", _NAME.fullmatch(vector.name), "up to 200 letters, digits, '_', '.' and '-'")
    require("op", vector.op in OPTIONS, f"one of {', '.join(OPTIONS)}")
    require("options", vector.options.keys() == OPTIONS[vector.op].keys(), f"keyed by {[*OPTIONS[vector.op]]}")
    require("outputs", all(str(dtype) in DTYPES for dtype in vector.outputs.values()), "safetensors dtypes")
    return vector
