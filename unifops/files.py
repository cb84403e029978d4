"""Reading and writing files, with errors that name the file and the cause."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# NumPy's name for each safetensors dtype. safetensors' own NumPy reader knows neither bfloat16 nor float8.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DTYPE_CODES = {name: code for code, name in DTYPES.items()}


class FileError(ValueError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return ": ".join(map(str, self.args))


class MissingFileError(FileError):
    pass


@contextmanager
def reading(path: Path) -> Iterator[int]:
    """Give the size of a plain file, and blame that file for what the system refuses."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise FileError(path, "is not a plain file")
        yield size
    except FileNotFoundError:
        raise MissingFileError(path, "no such file") from None
    except OSError as error:
        raise FileError(path, error.strerror or error) from None


def read_bytes(path: Path, limit: int) -> bytes:
    with reading(path) as size:
        if size > limit:
            raise FileError(path, f"has {size} bytes, and the limit is {limit >> 20} MiB")
        return path.read_bytes()


def require_vacant(folder: Path) -> None:
    with _writing(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise FileError(folder, "already exists; name a new or empty folder")
        if folder.resolve() == Path.cwd():
            raise FileError(folder, "is the working folder, which cannot be replaced; name a folder inside it")
        if folder.resolve().is_mount():
            raise FileError(folder, "is a mount point, which cannot be replaced; name a folder inside it")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Give a draft to fill, which then becomes `folder` whole or not at all."""
    require_vacant(folder)
    with _writing(folder):
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unifops-", dir=target.parent) as scratch:
            draft = Path(scratch, "draft")  # the scratch folder itself is private to its owner
            draft.mkdir()
            yield draft
            if target.exists():
                target.rmdir()  # fails if files have arrived meanwhile
            draft.rename(target)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(folder, f"cannot be written: {error.strerror}") from None
