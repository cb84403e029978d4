"""unifops as a contender: the public call, with its checks and its output allocation. States are donated."""

from collections.abc import Callable

import unifops
from unifops.plugin import Array
from unifops_bench.workloads import BLOCK, ROPE, Run


def conv(x: Array, weight: Array, state: Array) -> Run:
    return lambda: unifops.causal_conv1d(x, weight, state=state, activation="silu", donate=True)[0]


def delta(q: Array, k: Array, v: Array, beta: Array, log_decay: Array, state: Array) -> Run:
    return lambda: unifops.gated_delta(q, k, v, beta=beta, log_decay=log_decay, state=state, donate=True)[0]


def attention(q: Array, k: Array, v: Array, keys: Array, values: Array) -> Run:
    cache = unifops.rope_attention(q, k, v, ROPE)[1]  # for lengths in the framework's own type, as a caller's would be
    cache = unifops.KVCache(keys, values, keys.shape[2] - cache.lengths)
    return lambda: unifops.rope_attention(q, k, v, ROPE, cache=cache, donate=True)[0]


def dequantize(codes: Array, scales: Array) -> Run:
    return lambda: unifops.fp8_dequantize(codes, scales, block=(1, BLOCK), dtype="bfloat16")


def quantize(x: Array) -> Run:
    return lambda: unifops.fp8_quantize(x, block=(1, BLOCK))[0]


def linear(x: Array, codes: Array, scales: Array) -> Run:
    layers = list(zip(codes, scales, strict=True))
    return lambda: [unifops.fp8_linear(x, *layer, block=(BLOCK, BLOCK)) for layer in layers][-1]


TASKS: dict[str, Callable[..., Run]] = {
    each.__name__: each for each in (conv, delta, attention, dequantize, quantize, linear)
}
