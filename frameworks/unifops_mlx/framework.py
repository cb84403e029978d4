"""What the ops need to know about MLX."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from unifops.plugin import Call, Derivative, Framework, HostArray
from unifops_mlx import autograd, fast, namespace, tracing
from unifops_mlx.host import MLX_DTYPES, MlxHost
from unifops_numpy import numpy_dtype


class MLX(Framework):
    name = "mlx"
    version = mx.__version__  # type: ignore[attr-defined]
    xp = namespace.xp
    dtypes = MLX_DTYPES
    host = MlxHost()
    overrides = fast.IMPLEMENTATIONS

    def owns(self, cls: type) -> bool:
        return issubclass(cls, mx.array)

    def describe(self, arrays: Sequence[mx.array]) -> tuple[str, bool, bool]:
        if mx.default_device().type == mx.gpu:
            return "gpu", False, True  # asking would start evaluation, and cut the lazy graph short
        if not tracing.is_transforming():
            return "cpu", False, False
        traced = tracing.lacks_values(arrays)
        return "cpu", not traced, traced

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        return maths(call._replace(traced=call.traced or call.needs_grad), arguments)  # or it would look at values

    def readable(self, array: mx.array) -> bool:
        return not (tracing.is_transforming() and tracing.lacks_values([array]))

    def device(self, array: mx.array) -> None:
        """Memory is unified."""

    def from_numpy(self, array: HostArray, device: Any = None) -> mx.array:
        return mx.array(np.asarray(array, order="C"), dtype=MLX_DTYPES[array.dtype.name])

    def to_numpy(self, array: mx.array) -> HostArray:
        if array.dtype == mx.bfloat16:
            return np.asarray(np.asarray(array.view(mx.uint16)).view(numpy_dtype("bfloat16")))
        return np.asarray(array)

    def with_float64(self) -> AbstractContextManager[object]:
        return mx.stream(mx.cpu)

    def gradients(self, loss: Callable[..., mx.array], arrays: Sequence[mx.array]) -> Sequence[mx.array]:
        return list(mx.grad(lambda leaves: loss(*leaves))(list(arrays)))

    def declines_backward(self, call: Call) -> None:
        return None

    def attach(self, derivative: Derivative, arrays: Sequence[mx.array]) -> tuple[mx.array, ...]:
        return autograd.attach(derivative, arrays)

    def stop_gradient(self, array: mx.array) -> mx.array:
        return mx.stop_gradient(array)

    def owns_model(self, model: object) -> bool:
        return isinstance(model, nn.Module)

    def patch(self, model: nn.Module) -> None:
        from unifops_mlx import patching

        patching.patch(model)

    def unpatch(self, model: nn.Module) -> None:
        from unifops_mlx import patching

        patching.unpatch(model)
