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
from unifops_onnx.graph import subgraphs

PathLike: TypeAlias = str | os.PathLike[str]

LARGEST_FILE = 2_000_000_000  # protobuf reads at most 2 GiB, and the nodes need room too
_SMALLEST_WEIGHT = 1024  # bytes; shape inference cannot see into external data, so less stays in the graph
_ALIGNMENT = 1 << 16  # of external data, which lets a runtime map it


class Weight(NamedTuple):
    """`header` is a tensor without its data. The data stays raw bytes, since some types pack two elements in one."""

    header: onnx.TensorProto
    data: HostArray

    @classmethod
    def of(cls, name: str, values: HostArray) -> "Weight":
        header = onnx.TensorProto(name=name, dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype))
        return cls(header, np.ravel(values).view(np.uint8))


def take_weights(graph: onnx.GraphProto, folder: Path) -> Iterator[Weight]:
    """Take the large initializers and constants out of a graph. External ones are mapped, not read."""
    defaults = {tensor.name for tensor in graph.initializer}
    for at in reversed([at for at, each in enumerate(graph.input) if each.name in defaults]):
        del graph.input[at]
    for at in reversed(range(len(graph.initializer))):
        if _is_large(tensor := graph.initializer[at]):
            yield _weight(tensor.name, tensor, folder)
            del graph.initializer[at]
    for at in reversed(range(len(graph.node))):
        if (node := graph.node[at]).op_type == "Constant" and _is_large(tensor := node.attribute[0].t):
            yield _weight(node.output[0], tensor, folder)
            del graph.node[at]
    _read_in(graph, folder)


def _read_in(graph: onnx.GraphProto, folder: Path) -> None:
    """Bring what is still external, as in the body of a loop, into the graph."""
    held = (each.t for node in graph.node for each in node.attribute)
    for tensor in filter(external_data_helper.uses_external_data, (*graph.initializer, *held)):
        header, data = _weight(tensor.name, tensor, folder)
        tensor.CopyFrom(header)
        tensor.raw_data = data.tobytes()
    for inner in (each for node in graph.node for each in subgraphs(node)):
        _read_in(inner, folder)


def _is_large(tensor: onnx.TensorProto) -> bool:
    external = external_data_helper.uses_external_data(tensor)
    return external or (tensor.data_type != tensor.STRING and tensor.ByteSize() >= _SMALLEST_WEIGHT)


def _weight(name: str, tensor: onnx.TensorProto, folder: Path) -> Weight:
    header = onnx.TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
    if not external_data_helper.uses_external_data(tensor):
        raw = tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        return Weight(header, np.frombuffer(raw, np.uint8))
    place = external_data_helper.ExternalDataInfo(tensor)
    if Path(place.location).is_absolute() or ".." in Path(place.location).parts:
        raise ValueError(f"the data of {name!r} must lie in its model's folder, got {place.location!r}")
    return Weight(header, np.memmap(folder / place.location, np.uint8, "r", place.offset or 0, place.length))


def write(model: onnx.ModelProto, weights: Iterable[Weight], size: int, path: Path) -> None:
    """Save `model` with `weights` of `size` bytes as its initializers. Old files stay until the new ones are whole."""
    data_name = f"{path.name}.data"
    with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
        draft, data_draft = Path(drafts, path.name), Path(drafts, data_name)
        with draft.open("wb") as file, data_draft.open("wb") as data_file:
            file.write(model.SerializeToString())
            for header, data in weights:
                # Protobuf merges messages that follow one another, so no more than one weight is ever in memory.
                addition = onnx.ModelProto(graph=onnx.GraphProto(initializer=[header]))
                (tensor,) = addition.graph.initializer
                if size <= LARGEST_FILE or data.size < _SMALLEST_WEIGHT:
                    tensor.raw_data = data.tobytes()
                else:
                    offset = data_file.seek(-data_file.tell() % _ALIGNMENT, os.SEEK_CUR)
                    data_file.write(data.data)
                    tensor.data_location = tensor.EXTERNAL
                    for key, value in {"location": data_name, "offset": offset, "length": data.size}.items():
                        tensor.external_data.add(key=key, value=str(value))
                file.write(addition.SerializeToString())
        if data_draft.stat().st_size:
            data_draft.replace(path.with_name(data_name))
        draft.replace(path)
