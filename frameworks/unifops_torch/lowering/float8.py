"""ExecuTorch has no operator that takes float8, so its programs hold the same bytes as uint8."""

from typing import Any

import torch
from executorch.backends.transforms.utils import create_constant_placeholder
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

aten = torch.ops.aten
_CASTS = aten._to_copy.default, aten.to.dtype


def hold_as_bytes(program: ExportedProgram) -> None:
    """Changes the graph and swaps the weights. Lowering then traces it again, and so finds the dtypes in between."""
    graph, tables = program.graph, dict[torch.dtype, Node]()
    for node in list(graph.nodes):
        source = node.all_input_nodes[0] if node.all_input_nodes else None
        from_float8 = source is not None and _is_float8(source.meta.get("val"))
        if node.target is aten._assert_tensor_metadata.default and from_float8:
            graph.erase_node(node)
        elif source and node.target in _CASTS and from_float8 != _is_float8(node.meta["val"]):
            if from_float8:
                dtype = source.meta["val"].dtype
                tables[dtype] = tables.get(dtype) or _new_table(program, dtype)
                node.target, node.args = _decoded, (source, tables[dtype], node.meta["val"].dtype)
            else:
                node.target, node.args = _encoded, (_codes_of(program, source, node.meta["val"].dtype), source)
            node.kwargs = {}
    for node in graph.find_nodes(op="placeholder"):
        if _is_float8(value := node.meta.get("val")):
            with value.fake_mode:
                node.meta["val"] = value.view(torch.uint8)
    for weights in (program.state_dict, program.constants):
        weights.update({name: _as_bytes(each) for name, each in weights.items() if _is_float8(each)})
    program.graph_module.recompile()


def _is_float8(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 1


def _as_bytes(weight: Tensor) -> Tensor:
    data = weight.detach().view(torch.uint8)
    return torch.nn.Parameter(data, requires_grad=False) if isinstance(weight, torch.nn.Parameter) else data


def _values(dtype: torch.dtype) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def _new_table(program: ExportedProgram, dtype: torch.dtype) -> Node:
    first_input = next(each for each in program.graph.nodes if each.name in program.graph_signature.user_inputs)
    with program.graph.inserting_before(first_input):
        name = f"values_of_{str(dtype).removeprefix('torch.')}"
        table: Node = create_constant_placeholder(
            program, program.graph, name, InputKind.CONSTANT_TENSOR, _values(dtype)
        )
    return table


def _codes_of(program: ExportedProgram, values: Node, dtype: torch.dtype) -> Node:
    """`fp8_quantize` works its codes out, looks up their values and casts those. This goes back to the codes."""
    lookup = values
    while lookup.target in (aten.reshape.default, aten.view.default):
        lookup = lookup.all_input_nodes[0]
    if lookup.target is aten.index_select.default:
        table, codes = lookup.all_input_nodes
        held = program.constants.get(program.graph_signature.inputs_to_lifted_tensor_constants.get(table.name, ""))
        if isinstance(held, Tensor) and torch.equal(held.nan_to_num(), _values(dtype).nan_to_num()):
            return codes
    raise ValueError(f"to_executorch: ExecuTorch cannot cast {values.name} to {dtype}; use unifops.fp8_quantize")


def _decoded(codes: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    return table.index_select(0, codes.flatten().int()).reshape(codes.shape).to(dtype)


def _encoded(codes: Tensor, like: Tensor) -> Tensor:
    return codes.reshape(like.shape).to(torch.uint8)
