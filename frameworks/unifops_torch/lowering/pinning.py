"""Keeps the symbols of computed sizes, such as a count of chunks, the same throughout lowering.

Each of ExecuTorch's passes traces the graph again, which would name them afresh, and then refuses a loop or a branch
whose operands were renamed. So an operator that knows the name stands in for each, until the passes are done.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental import symbolic_shapes

from unifops_torch.exporting.integers import bounds
from unifops_torch.lowering.graphs import graph_modules

aten = torch.ops.aten
_pinned: dict[int, torch.SymInt] = {}
torch.library.define("unifops_lowering::pinned", "(Tensor size, int key) -> SymInt")
torch.library.register_fake("unifops_lowering::pinned", lambda size, key: _pinned[key])
_PINNED = torch.ops.unifops_lowering.pinned.default


@contextmanager
def pinned_sizes(root: GraphModule) -> Iterator[None]:
    with ExitStack() as stack:
        for module in graph_modules(root):
            for node in module.graph.nodes:
                is_read = node.target in (aten.item.default, aten._local_scalar_dense.default)
                if is_read and node.args[0].target is aten.scalar_tensor.default:
                    _pinned[key := id(node)] = size = node.meta["val"]
                    stack.callback(_pinned.pop, key)
                    node.target, node.args = _PINNED, (node.args[0], key)
                    node.meta.pop("unbacked_bindings", None)
                    _bound(size, node.args[0].args[0].meta["val"])
                    _lend_example(size, stack)
            module.recompile()
        yield


def _bound(size: torch.SymInt, formula: torch.SymInt) -> None:
    """The `max` of a `Dim.DYNAMIC` or `Dim.AUTO` is applied only after the trace, so the size has not heard of it."""
    shapes, symbol = size.node.shape_env, size.node.expr
    if not (known := shapes.var_to_range[symbol]).upper.is_Integer:
        shapes.constrain_symbol_range(symbol, int(known.lower), int(bounds(formula, 1).upper))


def _lend_example(size: torch.SymInt, stack: ExitStack) -> None:
    """The passes ask about memory layouts, which are the same for every size. They get the answer for a large one."""
    shapes, symbol = size.node.shape_env, size.node.expr
    stack.enter_context(shapes.suppress_guards())
    shapes.set_real_tensor_prop_unbacked_vals(symbol, int(shapes.var_to_range[symbol].upper) + 1)
    stack.callback(shapes.real_tensor_prop_unbacked_vals.pop, symbol, None)
    log = symbolic_shapes.log  # which would warn of each answer
    stack.callback(log.setLevel, log.level)
    log.setLevel(logging.ERROR)


def unpinning(then: Callable[[GraphModule], Any]) -> Callable[[GraphModule], Any]:
    """A pass that first gives each size back to the arithmetic that computes it."""

    def run(root: GraphModule) -> Any:
        for module in graph_modules(root):
            for node in list(module.graph.nodes):
                if getattr(node.target, "_op", node.target) is _PINNED:
                    tensor = node.args[0]
                    node.replace_all_uses_with(tensor.args[0])
                    module.graph.erase_node(node)
                    if not tensor.users:
                        module.graph.erase_node(tensor)
            module.recompile()
        return then(root)

    return run
