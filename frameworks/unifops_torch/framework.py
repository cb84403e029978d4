"""What the ops need to know about torch."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree, checkpoint

from unifops import KVCache, RopeTable
from unifops.plugin import Call, Derivative, Framework, HostArray
from unifops_numpy import CARRIERS, numpy_dtype
from unifops_torch import autograd, cuda, exporting, namespace, operators, sdpa, sharding
from unifops_torch.host import PLAIN, TORCH_DTYPES, TorchHost, compiled_to_kernels, transformed
from unifops_torch.precision import exact_products, without_autocast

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
    triton = cuda.TorchTriton(host)
    overrides = sdpa.IMPLEMENTATIONS

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def enter(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if sharding.is_sharded(args, kwargs):
            return sharding.on_shards(function, args, kwargs)
        if torch.compiler.is_exporting():
            return exporting.exported(function, args, kwargs)
        return function(*args, **kwargs)

    def describe(self, arrays: Sequence[torch.Tensor]) -> tuple[str, bool, bool]:
        device, requires_grad, traced = "cpu", False, transformed()
        for array in arrays:
            # Dynamo takes only dense tensors, and forbids asking in a Function's backward pass.
            if not (traced and torch.compiler.is_dynamo_compiling()) and array.layout is not torch.strided:
                raise TypeError(f"unifops: tensors must be dense, got {array.layout}")
            if not array.is_cpu:
                device = array.device.type
            requires_grad = requires_grad or array.requires_grad
            # The memory of a subclass or of a lazily negated view need not hold its values.
            traced = traced or type(array) not in PLAIN or array.is_neg()
        return device, (requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0, traced

    def from_numpy(self, array: HostArray, device: Any = None) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            # Also for lists, whose integers only `torch.tensor` leaves symbolic.
            return (torch.as_tensor if isinstance(array, np.ndarray) else torch.tensor)(array, device=device)
        flags = array.flags
        if not flags.writeable or (not flags.owndata and min(array.strides, default=0) < 0):
            array = array.copy()  # torch can express neither
        if array.dtype.isbuiltin == 2:  # from ml_dtypes
            name = array.dtype.name
            tensor = torch.from_numpy(array.view(CARRIERS[name])).view(TORCH_DTYPES[name])
        else:
            tensor = torch.from_numpy(array)
        return tensor if device is None or device == self.cpu else cuda.upload(tensor, device)

    def to_numpy(self, array: torch.Tensor) -> HostArray:
        # A copy, since `.numpy()` leaves a tensor's storage unable to resize.
        name, array = self.dtype_names.get(array.dtype, ""), array.detach().clone()
        if name not in CARRIERS:
            return array.numpy(force=True)
        carrier = array.view(TORCH_DTYPES[CARRIERS[name]]).numpy(force=True)
        return np.asarray(carrier.view(numpy_dtype(name)))

    def find_device(self, name: str) -> torch.device:
        return cuda.find_device(name)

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

    def declines_backward(self, call: Call) -> str | None:
        return "has no forward-mode derivative" if forward_ad._current_level >= 0 else None

    def attach(self, derivative: Derivative, arrays: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results: tuple[torch.Tensor, ...] = autograd.Kernel.apply(derivative, *arrays)  # type: ignore[no-untyped-call]
        return results

    def callers_context(self) -> Context | None:
        return torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None

    def stages(self, call: Call) -> bool:
        return compiled_to_kernels() and type(call.like) in PLAIN

    def stage(self, call: Call, arguments: Any) -> Any:
        return operators.staged(call, arguments)

    def traces_python(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def stop_gradient(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach()

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        kind = call.like.device.type
        with without_autocast(kind), exact_products(kind):
            return maths(call, arguments)

    def recompute(self, step: Callable[..., Any]) -> Callable[..., Any]:
        if transformed():  # torch.func cannot see through checkpoints
            return step
        return functools.partial(checkpoint.checkpoint, step, use_reentrant=False, preserve_rng_state=False)

    def owns_model(self, model: object) -> bool:
        return isinstance(model, torch.nn.Module)

    def patch(self, model: torch.nn.Module) -> None:
        from unifops_torch import patching

        patching.patch(model)

    def unpatch(self, model: torch.nn.Module) -> None:
        from unifops_torch import patching

        patching.unpatch(model)
