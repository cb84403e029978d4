"""What an MLX user would run instead."""

from collections.abc import Callable, Iterator
from functools import partial

import mlx.core as mx
from mlx import nn

from unifops.plugin import Array
from unifops_bench.workloads import BLOCK, ROPE, Inputs, Run, dequantized, on_framework

_MOST_TOKENS = 64  # for a linear layer; MLX would take ten seconds over a thousand


def _conv(x: mx.array, weight: mx.array, state: mx.array) -> Array:
    return nn.silu(mx.conv1d(mx.concatenate([state, x], axis=1), weight[..., None], groups=len(weight)))


def _delta(q: mx.array, k: mx.array, v: mx.array, beta: mx.array, log_decay: mx.array, state: mx.array) -> Array:
    return mx.fast.gated_delta_update(q * q.shape[3] ** -0.5, k, v, mx.exp(log_decay), beta, state.mT)[0]


def _attention(q: mx.array, k: mx.array, v: mx.array, keys: mx.array, values: mx.array, held: mx.array) -> mx.array:
    past = keys.shape[2] - q.shape[1]
    rotate = partial(mx.fast.rope, dims=ROPE.dim, traditional=False, base=ROPE.base, scale=1.0, offset=past)
    keys[:, :, past:], values[:, :, past:] = rotate(k.swapaxes(1, 2)), v.swapaxes(1, 2)
    out = mx.fast.scaled_dot_product_attention(
        rotate(q.swapaxes(1, 2)), keys, values, scale=ROPE.dim**-0.5, mask="causal"
    )
    return out.swapaxes(1, 2)


def _dequantize(codes: mx.array, scales: mx.array) -> mx.array:
    return (mx.from_fp8(codes, mx.float32).reshape(len(codes), -1, BLOCK) * scales[..., None]).astype(mx.bfloat16)


def _quantize(x: mx.array) -> mx.array:
    blocks = x.astype(mx.float32).reshape(len(x), -1, BLOCK)
    return mx.to_fp8(blocks / (blocks.abs().max(-1, keepdims=True) / 448))


def _linear(x: mx.array, layers: list[mx.array]) -> mx.array:
    mx.eval(outputs := [x @ weight.T for weight in layers])
    return outputs[-1]


_PEERS: dict[str, Callable[..., mx.array]] = {
    each.__name__[1:]: each for each in (_conv, _delta, _attention, _dequantize, _quantize, _linear)
}


def peers(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    def build() -> Run:
        arrays = on_framework("mlx", dequantized(inputs, "bfloat16") if task == "linear" else inputs)

        def run() -> mx.array:
            mx.eval(out := _PEERS[task](**arrays))
            return out

        return run

    if task != "linear" or len(inputs["x"]) <= _MOST_TOKENS:
        yield "MLX's own ops", build
