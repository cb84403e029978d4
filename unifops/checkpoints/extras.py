"""The files that come along with the weights: the tokenizer, the model card, the model's code."""

import shutil
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from unifops.checkpoints.folder import CONFIG, INDEX, Checkpoint
from unifops.files import reading

# Other copies of the weights, which would contradict the new config, and the source's own history.
_STALE = (
    *("model[.-]*safetensors*", "consolidated[.-]*", "pytorch_model*.bin*", "tf_model*", "flax_model*"),
    *(".git", ".cache"),
)


def copy_extras(checkpoint: Checkpoint, target: Path) -> list[str]:
    """Return the names of what was left behind."""
    folder, rewritten = checkpoint.folder.resolve(), {CONFIG, INDEX, *checkpoint.shards}
    # In the hub's cache, every file of a snapshot is a link to a blob of the same repository.
    home = next((each.parent for each in folder.parents if _is_hub_snapshots(each)), folder)
    paths = [path for path in sorted(folder.iterdir()) if path.name not in rewritten]
    stale = [path for path in paths if any(fnmatchcase(path.name, pattern) for pattern in _STALE)]
    for path in _leaves([path for path in paths if path not in stale]):
        copy = target / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(home)):
            copy.symlink_to(path.parent / path.readlink())  # never copy what lies outside the model: it may be private
            continue
        with reading(path):
            original = path.open("rb")
        with original, copy.open("wb") as file:
            shutil.copyfileobj(original, file)
    return [path.name for path in stale]


def _is_hub_snapshots(folder: Path) -> bool:
    return folder.name == "snapshots" and folder.parent.name.startswith("models--")


def _leaves(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        yield from _leaves(sorted(path.iterdir())) if path.is_dir() and not path.is_symlink() else [path]
