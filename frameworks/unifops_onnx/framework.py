"""Makes a call on ndonnx arrays into a small model, and splices that into their graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import ndonnx
import numpy as np
import onnxruntime
import spox

from unifops.entry import through_framework
from unifops.plugin import DTYPES, Framework, HostArray
from unifops.symbolic import Symbol, Symbolic, map_leaves
from unifops_onnx import fused
from unifops_onnx.graph import OnnxGraph


def _values(array: ndonnx.Array) -> HostArray | None:
    with contextlib.suppress(ValueError):
        return np.asarray(array.unwrap_numpy())
    return None


def _symbols(tree: Any) -> list[Symbol]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, Symbol)]


class ONNX(Framework):
    name = "onnx"
    version = onnxruntime.__version__
    xp = ndonnx
    dtypes = {name: getattr(ndonnx, name) for name in DTYPES if hasattr(ndonnx, name)}  # noqa: RUF012
    differentiates_traces = False
    compile_seconds = 0.05
    overrides = fused.IMPLEMENTATIONS

    def owns(self, cls: type) -> bool:
        return issubclass(cls, ndonnx.Array)

    def describe(self, arrays: Sequence[ndonnx.Array]) -> tuple[str, bool, bool]:
        return "graph", False, True

    def from_numpy(self, array: HostArray, device: Any = None) -> ndonnx.Array:
        return ndonnx.asarray(np.asarray(array, order="C"))

    def to_numpy(self, array: ndonnx.Array) -> HostArray:
        return np.asarray(array.unwrap_numpy())

    def enter(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph, arrays = OnnxGraph(), []

        def read(array: ndonnx.Array) -> Any:
            arrays.append(array)
            shape = array.unwrap_spox().unwrap_tensor().shape if array.dtype in self.dtype_names else None
            return graph.new_name(), shape or (), _values(array)

        args, kwargs = Symbolic(self, graph).wrapped((args, kwargs), ndonnx.DType, read)
        inputs, result = _symbols((args, kwargs)), function(*args, **kwargs)
        model = graph.model(inputs, _symbols(result))
        if all(each.values is not None for each in inputs):  # ndonnx works on constants at once
            made = _run(model.SerializeToString(), {each.raw: each.values for each in inputs})
        else:
            made = spox.inline(model)(*(each.unwrap_spox() for each in arrays)).values()
        remaining = map(ndonnx.asarray, made)
        return map_leaves(lambda leaf: None if leaf is None else next(remaining), result)


def _run(model: bytes, feeds: dict[str, Any]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feeds)


@through_framework
def reshape(x: Any, shape: Sequence[int | None]) -> Any:
    """Reshape an ndonnx array, where None keeps an axis as it is: `reshape(x, (None, None, heads, dim))`.

    ndonnx's own reshape forgets every size once one is dynamic, and fused nodes need those of the heads.
    """
    return x.reshape([x.shape[axis] if size is None else size for axis, size in enumerate(shape)])
