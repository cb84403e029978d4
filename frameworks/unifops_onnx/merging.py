"""Joins the files of a decoder's layers into one model."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from unifops_onnx import files
from unifops_onnx.graph import subgraphs


class _Part(NamedTuple):
    """`label` goes into the names of its past and present, and in front of its own values' names."""

    path: Path
    label: str

    def load(self) -> onnx.ModelProto:
        try:
            model = onnx.load(self.path, "protobuf", load_external_data=False)
        except DecodeError as error:
            raise ValueError(f"merge: {self.path} must be an ONNX model, got a file that is not ({error})") from None
        if model.functions:
            raise ValueError(f"merge: {self.path} must have no local functions; onnx.inliner expands them")
        return model

    def numbered(self, name: str) -> str:
        kind, dot, rest = name.partition(".")
        return f"{kind}.{self.label}{dot}{rest}"

    def own(self, name: str) -> str:
        return name and f"{self.label}/{name}"


def merge(
    layers: Sequence[files.PathLike],
    head: files.PathLike | None,
    path: files.PathLike,
    *,
    embedding: files.PathLike | None = None,
) -> Path:
    """Chain model files into one, with no more than one file's weights in memory at a time.

    Outputs that start with "present" and inputs that start with "past" get their layer's number: "past.keys" becomes
    "past.0.keys". Each file's one other output feeds the next file's first input. All other inputs are shared by name.
    A model over 2 GB keeps its weights beside it, in `<path>.data`.
    """
    if isinstance(layers, str | Path) or not layers:
        raise ValueError(f"merge: layers must be a list of at least one file, got {layers!r}")
    labelled = [
        (embedding, "embedding"),
        *((layer, str(number)) for number, layer in enumerate(layers)),
        (head, "head"),
    ]
    parts = [_Part(Path(file), label) for file, label in labelled if file is not None]
    merged, opsets, size = helper.make_model(onnx.GraphProto(name="merged"), ir_version=0), dict[str, int](), 0
    hidden = None
    for part in parts:
        model = part.load()
        size += sum(weight.data.size for weight in files.take_weights(model.graph, part.path.parent))
        for opset in model.opset_import:
            if opsets.setdefault(opset.domain, opset.version) != opset.version:
                raise ValueError(f"merge: {part.path} must use opset {opsets[opset.domain]}, got {opset.version}")
        merged.ir_version = max(merged.ir_version, model.ir_version)
        hidden = _append(merged.graph, model.graph, part, hidden, is_last=part is parts[-1])
    if clashes := {each.name for each in merged.graph.input} & {each.name for each in merged.graph.output}:
        raise ValueError(f"merge: the last file's outputs must be named unlike every input, got {sorted(clashes)}")
    del merged.opset_import[:]
    merged.opset_import.extend(helper.make_opsetid(*each) for each in opsets.items())
    files.write(merged, _weights(parts), size, Path(path))
    return Path(path)


def _weights(parts: Sequence[_Part]) -> Iterator[files.Weight]:
    for part in parts:
        for weight in files.take_weights(part.load().graph, part.path.parent):
            weight.header.name = part.own(weight.header.name)
            yield weight


def _append(
    merged: onnx.GraphProto, graph: onnx.GraphProto, part: _Part, hidden: onnx.ValueInfoProto | None, is_last: bool
) -> onnx.ValueInfoProto:
    """Add a part that reads `hidden`, and return what it passes on."""
    results = [each for each in graph.output if not each.name.startswith("present")]
    if not (graph.input and results) or (len(results) > 1 and not is_last):
        names = [each.name for each in results]
        raise ValueError(f"merge: {part.path} must have an input, and one output besides its present ones, got {names}")
    presents = [each for each in graph.output if each.name.startswith("present")]
    public = {
        each.name: part.numbered(each.name) if each.name.startswith("past") else each.name for each in graph.input
    }
    public |= {each.name: part.numbered(each.name) for each in presents}
    public |= {each.name: each.name for each in results if is_last}
    if hidden is not None:
        _require_alike(part, graph.input[0], hidden)
        public[graph.input.pop(0).name] = hidden.name
    _rename(graph, lambda name: public.get(name) or part.own(name))

    known = {each.name: each for each in merged.input}
    for each in graph.input:
        if each.name in known:
            _require_alike(part, each, known[each.name])
        else:
            merged.input.append(each)
    merged.node.extend(graph.node)
    merged.initializer.extend(graph.initializer)
    merged.output.extend(presents)
    for result in reversed(results if is_last else ()):
        merged.output.insert(0, result)
    passed_on = onnx.ValueInfoProto()
    passed_on.CopyFrom(results[0])  # a reference would keep the whole file in memory
    return passed_on


def _require_alike(part: _Part, value: onnx.ValueInfoProto, earlier: onnx.ValueInfoProto) -> None:
    one, other = value.type.tensor_type, earlier.type.tensor_type
    sizes = [[axis.dim_value for axis in each.shape.dim] for each in (one, other)]
    clash = len(sizes[0]) != len(sizes[1]) or any(a and b and a != b for a, b in zip(*sizes, strict=True))
    if one.elem_type != other.elem_type or (clash and all(sizes)):
        expected, got = helper.printable_type(earlier.type), helper.printable_type(value.type)
        raise ValueError(f"merge: {value.name} of {part.path} must be ({expected}), got ({got})")


def _rename(graph: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = new_name(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(new_name, node.input)], [*map(new_name, node.output)]
        node.name = f"{node.op_type}:{node.output[0]}"
        for inner in subgraphs(node):
            _rename(inner, new_name)
