"""Runs a public function on `Symbol`s, and then the steps that it recorded on the tensors that torch is tracing."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from unifops.registry import imported_frameworks, load_framework
from unifops.symbolic import Reading, Symbol, Symbolic, map_leaves
from unifops_torch.exporting.graph import TorchGraph
from unifops_torch.exporting.steps import Step
from unifops_torch.precision import without_autocast

# By argument, the axes of heads, channels and taps. They keep the example's size even if `Dim.AUTO` would free them.
_FIXED_AXES = {
    **dict.fromkeys(("q", "k", "v", "beta", "log_decay", "decay", "rope"), (2, 3)),
    **dict.fromkeys(("weight", "bias", "sinks"), (0, 1)),
    **dict.fromkeys(("cache", "self"), (1, 3)),
    "state": (1, 2, 3),
    "attn_mask": (1,),
}
_FREE_INTEGERS = "batch", "capacity"


def traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = inspect.signature(function).bind(*args, **kwargs).arguments
    device = next(each.device for each in tree_leaves(arguments) if isinstance(each, Tensor))
    graph, inputs = TorchGraph(device), dict[Step, Tensor]()
    framework = _stand_in(graph)

    def read(fixed: tuple[int, ...], tensor: Tensor) -> Reading:
        step = next((step for step, each in inputs.items() if each is tensor), Step(0))
        inputs[step] = tensor
        sizes = (int(size) if axis in fixed else size for axis, size in enumerate(tensor.shape))
        return step, [size if isinstance(size, int) else _name_or_number(size) for size in sizes], None

    def wrapped(name: str, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return wrapped("", torch.empty(value, device=device)).shape[0] if name in _FREE_INTEGERS else int(value)
        if isinstance(value, list) and any(isinstance(each, torch.SymInt) for each in value):
            value = torch.stack([torch.scalar_tensor(each, dtype=torch.int64, device=device) for each in value])
        return framework.wrapped(value, torch.dtype, partial(read, _FIXED_AXES.get(name, ())))

    result = function(**{name: wrapped(name, value) for name, value in arguments.items()})
    with without_autocast(device.type):
        made = iter(graph.run(inputs, [each.raw for each in tree_leaves(result) if isinstance(each, Symbol)]))
    return map_leaves(lambda leaf: next(made) if isinstance(leaf, Symbol) else leaf, result)


def _name_or_number(size: torch.SymInt) -> str | int:
    return int(size) if size.node.expr.is_number else str(size)


def _stand_in(graph: TorchGraph) -> Symbolic:
    """On the way to ONNX it has the implementations of the ONNX plugin, if that is in use."""
    framework = Symbolic(load_framework("torch"), graph)
    framework.name, framework.overrides, framework.differentiates_traces = "torch.export", (), False
    for plugin in imported_frameworks() if torch.onnx.is_in_onnx_export() else ():
        if plugin.name == "onnx":
            framework.name, framework.overrides = "torch.onnx", plugin.overrides
    return framework
