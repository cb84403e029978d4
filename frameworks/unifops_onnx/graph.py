"""Builds one op's nodes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from unifops.plugin import HostArray
from unifops.sizes import Size, value_of
from unifops.symbolic import Graph, Symbol

OPSET, IR_VERSION = 21, 10  # those of ndonnx
_RENAMED = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "matmul": "MatMul",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "logical_not": "Not",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
}


def _element(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _described(name: str, like: Symbol, *, skipped_axes: int = 0) -> onnx.ValueInfoProto:
    shape = [None if isinstance(size, Size) else size for size in like.shape[skipped_axes:]]
    return helper.make_tensor_value_info(name, _element(like.dtype), shape)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        yield from itertools.chain.from_iterable(map(_reads, graph.node))


class OnnxGraph(Graph):
    """A `raw` is the name of a value."""

    def __init__(self) -> None:
        self._names = (f"v{number}" for number in itertools.count())
        self._nodes: list[onnx.NodeProto] = []
        self._domains = {"": OPSET}

    def new_name(self) -> str:
        return next(self._names)

    def nodes(self, op: str, outputs: int, *inputs: Any, domain: str = "", **attributes: Any) -> list[str]:
        """Inputs are `Symbol`s, names, None for an absent one, or integers and lists of them."""
        names = [self.new_name() for _ in range(outputs)]
        self._domains.setdefault(domain, 1)
        self._nodes.append(helper.make_node(op, [*map(self._name_of, inputs)], names, domain=domain, **attributes))
        return names

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.nodes(op, 1, *inputs, **attributes)[0]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return str(value.raw)
        if value is None or isinstance(value, str):
            return value or ""
        if not any(isinstance(size, Size) for size in (value if isinstance(value, Sequence) else ())):
            return self.constant(np.array(value, np.int64))
        parts = (self.node("Unsqueeze", value_of(size), [0]) if isinstance(size, Size) else [size] for size in value)
        return self.node("Concat", *parts, axis=0)

    def _graph(self, inputs: Sequence[onnx.ValueInfoProto], build: Callable[[], Sequence[Symbol]]) -> onnx.GraphProto:
        """The nodes that `build` adds and its results need. At the top level, those added before count too."""
        outputs = [_described(self.node("Identity", result), result) for result in build()]
        needed, kept = {each.name for each in outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(_reads(node))
                kept.append(node)
        return helper.make_graph(kept[::-1], self.new_name(), inputs, outputs)

    def _subgraph(
        self, inputs: Sequence[onnx.ValueInfoProto], build: Callable[[], Sequence[Symbol]]
    ) -> onnx.GraphProto:
        outer, self._nodes = self._nodes, []
        graph = self._graph(inputs, build)
        self._nodes = outer
        return graph

    def model(self, inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> onnx.ModelProto:
        graph = self._graph([_described(each.raw, each) for each in inputs], lambda: outputs)
        opsets = [helper.make_opsetid(*each) for each in self._domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)

    def constant(self, values: HostArray) -> str:
        return self.node("Constant", value=numpy_helper.from_array(values))

    def size(self, x: Symbol, axis: int) -> str:
        return self.node("Gather", self.node("Shape", x), axis)

    def apply(self, function: str, *operands: Symbol) -> str:
        first = operands[0]
        if function == "floor_divide":  # Div truncates
            return self.node("Div", self.node("Sub", first, self.node("Mod", *operands)), operands[1])
        if function.endswith("shift"):  # BitShift takes unsigned integers only
            unsigned = (self.cast(each, f"u{each.dtype}") for each in operands)
            shifted = self.node("BitShift", *unsigned, direction=function.split("_")[1].upper())
            return self.node("Cast", shifted, to=_element(first.dtype))
        op = _RENAMED.get(function, function.title())
        return self.node(op.removeprefix("Bitwise") if first.dtype == "bool" else op, *operands)

    def cast(self, x: Symbol, dtype: str) -> str:
        return self.node("Cast", x, to=_element(dtype))

    def reshape(self, x: Symbol, shape: Sequence[Any]) -> str:
        # Where it can, this spares the nodes that would compute the shape: 0 keeps an axis as it is.
        kept = [0 if x.shape[axis : axis + 1] == (size,) else size or None for axis, size in enumerate(shape)]
        if all(isinstance(size, int) for size in kept):
            return self.node("Reshape", x, kept)
        return self.node("Reshape", x, shape, allowzero=1)

    def broadcast(self, x: Symbol, shape: Sequence[Any]) -> str:
        return self.node("Expand", x, shape)

    def arange(self, count: Symbol) -> str:
        return self.node("Range", 0, count, 1)

    def transpose(self, x: Symbol, order: Sequence[int]) -> str:
        return self.node("Transpose", x, perm=order)

    def slice(self, x: Symbol, axis: int, start: Any, stop: Any, step: int) -> str:
        return self.node("Slice", x, [start], [stop], [axis], [step])

    def take(self, x: Symbol, indices: Symbol, axis: int) -> str:
        return self.node("Gather", x, indices, axis=axis)

    def concat(self, parts: Sequence[Symbol], axis: int) -> str:
        return self.node("Concat", *parts, axis=axis)

    def reduce(self, function: str, x: Symbol, axes: Sequence[int], keepdims: bool) -> str:
        return self.node(f"Reduce{function.title()}", x, axes, keepdims=keepdims)

    def cumulative_sum(self, x: Symbol, axis: int) -> str:
        return self.node("CumSum", x, axis)

    def argsort(self, x: Symbol) -> str:
        return self.nodes("TopK", 2, x, x.shape, largest=False)[1]

    def scan(self, step: Callable[..., Sequence[Symbol]], carry: Symbol, inputs: Sequence[Symbol]) -> list[str]:
        slices = [_described(self.new_name(), each, skipped_axes=1) for each in inputs]
        parameters = [_described(self.new_name(), carry), *slices]
        body = self._subgraph(parameters, lambda: step(*(each.name for each in parameters)))
        return self.nodes("Scan", len(body.output), carry, *inputs, body=body, num_scan_inputs=len(inputs))

    def branch(self, condition: Symbol, *branches: Callable[[], Sequence[Symbol]]) -> list[str]:
        then, otherwise = (self._subgraph([], build) for build in branches)
        return self.nodes("If", len(then.output), condition, then_branch=then, else_branch=otherwise)

    def custom(
        self, domain: str, op: str, inputs: Sequence[Symbol | None], shapes: Sequence[Sequence[Any]], **attributes: Any
    ) -> list[str]:
        return self.nodes(op, len(shapes), *inputs, domain=domain, **attributes)
