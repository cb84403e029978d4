"""Reads and writes model files one weight at a time."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from unifops.plugin import HostArray

PathLike: TypeAlias = str | os.PathLike[str]

LARGEST_FILE = 2_000_000_000  # protobuf reads at most 2 GiB, and the nodes need room too
_SMALLEST_WEIGHT = 1024  # bytes; shape inference cannot see into external data, so less stays in the graph
_ALIGNMENT = 1 << 16  # of external data, which lets a runtime map it


class Weight(NamedTuple):
    name: str
    values: HostArray


def take_weights(graph: onnx.GraphProto, folder: Path) -> Iterator[Weight]:
    """Take the initializers and large constants out of a graph. External ones are mapped, not read."""
    for at in reversed(range(len(graph.node))):
        node = graph.node[at]
        if node.op_type == "Constant" and _is_large(tensor := node.attribute[0].t):
            yield Weight(node.output[0], _values(tensor, folder))
            del graph.node[at]
    names = {tensor.name for tensor in graph.initializer}
    for at in reversed([at for at, each in enumerate(graph.input) if each.name in names]):
        del graph.input[at]
    while graph.initializer:
        tensor = graph.initializer.pop()
        yield Weight(tensor.name, _values(tensor, folder))


def _is_large(tensor: onnx.TensorProto) -> bool:
    return external_data_helper.uses_external_data(tensor) or len(tensor.raw_data) >= _SMALLEST_WEIGHT


def _values(tensor: onnx.TensorProto, folder: Path) -> HostArray:
    if not external_data_helper.uses_external_data(tensor):
        return numpy_helper.to_array(tensor)
    place = external_data_helper.ExternalDataInfo(tensor)
    file = (folder / place.location).resolve()
    if not file.is_relative_to(folder.resolve()):
        raise ValueError(f"the data of {tensor.name!r} must lie in its model's folder, got {place.location!r}")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.memmap(file, dtype, "r", place.offset or 0, tuple(tensor.dims))


def write(model: onnx.ModelProto, weights: Iterable[Weight], size: int, path: Path) -> None:
    """Save `model` with `weights` of `size` bytes as its initializers. Old files stay until the new ones are whole."""
    data_name = f"{path.name}.data"
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft, data_draft = Path(drafts, path.name), Path(drafts, data_name)
        with draft.open("wb") as file, data_draft.open("wb") as data:
            file.write(model.SerializeToString())
            for name, values in weights:
                if size <= LARGEST_FILE or values.nbytes < _SMALLEST_WEIGHT:
                    tensor = numpy_helper.from_array(values, name)
                else:
                    tensor = _external(name, values, data_name, data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR))
                    values.tofile(data)
                # Protobuf merges messages that follow one another, so no more than one weight is ever in memory.
                file.write(onnx.ModelProto(graph=onnx.GraphProto(initializer=[tensor])).SerializeToString())
        if data_draft.stat().st_size:
            data_draft.replace(path.with_name(data_name))
        draft.replace(path)


def _external(name: str, values: HostArray, location: str, offset: int) -> onnx.TensorProto:
    place = {"location": location, "offset": offset, "length": values.nbytes}
    return onnx.TensorProto(
        name=name,
        dims=values.shape,
        data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()],
    )
