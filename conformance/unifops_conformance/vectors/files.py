"""Reading and writing files, with errors that name the file and the cause."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy

from ..oracle import Array

Tensors = dict[str, Array]

MAX_BYTES = 16 << 20

# safetensors' own NumPy reader knows neither bfloat16 nor float8.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class FileError(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path}: {cause}")


class MissingFileError(FileError):
    pass


def read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise FileError(path, "is not a plain file")
        if size > MAX_BYTES:
            raise FileError(path, f"has {size} bytes, and the limit is {MAX_BYTES >> 20} MiB")
        return path.read_bytes()
    except FileNotFoundError:
        raise MissingFileError(path, "no such file") from None
    except OSError as error:
        raise FileError(path, error.strerror) from None


def read_tensors(path: Path) -> Tensors:
    data = read_bytes(path)
    try:
        stored = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FileError(path, f"is truncated or not in safetensors format ({len(data)} bytes; {error})") from None
    tensors = {}
    for name, tensor in sorted(stored):
        try:
            tensors[name] = np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        except (KeyError, ValueError):
            raise FileError(path, f"{name!r} is {tensor['dtype']} {tensor['shape']}, which no op has") from None
    return tensors


def encode_tensors(tensors: Tensors) -> bytes:
    # safetensors copies memory as it lies, whatever the strides.
    return safetensors.numpy.save({name: np.asarray(tensor, order="C") for name, tensor in tensors.items()})


def require_vacant(folder: Path) -> None:
    with _writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FileError(folder, "already exists; name a new or empty folder")
        if folder.resolve() == Path.cwd():
            raise FileError(folder, "is the working folder, which cannot be replaced; name a folder inside it")


def write_folder(folder: Path, contents: Mapping[Path, bytes]) -> None:
    """Make ``folder`` appear whole or not at all. ``contents`` is keyed by paths within it."""
    require_vacant(folder)
    with _writing(folder):
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unifops-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft")  # the scratch folder itself is private to its owner
            for path, data in contents.items():
                (draft / path).parent.mkdir(parents=True, exist_ok=True)
                (draft / path).write_bytes(data)
            if target.exists():
                target.rmdir()  # fails if files have arrived meanwhile
            draft.rename(target)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(folder, f"cannot be written: {error.strerror}") from None
