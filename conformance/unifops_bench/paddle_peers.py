"""What a Paddle user would run instead. Its CPU kernels need float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

from unifops_bench.workloads import BLOCK, Inputs, Run, dequantized, on_framework, rope_table


def _conv(x: Tensor, weight: Tensor, state: Tensor) -> Tensor:
    stream = paddle.concat([state, x], axis=1)
    return functional.silu(sum(tap * stream[:, at : at + x.shape[1]] for at, tap in enumerate(weight.T.contiguous())))


def _delta(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor) -> Tensor:
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], axis=2)[..., None, :] for x in (q * q.shape[3] ** -0.5, k))
    decay, outputs = log_decay.exp()[..., None, None], []
    for t in range(v.shape[1]):
        state = state * decay[:, t]
        state = state + k[:, t].mT * (beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t] @ state))
        outputs.append(q[:, t] @ state)
    return paddle.stack(outputs, axis=1)


def _attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def rotated(x: Tensor) -> Tensor:
        a, b = x.astype("float32").chunk(2, axis=-1)
        return paddle.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    time = q.shape[1]
    keys[:, -time:], values[:, -time:] = rotated(k), v.astype("float32")
    return functional.scaled_dot_product_attention(rotated(q), keys, values, is_causal=time > 1, enable_gqa=True)


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.astype("float32").reshape([len(codes), -1, BLOCK]) * scales[..., None]).astype("bfloat16")


def _quantize(x: Tensor) -> Tensor:
    blocks = x.astype("float32").reshape([len(x), -1, BLOCK])
    return (blocks / (blocks.abs().max(-1, keepdim=True) / 448)).astype("float8_e4m3fn")


def _linear(x: Tensor, layers: list[Tensor]) -> Tensor:
    return [paddle.matmul(x, weight, transpose_y=True) for weight in layers][-1]


_PEERS: dict[str, Callable[..., Tensor]] = {
    each.__name__[1:]: each for each in (_conv, _delta, _attention, _dequantize, _quantize, _linear)
}


def _prepared(task: str, inputs: Inputs) -> dict[str, Any]:
    if task != "attention":
        return dict(dequantized(inputs, "float32") if task == "linear" else inputs)
    cos, sin = (each[-inputs["q"].shape[1] :, None] for each in rope_table(inputs["keys"].shape[2]))
    cache = {name: inputs[name].swapaxes(1, 2).astype("float32") for name in ("keys", "values")}
    return {**{name: inputs[name] for name in "qkv"}, **cache, "cos": cos, "sin": sin}


def peers(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    paddle.base.core.set_num_threads(threads)
    yield "Paddle's own ops", lambda: partial(_PEERS[task], **on_framework("paddle", _prepared(task, inputs)))
