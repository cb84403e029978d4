"""Takes out of an edge graph what would only copy memory, or keep XNNPACK from a run of operators."""

from typing import Any

import torch
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import PassResult
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from unifops_torch.lowering.graphs import graph_modules

_aten = ops.edge.aten
_VIEW = _aten.view_copy.default
# Operators that give one argument's values, by its place.
_COPIES = {
    _VIEW: 0,
    _aten.alias_copy.default: 0,
    _aten.clone.default: 0,
    _aten.copy.default: 1,
    _aten.expand_copy.default: 0,
    ops.edge.dim_order_ops._clone_dim_order.default: 0,
}


def tidy(root: GraphModule) -> Any:
    for module in graph_modules(root):
        for node in module.graph.nodes:
            if node.target in _COPIES:
                _tidy(node)
        module.graph.eliminate_dead_code()
        module.recompile()
    return PassResult(root, True)


def _tidy(node: Node) -> None:
    source: Any = node.args[_COPIES[node.target]]
    if node.target is _VIEW:
        while source.target is _VIEW:
            source = source.args[0]
        shape = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
        # XNNPACK can work one size out, but cannot be told any.
        node.args = source, shape if shape.count(-1) <= 1 and 0 not in shape else node.args[1]
    if _alike(source.meta["val"], node.meta["val"]):
        node.replace_all_uses_with(source, lambda user: _may_read(user, source))


def _may_read(user: Node, source: Node) -> bool:
    """Results stay apart from the arguments and from one another, and so do the operands of a body."""
    if user.op == "output":
        return source.op != "placeholder" and source not in user.all_input_nodes
    return not (isinstance(user.target, torch._ops.HigherOrderOperator) and source in user.all_input_nodes)


def _alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    same_order = a.ndim == b.ndim and a.dim_order() == b.dim_order()
    return same_order and a.dtype == b.dtype and statically_known_true(sym_eq(a.shape, b.shape))
