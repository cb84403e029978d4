"""What is timed: the shapes of Qwen3.5, Qwen3 and DeepSeek-V3 layers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import unifops
from unifops.plugin import Array, HostArray

Inputs = Mapping[str, Any]
Run = Callable[[], Array]
"""One call of a contender. It returns the main output, in unifops' layout up to a reshape."""

ROPE = unifops.Rope(128, base=1e6)
BLOCK = 128
MATRIX = 4096, 7168


class Workload(NamedTuple):
    """`task` names the function that each contender has for it."""

    name: str
    task: str
    inputs: Callable[[], Inputs]


def _normal(seed: int, *shape: int, dtype: str = "float32") -> HostArray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(getattr(ml_dtypes, dtype, dtype))


def _conv(time: int, channels: int = 8192) -> Inputs:
    return {"x": _normal(0, 1, time, channels), "weight": _normal(1, channels, 4), "state": _normal(2, 1, 3, channels)}


def _delta(batch: int, time: int) -> Inputs:
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in _normal(0, 2, batch, time, 16, 128))
    beta, rate = 1 / (1 + np.exp(_normal(1, 2, batch, time, 32)))
    v, state = _normal(2, batch, time, 32, 128), _normal(3, batch, 32, 128, 128)
    return {"q": q, "k": k, "v": v, "beta": beta, "log_decay": -0.2 * rate, "state": state}


def _attention(time: int, past: int, dtype: str) -> Inputs:
    """The cache has room for exactly the new tokens."""
    k, v = _normal(0, 2, 1, time, 8, 128, dtype=dtype)
    keys, values = _normal(1, 2, 1, 8, past + time, 128, dtype=dtype)
    q = _normal(2, 1, time, 16, 128, dtype=dtype)
    return {"q": q, "k": k, "v": v, "keys": keys, "values": values, "held": np.array([past])}


def _activations() -> Inputs:
    return {"x": _normal(0, *MATRIX, dtype="bfloat16")}


def _codes() -> Inputs:
    codes, scales = unifops.fp8_quantize(_activations()["x"], block=(1, BLOCK))
    return {"codes": codes, "scales": scales}


def _linear(tokens: int, layers: int) -> Inputs:
    """Several weights in turn, as in a model, so that none stays in cache."""
    codes, scales = unifops.fp8_quantize(_normal(0, *MATRIX) / 64, block=(BLOCK, BLOCK))
    x = _normal(1, tokens, MATRIX[1], dtype="bfloat16")
    return {"x": x, "layers": [(codes, scales)] * layers}


WORKLOADS = (
    Workload("conv, 1024 tokens", "conv", partial(_conv, 1024)),
    Workload("conv, 1 token", "conv", partial(_conv, 1)),
    Workload("delta, 1024 tokens", "delta", partial(_delta, 1, 1024)),
    Workload("delta, 1 token", "delta", partial(_delta, 1, 1)),
    Workload("delta, 1 token, 8 rows", "delta", partial(_delta, 8, 1)),
    Workload("attention, 1024 tokens", "attention", partial(_attention, 1024, 0, "float32")),
    Workload("attention, 1024 tokens, bfloat16", "attention", partial(_attention, 1024, 0, "bfloat16")),
    Workload("attention, 1 token, 4096 keys", "attention", partial(_attention, 1, 4095, "float32")),
    Workload("attention, 1 token, 4096 keys, bfloat16", "attention", partial(_attention, 1, 4095, "bfloat16")),
    Workload("fp8 dequantize", "dequantize", _codes),
    Workload("fp8 quantize", "quantize", _activations),
    Workload("fp8 linear, 1 token, 8 weights", "linear", partial(_linear, 1, 8)),
    Workload("fp8 linear, 64 tokens", "linear", partial(_linear, 64, 1)),
    Workload("fp8 linear, 1024 tokens", "linear", partial(_linear, 1024, 1)),
)


def rope_table(length: int) -> tuple[HostArray, HostArray]:
    """The cos and sin of `ROPE`, which peers are given ready-made."""
    angles = np.outer(np.arange(length), ROPE.base ** (-np.arange(0, ROPE.dim, 2) / ROPE.dim))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def aligned_copy(array: HostArray) -> HostArray:
    """Every contender's inputs start on a cache line, as they would coming from an earlier op."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy: HostArray = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % 64)
    copy[...] = array
    return copy


def dequantized(inputs: Inputs, dtype: str) -> Inputs:
    """A linear workload for a peer, with its weights made wide beforehand."""
    layers = [unifops.fp8_dequantize(*layer, block=(BLOCK, BLOCK), dtype=dtype) for layer in inputs["layers"]]
    return {"x": inputs["x"].astype(layers[0].dtype), "layers": layers}


def on_framework(name: str, inputs: Inputs) -> dict[str, Any]:
    """A contender's own copy of the inputs."""
    framework = unifops.frameworks()[name]

    def copied(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [copied(each) for each in value]
        lacks_float8 = value.itemsize == 1 and value.dtype.name not in framework.dtypes
        return framework.from_numpy(aligned_copy(value.view(np.uint8) if lacks_float8 else value))

    return {key: copied(value) for key, value in inputs.items()}
