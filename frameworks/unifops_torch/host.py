"""Lends torch's CPU tensors, and its threads, to the kernels."""

import ctypes

import torch

from unifops.plugin import DTYPES, Buffer, HostBridge

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES if hasattr(torch, name)}
_ELEMENTS = {dtype: (name, dtype.itemsize) for name, dtype in TORCH_DTYPES.items()}


def _openmp() -> int:
    """`GOMP_parallel` in the OpenMP runtime that torch links, or 0 if it links none."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return (function and ctypes.cast(function, ctypes.c_void_p).value) or 0


class TorchHost(HostBridge):
    def __init__(self) -> None:
        self._openmp = _openmp()

    def buffer(self, array: torch.Tensor) -> Buffer:
        # Not `.numpy()`, which is slower and leaves the tensor's storage unable to resize.
        address = array.data_ptr()
        if not address and array.numel():
            raise ValueError(f"unifops: a tensor of shape {tuple(array.shape)} must have memory, got freed storage")
        name, size = _ELEMENTS[array.dtype]
        return address, name, array.shape, array.stride(), size

    def empty(self, like: torch.Tensor, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return like.new_empty(shape, dtype=TORCH_DTYPES[dtype])

    def writable(self, array: torch.Tensor) -> bool:
        return not array.requires_grad

    def threads(self) -> tuple[int, int]:
        # torch's threads spin for a while after each op, so threads of our own would fight them for the cores.
        return torch.get_num_threads(), self._openmp
