"""What an MLX user would run instead."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
from mlx import nn

from unifops_bench import workloads
from unifops_bench.contenders import Contender, Run, Settings, fp8_step, on_framework, require, tiles
from unifops_bench.suites import Row
from unifops_bench.workloads import ROPE_BASE, Attending, Matrix, Rotated, Workload

_MOST_FLOPS = 2e10  # it does a few billion a second on a CPU


def _conv(work: workloads.Conv) -> Run:
    x, weight, state = on_framework("mlx", work.arrays).values()
    return lambda: nn.silu(mx.conv1d(mx.concatenate([state, x], axis=1), weight[..., None], groups=work.channels))


def _delta(work: workloads.Delta) -> Run:
    q, k, v, beta, log_decay, state = on_framework("mlx", work.arrays | {"state": work.arrays["state"].mT}).values()

    def unit(x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, None, 1e-6 / work.key_dim) * work.key_dim**-0.5 if work.l2norm else x

    return lambda: mx.fast.gated_delta_update(unit(q) * work.key_dim**-0.5, unit(k), v, log_decay.exp(), beta, state)[0]


def _rotated(work: Rotated, x: mx.array) -> mx.array:
    return mx.fast.rope(x, work.rope.dim, traditional=False, base=ROPE_BASE, scale=1.0, offset=work.past)


def _apply_rope(work: workloads.ApplyRope) -> Run:
    (x,) = on_framework("mlx", {"x": work.arrays["x"].swapaxes(1, 2)}).values()
    return lambda: _rotated(work, x).swapaxes(1, 2)


def _attention(work: Attending) -> Run:
    arrays = {name: work.arrays[name].swapaxes(1, 2) for name in work.by_token}
    arrays |= {name: work.arrays[name][:, :, work.first_seen :] for name in ("keys", "values")}
    given = on_framework("mlx", work.arrays | arrays)
    keys, values = given["keys"], given["values"]
    options = {"scale": work.key_dim**-0.5, "window_size": work.window or -1, "sinks": given.get("sinks")}

    def run() -> mx.array:
        q = given["q"]
        if isinstance(work, Rotated):
            q, keys[:, :, -work.time :] = _rotated(work, q), _rotated(work, given["k"])
            values[:, :, -work.time :] = given["v"]
        return mx.fast.scaled_dot_product_attention(q, keys, values, mask="causal", **options).swapaxes(1, 2)

    return run


def _fp8(work: Matrix) -> Run:
    require(work.format == "e4m3", "has e4m3 only")
    shape, given = tiles(work), on_framework("mlx", work.arrays)

    def quantize(x: mx.array) -> tuple[mx.array, mx.array]:
        blocks = x.astype(mx.float32).reshape(shape)
        scales = blocks.abs().max((1, 3)) / work.largest
        scales = 2 ** mx.ceil(scales.log2()) if work.pow2 else scales
        return mx.to_fp8(blocks / scales[:, None, :, None]), scales

    def dequantize(codes: mx.array, scales: mx.array) -> mx.array:
        wide = mx.from_fp8(codes, mx.float32).reshape(shape)
        return (wide * scales[:, None, :, None]).astype(getattr(mx, work.dtype))

    return partial(fp8_step(work, quantize, dequantize), **given)


def _linear(work: workloads.Linear) -> Run:
    x, weight = on_framework("mlx", work.dequantized(work.dtype)).values()
    return lambda: x @ weight.T


_PEERS: dict[str, Callable[[Any], Run]] = {
    "conv": _conv,
    "delta": _delta,
    "apply_rope": _apply_rope,
    "attention": _attention,
    "rope_attention": _attention,
    "fp8_linear": _linear,
}


def _evaluated(work: Workload) -> Run:
    require(work.flops() < _MOST_FLOPS, "would take many seconds a call")
    lazy = _PEERS.get(work.op, _fp8)(work)

    def run() -> Any:
        mx.eval(out := lazy())
        return out

    return run


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    yield Contender("MLX's own ops", "mlx", partial(_evaluated, row.workload))
