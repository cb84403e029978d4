"""The small safetensors files that hold the vectors."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from unifops.files import DTYPES, FileError, read_bytes

from ..oracle import Array

Tensors = dict[str, Array]

MAX_BYTES = 16 << 20


def read_tensors(path: Path) -> Tensors:
    data = read_bytes(path, MAX_BYTES)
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
