"""What the ops need to know about Paddle."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from unifops.plugin import Call, Framework, HostArray
from unifops_paddle import namespace
from unifops_paddle.host import PADDLE_DTYPES, PaddleHost

# Dtypes that NumPy lacks cross over as integers of the same size.
_CARRIERS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


class Paddle(Framework):
    name = "paddle"
    version = paddle.__version__
    xp = namespace.xp
    dtypes = PADDLE_DTYPES
    cpu = paddle.CPUPlace()
    host = PaddleHost()

    def owns(self, cls: type) -> bool:
        return issubclass(cls, paddle.Tensor | paddle.pir.Value)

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
        tensor = paddle.to_tensor(array.view(_CARRIERS.get(name, name)), place=device)
        return tensor.view(PADDLE_DTYPES[name]) if name in _CARRIERS else tensor

    def to_numpy(self, array: paddle.Tensor) -> HostArray:
        name = self.dtype_names[array.dtype]
        return np.asarray(array.numpy().view(getattr(ml_dtypes, name, name)))

    def stop_gradient(self, array: paddle.Tensor) -> paddle.Tensor:
        return array.detach()
