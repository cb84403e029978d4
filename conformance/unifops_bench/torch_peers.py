"""What a torch user would run instead: SDPA, `linear`, or plain code under `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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

_FEW_TOKENS = 16


def _compiled(function: Callable[..., Any], arrays: Arrays) -> Run:
    return partial(torch.compile(function, dynamic=False, fullgraph=True), *on_framework("torch", arrays).values())


def _conv(work: workloads.Conv) -> Run:
    def step(x: Tensor, taps: Tensor, state: Tensor) -> Tensor:
        time, stream = x.shape[1], torch.cat((state, x), dim=1)
        state.copy_(stream[:, time:])
        return functional.silu(sum((tap * stream[:, at : at + time] for at, tap in enumerate(taps)), torch.zeros(())))

    return _compiled(step, work.arrays | {"weight": work.arrays["weight"].T})


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    a, b, rest = torch.split(x, [pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)


def _apply_rope(work: workloads.ApplyRope) -> Run:
    cos, sin = work.table(work.past)
    return _compiled(_rotated, {"x": work.arrays["x"], "cos": cos[:, None], "sin": sin[:, None]})


def cached_attention(
    work: Attending, rotate: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], attend: Callable[..., Tensor]
) -> Run:
    """With heads first, and a cache that is written in place."""
    arrays = {name: each.swapaxes(1, 2) if name in work.by_token else each for name, each in work.arrays.items()}
    given = on_framework("torch", arrays)
    keys, values = (given[name][:, :, work.first_seen :] for name in ("keys", "values"))
    if not isinstance(work, Rotated):
        return partial(attend, given["q"], keys, values)
    new_keys, new_values = keys[:, :, -work.time :], values[:, :, -work.time :]

    def run() -> Tensor:
        q, k = rotate(given["q"], given["k"])
        new_keys.copy_(k)
        new_values.copy_(given["v"])
        return attend(q, keys, values)

    return run


def angles(work: Attending | Rotated) -> list[Tensor]:
    """The cos and sin of the new tokens, if they are to be rotated."""
    table = work.table(work.past) if isinstance(work, Rotated) else ()
    return list(on_framework("torch", dict(zip(("cos", "sin"), table, strict=False))).values())


def additive_mask(work: Attending) -> Tensor:
    require_room_for_scores(work, 1)
    return torch.where(on_framework("torch", {"seen": work.visible()})["seen"], 0, -torch.inf).to(
        getattr(torch, work.dtype)
    )


def _sdpa(work: Attending) -> Run:
    require(not work.sinks, "has no sinks")
    if work.out_dim != work.key_dim:  # which only its unfused path takes
        require_room_for_scores(work, work.batch * work.heads)
    table, mask = angles(work), additive_mask(work) if work.needs_mask else None
    causal = work.time > 1 and mask is None
    folded = work.time <= _FEW_TOKENS and not causal  # a group's heads as rows, so that each key is read once
    if folded and mask is not None:
        mask = mask.repeat(work.heads // work.key_heads, 1)

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        rows = q.view(work.batch, work.key_heads, -1, work.key_dim) if folded else q
        out = functional.scaled_dot_product_attention(rows, keys, values, mask, is_causal=causal, enable_gqa=True)
        return out.reshape(work.batch, work.heads, work.time, -1).transpose(1, 2)

    return cached_attention(work, lambda q, k: (_rotated(q, *table), _rotated(k, *table)), attend)


def _fp8(work: Matrix) -> Run:
    shape, largest, pow2 = tiles(work), work.largest, work.pow2
    float8, dtype = getattr(torch, FLOAT8[work.format]), getattr(torch, work.dtype)

    def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().view(shape)
        scales = blocks.abs().amax((1, 3)) / largest
        scales = scales.log2().ceil().exp2() if pow2 else scales
        return (blocks / scales[:, None, :, None]).to(float8), scales

    def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.float().view(shape) * scales[:, None, :, None]).to(dtype)

    if work.op != "fp8_quantize":
        return _compiled(fp8_step(work, quantize, dequantize), work.arrays)
    run = _compiled(quantize, work.arrays)  # whole, or the compiler would not store the scales
    return lambda: run()[0]


def _linear(work: workloads.Linear, dtype: str) -> Run:
    return partial(functional.linear, *on_framework("torch", work.dequantized(dtype)).values())


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    torch.set_num_threads(unifops.get_num_threads())
    torch.compiler.reset()  # or it would give up compiling after a few shapes
    match work := row.workload:
        case workloads.Conv():
            yield Contender("torch.compile", "torch", partial(_conv, work))
        case workloads.ApplyRope():
            yield Contender("torch.compile", "torch", partial(_apply_rope, work))
        case Attending():
            yield Contender("SDPA", "torch", partial(_sdpa, work))
        case workloads.Linear():
            for dtype in dict.fromkeys((work.dtype, "float32")):
                yield Contender(f"torch linear, {dtype}", "torch", partial(_linear, work, dtype))
        case Matrix():
            yield Contender("torch.compile", "torch", partial(_fp8, work))
