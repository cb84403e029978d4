"""Compiled kernels on disk. An entry cannot be stale or half written, and any trouble only means compiling again."""

import contextlib
import functools
import hashlib
import os
import uuid
from importlib import metadata
from pathlib import Path

import unifops
from unifops.cpu import target

_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("UNIFOPS_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "unifops")


@functools.cache
def _fingerprint() -> str:
    """A hash of all that machine code depends on. Kernels take constants from outside their own files."""
    facts = target.TRIPLE, target.CPU_NAME, target.FEATURES, metadata.version("numba"), metadata.version("llvmlite")
    digest = hashlib.sha256(repr((unifops.__version__, facts)).encode())
    for path in sorted(Path(unifops.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]


def _path(name: str) -> Path:
    return folder() / f"{name}-{_fingerprint()}"


def read(name: str) -> bytes | None:
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: the user has no home
        entry = _path(name).read_bytes()
        if hashlib.sha256(entry[_DIGEST_SIZE:]).digest() == entry[:_DIGEST_SIZE]:
            return entry[_DIGEST_SIZE:]
    return None


def write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(name)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.with_name(f"draft-{uuid.uuid4().hex}")
        try:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
