"""Forward plus backward in torch, beside what transformers trains with."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import unifops
from unifops_bench import ours, torch_peers, workloads
from unifops_bench.contenders import Contender, on_framework, require
from unifops_bench.workloads import Arrays, Training

Forward = Callable[[Arrays], Tensor]


class Step:
    """A `Run` that returns the gradient of the first input. Every float input gets one."""

    def __init__(self, forward: Forward, arrays: Arrays, cotangent: Tensor) -> None:
        self._forward: Callable[[], Tensor] = lambda: forward(arrays.copy())
        self._cotangent = cotangent
        self._leaves = [each.requires_grad_() for each in arrays.values() if each.is_floating_point()]

    def __call__(self) -> Tensor:
        return torch.autograd.grad(self._forward(), self._leaves, self._cotangent, allow_unused=True)[0]

    def saved_bytes(self) -> int:
        """What the forward pass keeps for the backward one, inputs included and each allocation counted once."""
        storages = {}

        def keep(tensor: Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda unused: self._cotangent):
            self._forward()
        return sum(each.nbytes() for each in storages.values())


def _cotangent(work: Training) -> Tensor:
    """Zero at padding, where peers have outputs."""
    values = workloads.normal(9, work.batch, work.time, *work.out_shape, dtype=work.dtype)
    values[~work.real] = 0
    cotangent: Tensor = on_framework("torch", {"cotangent": values})["cotangent"]
    return cotangent


def _ours(work: Training) -> Step:
    arrays = ours.arguments("torch", work)
    first = work.by_token[0]
    return Step(work.call, {first: arrays[first]} | arrays, _cotangent(work))


def _peer(work: Training, forward: Callable[[Any, Arrays], Tensor]) -> Step:
    return Step(partial(forward, work), on_framework("torch", work.arrays), _cotangent(work))


def _conv(work: workloads.ConvTraining, arrays: Arrays) -> Any:
    from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn

    return causal_conv1d_fn(arrays["x"].mT, arrays["weight"], None, "silu").mT


def _shifted_sum(x: Tensor, weight: Tensor) -> Tensor:
    stream = functional.pad(x, (0, 0, weight.shape[1] - 1, 0))
    terms = (tap * stream[:, at : at + x.shape[1]] for at, tap in enumerate(weight.T))
    return functional.silu(sum(terms, torch.zeros(())))


def _compiled_conv(work: Training) -> Step:
    compiled = torch.compile(_shifted_sum, dynamic=False, fullgraph=True)
    return _peer(work, lambda work, arrays: compiled(**arrays))


def _delta(work: workloads.DeltaTraining, arrays: Arrays) -> Any:
    from unifops_bench.transformers_peers import DELTA_RULES

    q, k, v, beta, log_decay = arrays.values()
    if work.gate == "channel":  # Kimi's has no groups of heads
        q, k = (each.repeat_interleave(work.heads // work.key_heads, dim=2) for each in (q, k))
    rule = DELTA_RULES.get(work.gate, DELTA_RULES["head"])[1]
    return rule(q, k, v, log_decay, beta, use_qk_l2norm_in_kernel=work.l2norm)[0]


def _sdpa(work: workloads.AttentionTraining) -> Step:
    require(not work.sinks, "has no sinks")
    mask = torch_peers.additive_mask(work) if work.needs_mask else None

    def attend(work: Any, arrays: Arrays) -> Tensor:
        q, (k, v) = arrays["q"].transpose(1, 2), (arrays[name][:, :, work.first_seen :] for name in ("keys", "values"))
        causal = work.time > 1 and mask is None
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True).transpose(1, 2)

    return _peer(work, attend)


def contenders(work: Training, libraries: Collection[str]) -> Iterator[Contender]:
    torch.set_num_threads(unifops.get_num_threads())
    torch.compiler.reset()
    yield Contender("unifops on torch", "torch", partial(_ours, work), ours=True)
    if isinstance(work, workloads.AttentionTraining):
        yield Contender("SDPA", "torch", partial(_sdpa, work))
        return
    if is_conv := isinstance(work, workloads.ConvTraining):
        yield Contender("torch.compile", "torch", partial(_compiled_conv, work))
    elif "fla" in libraries:
        from unifops_bench import fla_peers

        yield Contender(fla_peers.NAME, "torch", partial(_peer, work, fla_peers.delta))
    if "transformers" in libraries:
        import transformers

        transformers.logging.set_verbosity_error()  # it warns that its GPU kernels are missing
        yield Contender("transformers", "torch", partial(_peer, work, _conv if is_conv else _delta))
