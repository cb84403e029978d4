"""XNNPACK takes a product with one matrix only as a linear layer with a stored weight, or as a batch of one."""

import math

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from unifops_torch.lowering.graphs import graph_modules

aten = torch.ops.aten


def reshape_products(program: ExportedProgram) -> None:
    signature = program.graph_signature
    stored = {
        *signature.inputs_to_parameters,
        *signature.inputs_to_buffers,
        *signature.inputs_to_lifted_tensor_constants,
    }
    for module in graph_modules(program.graph_module):
        for node in module.graph.find_nodes(op="call_function", target=aten.matmul.default):
            left, right = node.args
            if right.meta["val"].ndim != 2:
                continue
            weight = _transposed(right)
            if module is program.graph_module and weight and weight.name in stored:
                node.target, node.args = aten.linear.default, (left, weight)
            else:
                node.target = _as_batch
        module.recompile()


def _transposed(node: Node) -> Node | None:
    return node.all_input_nodes[0] if node.target is aten.permute.default and node.args[1] == [1, 0] else None


def _as_batch(left: Tensor, right: Tensor) -> Tensor:
    """Lowering begins by tracing the graph again, which turns this into operators."""
    rows = left.reshape(1, math.prod(left.shape[:-1]), right.shape[0])
    return torch.bmm(rows, right[None]).reshape(*left.shape[:-1], right.shape[1])
