"""Lends torch's CPU tensors, and its threads, to the kernels."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from unifops.buffers import Buffer, OpenMP
from unifops.plugin import DTYPES, HostBridge

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
PLAIN = torch.Tensor, torch.nn.Parameter
_CPU, _STRIDED = torch.device("cpu"), torch.strided
_ELEMENTS = {dtype: (name, dtype.itemsize) for name, dtype in TORCH_DTYPES.items()}


def transformed() -> bool:
    """Whether torch is recording or rewriting ops, and so would miss whatever a kernel did."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def compiled_to_kernels() -> bool:
    """Whether `torch.compile` is tracing, and a call will stand in its graph as one of our operators."""
    if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        return False
    # torch.func and forward mode need ops that they have rules for.
    return not torch._C._are_functorch_transforms_active() and forward_ad._current_level < 0


class TorchHost(HostBridge):
    address: Any = staticmethod(torch.Tensor.data_ptr)

    def __init__(self) -> None:
        self._openmp = OpenMP.linked_by(torch._C.__file__)

    def buffer(self, array: torch.Tensor) -> Buffer:
        # Not `.numpy()`, which is slower and leaves the tensor's storage unable to resize.
        address = array.data_ptr()
        if not address and array.numel():
            raise ValueError(f"unifops: a tensor of shape {tuple(array.shape)} must have memory, got freed storage")
        name, size = _ELEMENTS[array.dtype]
        return address, name, array.shape, array.stride(), size

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], torch.Tensor]:
        return partial(torch.empty, *shape or [()], dtype=TORCH_DTYPES[dtype], device=_CPU)

    def mode(self) -> Hashable:
        return None if transformed() or forward_ad._current_level >= 0 else torch.is_grad_enabled()

    def layout(self, array: torch.Tensor) -> tuple[Hashable, ...] | None:
        if type(array) in PLAIN and array.is_cpu and array.layout is _STRIDED and not array.is_neg():
            return array.dtype, array.shape, array.stride(), array.requires_grad
        return None

    def reclaim(self, donated: torch.Tensor) -> torch.Tensor | None:
        if donated.requires_grad:
            return None
        increment_version(donated)  # a backward pass that saved it must raise
        return donated

    def threads(self) -> tuple[int, OpenMP | None]:
        # torch's threads spin for a while after each op, so threads of our own would fight them for the cores.
        return torch.get_num_threads(), self._openmp
