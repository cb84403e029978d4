"""What the ops need to know about Paddle."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.jit.sot.infer_meta import VariableCreator
from paddle.jit.sot.utils.exceptions import BreakGraphError, UnsupportedOperationBreak

import unifops
from unifops.plugin import Call, Derivative, Framework, HostArray
from unifops.symbolic import Symbolic, map_leaves
from unifops_numpy import CARRIERS, numpy_dtype
from unifops_paddle import autograd, namespace
from unifops_paddle.host import PADDLE_DTYPES, PaddleHost
from unifops_paddle.static import PaddleGraph

core.eval_frame_skip_file_prefix(tuple(str(Path(file).parent) + os.sep for file in (unifops.__file__, __file__)))


class Paddle(Framework):
    name = "paddle"
    version = paddle.__version__
    xp = namespace.xp
    dtypes = PADDLE_DTYPES
    cpu = paddle.CPUPlace()
    host = PaddleHost()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, namespace.ARRAYS)

    def enter(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watcher = core.set_eval_frame(None)  # `to_static` would rewrite every function that the call reaches
        try:
            return function(*args, **kwargs) if paddle.in_dynamic_mode() else self._build(function, args, kwargs)
        finally:
            core.set_eval_frame(watcher)

    def _build(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Without `full_graph`, `to_static` first tries each call in this program. A call left out gets the kernels.
        if paddle.static.default_main_program() is VariableCreator().main_program:
            raise BreakGraphError(UnsupportedOperationBreak(reason_str="unifops runs between programs"))

        def read(array: Any) -> Any:
            return paddle.assign(array), [None if size < 0 else size for size in array.shape], None

        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        for name, record in (("cache", unifops.KVCache), ("rope", unifops.RopeTable)):
            if isinstance(arguments.get(name), list):  # what `to_static` makes of a named tuple
                arguments[name] = record(*arguments[name])
        with paddle.amp.auto_cast(enable=False):
            result = function(**Symbolic(self, PaddleGraph()).wrapped(arguments, paddle.dtype, read))
        return map_leaves(lambda leaf: None if leaf is None else leaf.raw, result)

    def describe(self, arrays: Sequence[paddle.Tensor]) -> tuple[str, bool, bool]:
        if not all(array.is_dense() for array in arrays):
            raise TypeError("unifops: tensors must be dense, got a sparse or distributed one")
        device = next((array.device.type for array in arrays if not array.place.is_cpu_place()), "cpu")
        return device, paddle.is_grad_enabled() and not all(array.stop_gradient for array in arrays), False

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        with paddle.amp.auto_cast(enable=False):
            return maths(call, arguments)

    def from_numpy(self, array: HostArray, device: Any = None) -> paddle.Tensor:
        name = array.dtype.name
        tensor = paddle.to_tensor(array.view(CARRIERS.get(name, name)), place=device)
        return tensor.view(PADDLE_DTYPES[name]) if name in CARRIERS else tensor

    def to_numpy(self, array: paddle.Tensor) -> HostArray:
        name = self.dtype_names[array.dtype]
        return np.asarray(array.numpy().view(numpy_dtype(name)))

    def gradients(self, loss: Callable[..., paddle.Tensor], arrays: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
        leaves = [array.detach() for array in arrays]
        for leaf in leaves:
            leaf.stop_gradient = False
        found = paddle.grad(loss(*leaves), leaves, allow_unused=True)
        return [paddle.zeros_like(leaf) if each is None else each for leaf, each in zip(leaves, found, strict=True)]

    def declines_backward(self, call: Call) -> None:
        return None

    def attach(self, derivative: Derivative, arrays: Sequence[paddle.Tensor]) -> tuple[paddle.Tensor, ...]:
        return tuple(autograd.Kernel.apply(derivative, *arrays))

    def stop_gradient(self, array: paddle.Tensor) -> paddle.Tensor:
        return array.detach()
