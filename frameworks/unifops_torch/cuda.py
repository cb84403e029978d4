"""Lends torch's CUDA tensors to Triton."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch

from unifops.buffers import Buffer
from unifops.plugin import GPU, TritonBridge
from unifops_torch import sdpa
from unifops_torch.host import TorchHost, transformed


def upload(tensor: torch.Tensor, device: Any) -> torch.Tensor:
    """A copy from ordinary memory would wait for all that the GPU has queued. One from pinned memory does not."""
    if torch.device(device).type == "cuda" and not transformed():
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise LookupError(f"knows no device {name}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise LookupError(f"{torch.__version__} finds {count or 'no'} {device.type} device{'s' * (count != 1)} here")
    return torch.device(device.type, device.index or 0)


class TorchTriton(TritonBridge):
    attend: Any = staticmethod(sdpa.attend)

    def __init__(self, host: TorchHost) -> None:
        self._host = host

    def buffer(self, array: torch.Tensor) -> Buffer:
        if not array.is_meta:
            return self._host.buffer(array)
        # It has no memory, but may still be a view of another: each storage gets a range of addresses to itself.
        address = (array.untyped_storage()._cdata << 64) + int(array.storage_offset()) * array.itemsize
        return address, str(array.dtype), array.shape, array.stride(), array.itemsize

    def reclaim(self, donated: torch.Tensor) -> torch.Tensor | None:
        return self._host.reclaim(donated)

    def gpu(self, array: torch.Tensor) -> GPU:
        return _gpu(array.device)

    def selected(self, array: torch.Tensor) -> AbstractContextManager[object]:
        return torch.cuda.device(array.device.index)

    def capturing(self, array: torch.Tensor) -> bool:
        return array.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def _gpu(device: torch.device) -> GPU:
    facts = torch.cuda.get_device_properties(device)
    shared_memory = getattr(facts, "shared_memory_per_block_optin", facts.shared_memory_per_block)  # ROCm has no more
    return GPU(10 * facts.major + facts.minor, facts.multi_processor_count, shared_memory)
