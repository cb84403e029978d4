"""What the ops need to know about torch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree, checkpoint

from unifops import KVCache, RopeTable
from unifops.plugin import Call, Framework, HostArray
from unifops_torch import namespace
from unifops_torch.host import PLAIN, TORCH_DTYPES, TorchHost, transformed

# Dtypes that NumPy lacks cross over as integers of the same size.
_CARRIERS = {"bfloat16": "int16", **{name: "uint8" for name in TORCH_DTYPES if name.startswith("float8")}}

for record in (KVCache, RopeTable):
    _pytree._register_namedtuple(record, serialized_type_name=f"unifops.{record.__name__}")
    torch.serialization.add_safe_globals([record])


class Torch(Framework):
    name = "torch"
    version = str(torch.__version__)
    xp = namespace.xp
    dtypes = TORCH_DTYPES
    cpu = torch.device("cpu")
    host = TorchHost()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def describe(self, arrays: Sequence[torch.Tensor]) -> tuple[str, bool, bool]:
        device, requires_grad, traced = "cpu", False, transformed()
        for array in arrays:
            if array.layout is not torch.strided:
                raise TypeError(f"unifops: tensors must be dense, got {array.layout}")
            if not array.is_cpu:
                device = array.device.type
            requires_grad = requires_grad or array.requires_grad
            # The memory of a subclass or of a lazily negated view need not hold its values.
            traced = traced or type(array) not in PLAIN or array.is_neg()
        return device, (requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0, traced

    def from_numpy(self, array: HostArray, device: Any = None) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.as_tensor(array, device=device)
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()  # torch can express neither
        if array.dtype.isbuiltin == 2:  # from ml_dtypes
            name = array.dtype.name
            tensor = torch.from_numpy(array.view(_CARRIERS[name])).view(TORCH_DTYPES[name])
        else:
            tensor = torch.from_numpy(array)
        return tensor if device is None or device == self.cpu else tensor.to(device)

    def to_numpy(self, array: torch.Tensor) -> HostArray:
        # A copy, since `.numpy()` leaves a tensor's storage unable to resize.
        name, array = self.dtype_names.get(array.dtype, ""), array.detach().clone()
        if name not in _CARRIERS:
            return array.numpy(force=True)
        carrier = array.view(TORCH_DTYPES[_CARRIERS[name]]).numpy(force=True)
        return np.asarray(carrier.view(getattr(ml_dtypes, name)))

    def has_float64(self, device: torch.device) -> bool:
        return device.type != "mps"

    @contextmanager
    def with_threads(self, count: int) -> Iterator[None]:
        before = torch.get_num_threads()
        torch.set_num_threads(count)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    @torch.enable_grad()
    def gradients(self, loss: Callable[..., torch.Tensor], arrays: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        leaves = [array.detach().requires_grad_() for array in arrays]
        return torch.autograd.grad(loss(*leaves), leaves, materialize_grads=True)

    def traces_python(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def stop_gradient(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach()

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        kind = call.like.device.type
        autocast = kind != "meta" and torch.is_autocast_enabled(kind)
        with torch.autocast(kind, enabled=False) if autocast else nullcontext():
            return maths(call, arguments)

    def recompute(self, step: Callable[..., Any]) -> Callable[..., Any]:
        if transformed():  # torch.func cannot see through checkpoints
            return step
        return functools.partial(checkpoint.checkpoint, step, use_reentrant=False, preserve_rng_state=False)
