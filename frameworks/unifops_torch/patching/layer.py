"""What the grafts on torch modules have in common."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from unifops.grafts import Graft
from unifops_torch.host import PLAIN, compiled_to_kernels, transformed


class Layer(Graft):
    def needs_grad(self, *inputs: Tensor | None) -> bool:
        if not torch.is_grad_enabled():
            return False
        return any(each is not None and each.requires_grad for each in (*inputs, *self.parameters()))


def reach_kernels(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors, in a call that nothing casts or sends to the reference."""
    if (
        (transformed() and not compiled_to_kernels())
        or forward_ad._current_level >= 0
        or torch.is_autocast_enabled("cpu")
    ):
        return False
    return all(type(each) in PLAIN and each.is_cpu and each.layout is torch.strided for each in tensors)
