"""A model folder: its config, its index and its shards."""

import json
from pathlib import Path
from typing import Any

from unifops.checkpoints.shards import Stored, open_shard
from unifops.files import FileError, read_bytes

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_LONGEST_JSON = 256 << 20


class Checkpoint:
    """Opening one checks every header, and reads no tensor."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise FileError(folder, f"is not a folder; name the one that holds {CONFIG} and the safetensors files")
        self.folder, self.config = folder, _read_object(folder / CONFIG)
        places = read_index(folder)
        self.shards = {name: open_shard(folder / name) for name in sorted({*places.values()} or {WEIGHTS})}
        self.tensors: dict[str, Stored] = {}
        for shard in self.shards.values():
            for name, tensor in shard.tensors.items():
                if self.tensors.setdefault(name, tensor) is not tensor:
                    raise tensor.error(f"is also in {self.tensors[name].file.name}")
        for name, file in places.items():
            if name not in self.tensors:
                raise FileError(folder / file, f"{name} is missing, though {INDEX} lists it")

    def setting(self, name: str) -> Any:
        """A value from the config or, where the model has several parts, from its text model's."""
        return next((part[name] for part in config_parts(self.config) if part.get(name) is not None), None)


def config_parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing for a model in one file. That file wins, as it does in transformers."""
    path = folder / INDEX
    if (folder / WEIGHTS).exists():
        return {}
    if not path.exists():
        raise FileError(folder, f"has neither {WEIGHTS} nor {INDEX}")
    places = _read_object(path).get("weight_map")
    if not places or not isinstance(places, dict):
        raise FileError(path, "has no weight_map that gives each tensor's file")
    for name, file in places.items():
        if not (isinstance(file, str) and file.endswith(".safetensors") and {*file}.isdisjoint("/\\:\0")):
            raise FileError(path, f"puts {name} in {file!r}, which is not a .safetensors file beside the index")
    return places


def write_object(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def _read_object(path: Path) -> dict[str, Any]:
    text = read_bytes(path, _LONGEST_JSON)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"is truncated or not JSON ({error})") from None
    if not isinstance(content, dict):
        raise FileError(path, "must hold a JSON object")
    return content
