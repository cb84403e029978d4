"""What a torch user would run instead: SDPA, `linear`, or plain code under `torch.compile`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from unifops_bench.workloads import BLOCK, Inputs, Run, dequantized, on_framework, rope_table


def _compiled(function: Callable[..., Tensor], *tensors: Tensor) -> Run:
    return partial(torch.compile(function, dynamic=False), *tensors)


def _conv(x: Tensor, weight: Tensor, state: Tensor) -> Run:
    def step(x: Tensor, taps: Tensor, state: Tensor) -> Tensor:
        time, stream = x.shape[1], torch.cat((state, x), dim=1)
        state.copy_(stream[:, time:])
        return functional.silu(sum((tap * stream[:, at : at + time] for at, tap in enumerate(taps)), torch.zeros(())))

    return _compiled(step, x, weight.T.contiguous(), state)


def _attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, held: Tensor) -> Run:
    _, time, _, dim = q.shape
    cos, sin = (torch.from_numpy(each[-time:]).to(q.dtype) for each in rope_table(keys.shape[2]))
    q, k, v = (each.transpose(1, 2).contiguous() for each in (q, k, v))

    def rotated(x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), dim=-1)

    def run() -> Tensor:
        keys[:, :, -time:], values[:, :, -time:] = rotated(k), v
        if time == 1:  # a group's heads as rows, so that each key is read once
            return functional.scaled_dot_product_attention(rotated(q).view(1, keys.shape[1], -1, dim), keys, values)
        out = functional.scaled_dot_product_attention(rotated(q), keys, values, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return run


def _dequantize(codes: Tensor, scales: Tensor) -> Run:
    def step(codes: Tensor, scales: Tensor) -> Tensor:
        return (codes.float().view(len(codes), -1, BLOCK) * scales[..., None]).bfloat16()

    return _compiled(step, codes, scales)


def _quantize(x: Tensor) -> Run:
    def step(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.float().view(len(x), -1, BLOCK)
        scales = blocks.abs().amax(-1, keepdim=True) / 448
        return (blocks / scales).to(torch.float8_e4m3fn), scales

    compiled = torch.compile(step, dynamic=False)
    return lambda: compiled(x)[0]


def _linear(x: Tensor, layers: list[Tensor]) -> Run:
    return lambda: [functional.linear(x, weight) for weight in layers][-1]


_PEERS: dict[str, dict[str, Callable[..., Run]]] = {
    "conv": {"torch.compile": _conv},
    "attention": {"SDPA": _attention},
    "dequantize": {"torch.compile": _dequantize},
    "quantize": {"torch.compile": _quantize},
    "linear": {"bfloat16 linear": _linear, "float32 linear": _linear},
}


def peers(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    torch.set_num_threads(threads)
    for name, build in _PEERS.get(task, {}).items():
        given = dequantized(inputs, name.split()[0]) if task == "linear" else inputs
        yield name, partial(build, **on_framework("torch", given))
