"""unifops as a contender: the public call, with its checks and its output allocation. States are donated."""

from collections.abc import Callable
from typing import Any

import unifops
from unifops.plugin import Array
from unifops_bench.workloads import BLOCK, ROPE, Run

Step = Callable[..., tuple[Array, dict[str, Array]]]
"""Takes a workload's arrays, and returns the output and the arrays that the next call gets in their place."""


def conv(x: Array, weight: Array, state: Array) -> tuple[Array, dict[str, Array]]:
    out, state = unifops.causal_conv1d(x, weight, state=state, activation="silu", donate=True)
    return out, {"state": state}


def delta(q: Array, k: Array, v: Array, beta: Array, log_decay: Array, state: Array) -> tuple[Array, dict[str, Array]]:
    out, state = unifops.gated_delta(q, k, v, beta=beta, log_decay=log_decay, state=state, donate=True)
    return out, {"state": state}


def attention(q: Array, k: Array, v: Array, keys: Array, values: Array, held: Array) -> tuple[Array, dict[str, Array]]:
    out, cache = unifops.rope_attention(
        q, k, v, ROPE, cache=unifops.KVCache(keys, values, held), grow=False, donate=True
    )
    return out, {"keys": cache.keys, "values": cache.values}


def dequantize(codes: Array, scales: Array) -> tuple[Array, dict[str, Array]]:
    return unifops.fp8_dequantize(codes, scales, block=(1, BLOCK), format="e4m3", dtype="bfloat16"), {}


def quantize(x: Array) -> tuple[Array, dict[str, Array]]:
    return unifops.fp8_quantize(x, block=(1, BLOCK))[0], {}


def linear(x: Array, layers: list[tuple[Array, Array]]) -> tuple[Array, dict[str, Array]]:
    return [unifops.fp8_linear(x, *layer, block=(BLOCK, BLOCK), format="e4m3") for layer in layers][-1], {}


STEPS: dict[str, Step] = {each.__name__: each for each in (conv, delta, attention, dequantize, quantize, linear)}


def repeated(step: Step, arrays: dict[str, Any]) -> Run:
    def run() -> Array:
        out, carried = step(**arrays)
        arrays.update(carried)
        return out

    return run
