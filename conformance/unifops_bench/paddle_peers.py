"""What a Paddle user would run instead. Its CPU arithmetic needs float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

import unifops
from unifops_bench import workloads
from unifops_bench.contenders import (
    Contender,
    Run,
    Settings,
    fp8_step,
    on_framework,
    require,
    require_room_for_scores,
    tiles,
)
from unifops_bench.suites import Row
from unifops_bench.workloads import FLOAT8, Arrays, Attending, Matrix, Rotated

_MOST_STEPS = 4096


def _widened(**arrays: Any) -> Arrays:
    return on_framework("paddle", {name: each.astype(np.float32) for name, each in arrays.items()})


def _conv(work: workloads.Conv) -> Run:
    x, taps, state = _widened(**work.arrays | {"weight": work.arrays["weight"].T}).values()

    def run() -> Tensor:
        stream = paddle.concat([state, x], axis=1)
        return functional.silu(sum(tap * stream[:, at : at + work.time] for at, tap in enumerate(taps)))

    return run


def _delta(work: workloads.Delta) -> Run:
    require(work.time <= _MOST_STEPS, "would take many seconds a call")

    def run(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor) -> Tensor:
        q, k = (functional.normalize(x, axis=-1) if work.l2norm else x for x in (q, k))
        q, k = (x.repeat_interleave(work.heads // work.key_heads, axis=2)[..., None, :] for x in (q, k))
        decay, outputs = log_decay.exp().reshape([*beta.shape, -1, 1]), []
        for t in range(work.time):
            state = state * decay[:, t]
            state = state + k[:, t].mT * (beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t] @ state))
            outputs.append(q[:, t] @ state)
        return paddle.stack(outputs, axis=1) * work.key_dim**-0.5

    return partial(run, **_widened(**work.arrays))


def _rotation(work: Rotated) -> Callable[[Tensor], Tensor]:
    cos, sin = (paddle.to_tensor(each[:, None].astype(np.float32)) for each in work.table(work.past))
    pairs = work.rope.dim // 2

    def rotated(x: Tensor) -> Tensor:
        a, b, *rest = x.split([pairs, pairs, -1] if 2 * pairs < work.key_dim else 2, axis=-1)
        return paddle.concat([a * cos - b * sin, b * cos + a * sin, *rest], axis=-1)

    return rotated


def _apply_rope(work: workloads.ApplyRope) -> Run:
    return partial(_rotation(work), **_widened(x=work.arrays["x"]))


def _attention(work: Attending) -> Run:
    require(not work.sinks, "has no sinks")
    require_room_for_scores(work, work.batch * work.heads)
    cache = {name: work.arrays[name][:, :, work.first_seen :].swapaxes(1, 2) for name in ("keys", "values")}
    given, rotated = _widened(**work.arrays | cache), _rotation(work) if isinstance(work, Rotated) else None
    keys, values = given["keys"], given["values"]
    mask = _widened(mask=np.where(work.visible(), 0, -np.inf)[None, None])["mask"] if work.needs_mask else None
    causal = work.time > 1 and mask is None

    def run() -> Tensor:
        q = given["q"]
        if rotated:
            q, keys[:, -work.time :], values[:, -work.time :] = rotated(q), rotated(given["k"]), given["v"]
        return functional.scaled_dot_product_attention(q, keys, values, mask, is_causal=causal, enable_gqa=True)

    return run


def _fp8(work: Matrix) -> Run:
    shape, given = tiles(work), on_framework("paddle", work.arrays)

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.astype("float32").reshape(shape)
        scales = blocks.abs().max((1, 3)) / work.largest
        scales = 2 ** scales.log2().ceil() if work.pow2 else scales
        return (blocks / scales[:, None, :, None]).astype(FLOAT8[work.format]), scales

    def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.astype("float32").reshape(shape) * scales[:, None, :, None]).astype(work.dtype)

    return partial(fp8_step(work, quantize, dequantize), **given)


def _linear(work: workloads.Linear) -> Run:
    return partial(paddle.matmul, *_widened(**work.dequantized("float32")).values(), transpose_y=True)


_IN_FLOAT32: dict[str, Callable[[Any], Run]] = {
    "conv": _conv,
    "delta": _delta,
    "apply_rope": _apply_rope,
    "attention": _attention,
    "rope_attention": _attention,
    "fp8_linear": _linear,
}


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    paddle.base.core.set_num_threads(unifops.get_num_threads())
    work = row.workload
    label = ", float32" if work.op in _IN_FLOAT32 and work.dtype != "float32" else ""
    yield Contender(f"Paddle's own ops{label}", "paddle", partial(_IN_FLOAT32.get(work.op, _fp8), work))
