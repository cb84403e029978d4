"""Turns a function of ndonnx arrays into a model file or a session."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from itertools import starmap
from pathlib import Path
from typing import Any

import ndonnx
import numpy as np
import onnxruntime

import unifops
from unifops.plugin import HostArray
from unifops_onnx import files
from unifops_onnx.framework import ONNX
from unifops_onnx.fused import fused_nodes


def cache_argument(
    heads: int, dim: int, value_dim: int | None = None, *, dtype: Any = ndonnx.float32, offsets: bool = False
) -> unifops.KVCache:
    """A graph input for a cache of any batch and capacity, 0 included. `keep_last` needs it to have `offsets`."""
    parts = [ndonnx.argument(shape=("batch", heads, "past", size), dtype=dtype) for size in (dim, value_dim or dim)]
    counts = [ndonnx.argument(shape=("batch",), dtype=ndonnx.int64) for _ in range(1 + offsets)]
    return unifops.KVCache(*parts, *counts)


def export(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    path: files.PathLike,
    *,
    weights: Mapping[str, HostArray] | None = None,
    fused: bool = False,
) -> Path:
    """Trace `function(**inputs)` and save it. A model over 2 GB keeps its weights beside it, in `<path>.data`.

    Args:
        function: Returns a dict that names the outputs. One array is named "output", and a tuple's "output.0" and on.
        inputs: From `ndonnx.argument` or `cache_argument`. A cache's parts are named like "past.keys".
        path: The file to write.
        weights: Given to `function` as its first argument, with a traced array for each, and stored in the model.
        fused: Use ONNX Runtime's own nodes wherever they are faster. Otherwise all ops are standard ones.
    """
    stored = {name: np.asarray(values) for name, values in (weights or {}).items()}
    traced = {name: _argument_like(name, values) for name, values in stored.items()}
    with fused_nodes() if fused else nullcontext():
        result = function(**inputs) if weights is None else function(traced, **inputs)
    named, outputs = _flattened(inputs), _flattened(result if isinstance(result, Mapping) else {"output": result})
    names = [*named, *traced, *outputs]
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(f"export: inputs, weights and outputs must have distinct names, got {twice} twice")
    if _has(outputs, "offsets") and _has(named, "keys") and not _has(named, "offsets"):
        raise ValueError(
            "export: a cache must come in with offsets if one goes out with them: cache_argument(offsets=True)"
        )

    model = ndonnx.build(named | traced, outputs)
    del model.graph.input[len(named) :], model.metadata_props[:]
    found = [*files.take_weights(model.graph, Path()), *starmap(files.Weight.of, stored.items())]
    files.write(model, found, sum(each.data.size for each in found), Path(path))
    return Path(path)


def session(
    function: Callable[..., Any],
    inputs: Mapping[str, Any],
    *,
    weights: Mapping[str, HostArray] | None = None,
    fused: bool = False,
    **options: Any,
) -> onnxruntime.InferenceSession:
    """What `export` would save, ready to run. `options` go to `onnxruntime.InferenceSession`."""
    folder = tempfile.mkdtemp(prefix="unifops-")
    try:
        path = export(function, inputs, Path(folder, "model.onnx"), weights=weights, fused=fused)
        ready = onnxruntime.InferenceSession(path, **options)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(ready, shutil.rmtree, folder, ignore_errors=True)  # it maps external data, and may load again
    return ready


def _has(named: Mapping[str, Any], part: str) -> bool:
    return any(name.endswith(f".{part}") for name in named)


def _argument_like(name: str, values: HostArray) -> ndonnx.Array:
    if values.dtype.name not in ONNX.dtypes:
        raise TypeError(f"export: weight {name} must be of a dtype that ndonnx has, got {values.dtype}")
    return ndonnx.argument(shape=values.shape, dtype=ONNX.dtypes[values.dtype.name])


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, ndonnx.Array]:
    flat: dict[str, ndonnx.Array] = {}
    for name, part in tree.items():
        if isinstance(part, tuple | list):
            part = part._asdict() if hasattr(part, "_asdict") else dict(enumerate(part))
        if isinstance(part, Mapping):
            flat |= _flattened(part, f"{prefix}{name}.")
        elif isinstance(part, ndonnx.Array):
            flat[f"{prefix}{name}"] = part
        elif not isinstance(part, bool | None):  # a table's `interleaved`, or a cache's absent offsets
            raise TypeError(f"export: {prefix}{name} must be an ndonnx array, got {type(part).__name__}")
    return flat
