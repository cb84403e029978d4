"""A kernel's backward pass, as a node of torch's graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unifops.plugin import Derivative
from unifops_torch.host import PLAIN, transformed
from unifops_torch.precision import exact_products, without_autocast


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, *arrays: Tensor) -> tuple[Tensor, ...]:
        ctx.derivative = derivative
        ctx.save_for_backward(*arrays)
        ctx.set_materialize_grads(False)
        return derivative.forward(arrays)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        arrays, wanted = ctx.saved_tensors, [at for at, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        found = pulled_back(ctx.derivative, arrays, cotangents, wanted)
        return None, *map(found.get, range(len(arrays)))


def pulled_back(
    derivative: Derivative, arrays: Sequence[Tensor], cotangents: Sequence[Tensor | None], wanted: Sequence[int]
) -> dict[int, Tensor]:
    """What the kernel cannot give, such as a graph for a second derivative, the reference does."""
    followed = torch.is_grad_enabled() or forward_ad._current_level >= 0 or transformed()
    opaque = followed or not all(map(_in_memory, cotangents))
    found = {} if opaque else derivative.backward(arrays, cotangents, wanted)
    if lacking := [at for at in wanted if at not in found]:
        found |= zip(lacking, _from_reference(derivative, arrays, cotangents, lacking), strict=True)
    return found


def _in_memory(tensor: Tensor | None) -> bool:
    return tensor is None or (type(tensor) in PLAIN and torch._C._has_storage(tensor) and not tensor.is_neg())


def _from_reference(
    derivative: Derivative, arrays: Sequence[Tensor], cotangents: Sequence[Tensor | None], wanted: Sequence[int]
) -> Sequence[Tensor]:
    again, device = torch.is_grad_enabled(), arrays[0].device.type
    with torch.enable_grad(), without_autocast(device), exact_products(device):
        # Views, so that a tensor given twice gets each of its gradients once.
        arrays = [
            each.view_as(each) if again else each.detach().requires_grad_(at in wanted)
            for at, each in enumerate(arrays)
        ]
        pairs = zip(derivative.reference(arrays), cotangents, strict=True)
        used = [(out, cotangent) for out, cotangent in pairs if cotangent is not None and out.requires_grad]
        outs, given, leaves = [out for out, _ in used], [each for _, each in used], [arrays[at] for at in wanted]
        return torch.autograd.grad(outs, leaves, given, create_graph=again, materialize_grads=True)
