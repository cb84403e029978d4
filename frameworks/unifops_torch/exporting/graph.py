"""One op as torch's standard operators, keeping to those that ONNX and ExecuTorch both have."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401  (`Symbol` asks NumPy about bfloat16)
import numpy as np
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.utils._python_dispatch import _disable_current_modes

from unifops.plugin import HostArray
from unifops.registry import load_framework
from unifops.sizes import Size, value_of
from unifops.symbolic import Graph, Symbol
from unifops_torch.exporting import control, integers
from unifops_torch.exporting.integers import Integer
from unifops_torch.exporting.steps import Recorder, Step
from unifops_torch.host import TORCH_DTYPES

aten = torch.ops.aten
_RENAMED = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
}
_PADDABLE = "float32", "float64", "int64"  # in ONNX Runtime


class TorchGraph(Graph):
    """A `raw` is a `Step` that gives a tensor. One that holds a size also has a step that gives it as an integer."""

    def __init__(self, device: torch.device) -> None:
        self.steps, self._device = Recorder(), device
        self._groundwork: list[Step] = []  # sizes, and what must hold of them
        self._fills: dict[Step, float] = {}  # the tensors that hold one value throughout
        self._integers: dict[Step, Integer] = {}

    def _from_integer(self, integer: Integer) -> Step:
        step = self.steps.add(integers.as_tensor, integer.exact, self._device, outermost=True)
        self._integers[step] = integer
        return step

    def _integer(self, size: Any) -> Any:
        general = self._integers[value_of(size).raw].general if isinstance(size, Size | Symbol) else size
        if isinstance(general, Step):
            self._groundwork.append(general)
        return general

    def _require(self, relation: Callable[..., Any], a: Any, b: Any) -> None:
        holds = self.steps.add(relation, a, b, outermost=True)
        self._groundwork.append(self.steps.add(integers.require, holds, outermost=True))

    def run(self, inputs: dict[Step, Any], results: Sequence[Step]) -> Sequence[Tensor]:
        """Make the calls. Of all that torch infers about sizes, only what the groundwork states binds later inputs."""
        body, mode = self.steps.leading_to(results), detect_fake_mode(list(inputs.values()))
        detached = any(step.function in (control.scan, control.branch) for step in body.steps)
        known = {step: x.detach() if detached and x.is_floating_point() else x for step, x in inputs.items()}
        self.steps.leading_to(self._groundwork).run(known)
        with mode.shape_env.suppress_guards() if mode and mode.shape_env else nullcontext():
            made = body.run(known)
            if detached and not torch.onnx.is_in_onnx_export():
                return control.without_derivative(made, list(inputs.values()))
        return made

    def _shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(self._integer, shape))

    def constant(self, values: HostArray) -> Step:
        step = self.steps.add(_constant, values.tobytes(), values.dtype, values.shape, self._device, outermost=True)
        if values.dtype == np.int64 and not values.ndim:
            self._integers[step] = Integer(int(values), int(values))
        return step

    def size(self, x: Symbol, axis: int) -> Step:
        size = self.steps.add(Tensor.size, x.raw, axis, outermost=True)
        return self._from_integer(Integer(size, size))

    def require_equal(self, a: Any, b: Any) -> None:
        a, b = (self._integers[value_of(size).raw].exact if isinstance(size, Size) else size for size in (a, b))
        # Tying an axis to a formula, such as one less than another axis, would pass on torch's least size of 2.
        if all(isinstance(each, int) or each.function is Tensor.size for each in (a, b)):
            self._require(operator.eq, a, b)

    def apply(self, function: str, *operands: Symbol) -> Step:
        raws = [each.raw for each in operands]
        if function in integers.ARITHMETIC and all(each in self._integers for each in raws):
            return self._from_integer(integers.combined(self.steps, function, *(self._integers[each] for each in raws)))
        if function == "where" and operands[1].dtype == "bfloat16":  # which ONNX Runtime lacks, as it does `expand`
            wide = (self.cast(each, "float32") for each in operands[1:])
            return self.steps.add(_cast, self.steps.add(torch.where, raws[0], *wide), torch.bfloat16)
        if operands[0].dtype == "bool":
            function = function.replace("bitwise", "logical")
        return self.steps.add(getattr(torch, _RENAMED.get(function, function)), *raws)

    def cast(self, x: Symbol, dtype: str) -> Step:
        return self.steps.add(_cast, x.raw, TORCH_DTYPES[dtype])

    def stop_gradient(self, x: Symbol) -> Step:
        return self.steps.add(Tensor.detach, x.raw)

    def reshape(self, x: Symbol, shape: Sequence[Any]) -> Step:
        source = x.raw.arguments[0] if x.raw.function is torch.reshape else x.raw
        return self.steps.add(torch.reshape, source, self._shape(shape))

    def broadcast(self, x: Symbol, shape: Sequence[Any]) -> Step:
        if x.dtype == "bfloat16":
            return self.steps.add(_cast, self.broadcast(x.astype("float32"), shape), torch.bfloat16)
        step = self.steps.add(Tensor.expand, x.raw, self._shape(shape))
        if x.values is not None and not x.ndim:
            self._fills[step] = x.values.item()
        return step

    def arange(self, count: Symbol) -> Step:
        return self.steps.add(_arange, self._integer(count), self._device)

    def transpose(self, x: Symbol, order: Sequence[int]) -> Step:
        return self.steps.add(torch.permute, x.raw, tuple(order))

    def slice(self, x: Symbol, axis: int, start: Any, stop: Any, step: int) -> Step:
        size = x.shape[axis]
        if isinstance(size, Size) and isinstance(stop, Size) and not stop <= size:
            self._require(operator.le, self._integer(stop), self._integer(size))
        return self.steps.add(aten.slice, x.raw, axis, self._integer(start), self._integer(stop), step)

    def take(self, x: Symbol, indices: Symbol, axis: int) -> Step:
        return self.steps.add(torch.index_select, x.raw, axis, indices.raw)

    def concat(self, parts: Sequence[Symbol], axis: int) -> Step:
        if len(parts) == 2 and parts[0].dtype in _PADDABLE and (fill := self._fills.get(parts[1].raw)) is not None:
            amounts = (*(0, 0) * (parts[0].ndim - axis - 1), 0, self._integer(parts[1].shape[axis]))
            return self.steps.add(torch.constant_pad_nd, parts[0].raw, amounts, fill)
        return self.steps.add(torch.cat, tuple(each.raw for each in parts), axis)

    def reduce(self, function: str, x: Symbol, axes: Sequence[int], keepdims: bool) -> Step:
        return self.steps.add(_sum if function == "sum" else torch.amax, x.raw, tuple(axes), keepdims)

    def cumulative_sum(self, x: Symbol, axis: int) -> Step:
        return self.steps.add(torch.cumsum, x.raw, axis)

    def argsort(self, x: Symbol) -> Step:
        return self.steps.add(_argsort, x.raw)

    def scan(self, step: Callable[..., Sequence[Symbol]], carry: Symbol, inputs: Sequence[Symbol]) -> list[Step]:
        self._require(operator.ge, self._integer(inputs[0].shape[0]), 1)
        body = self.steps.body(partial(_raws, step), 1 + len(inputs))
        loop = self.steps.add(control.scan, body, carry.raw, tuple(x.raw for x in inputs), body.captured)
        return self._parts(loop, len(body.results))

    def branch(self, condition: Symbol, *branches: Callable[[], Sequence[Symbol]]) -> list[Step]:
        bodies = [self.steps.body(partial(_raws, build)) for build in branches]
        captured = tuple(dict.fromkeys(each for body in bodies for each in body.captured))
        then, otherwise = (body._replace(captured=captured) for body in bodies)
        choice = self.steps.add(control.branch, condition.raw, then, otherwise, captured)
        return self._parts(choice, len(then.results))

    def custom(
        self, domain: str, op: str, inputs: Sequence[Symbol | None], shapes: Sequence[Sequence[Any]], **attributes: Any
    ) -> list[Step]:
        raws, sizes = tuple(x if x is None else x.raw for x in inputs), tuple(map(self._shape, shapes))
        return self._parts(self.steps.add(_onnx_node, f"{domain}::{op}", raws, sizes, *attributes.items()), len(shapes))

    def _parts(self, step: Step, count: int) -> list[Step]:
        return [self.steps.add(operator.getitem, step, at) for at in range(count)]


def _raws(build: Callable[..., Sequence[Symbol]], *parameters: Step) -> list[Step]:
    return [each.raw for each in build(*parameters)]


def _onnx_node(name: str, inputs: Sequence[Any], shapes: Sequence[Any], *attributes: tuple[str, Any]) -> Any:
    dtypes = [inputs[0].dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(name, inputs, dict(attributes), dtypes=dtypes, shapes=shapes, version=1)


def _constant(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], device: torch.device) -> Any:
    with (
        _disable_current_modes()
    ):  # a real tensor is stored with the program, while a traced one is copied by each call
        return load_framework("torch").from_numpy(np.frombuffer(data, dtype).reshape(shape), device)


def _cast(x: Tensor, dtype: torch.dtype) -> Any:
    return aten._to_copy(x, dtype=dtype)


def _arange(count: Any, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


def _sum(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return torch.sum(x, axes, keepdims, dtype=x.dtype)


def _argsort(x: Tensor) -> Tensor:
    """ExecuTorch cannot sort, and its `topk` is not stable. So no two keys are left equal."""
    count = x.shape[0]
    return torch.topk(x * count + torch.arange(count, device=x.device), count, largest=False).indices
