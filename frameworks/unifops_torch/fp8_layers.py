"""Layers whose weights stay FP8. Their state dicts have a checkpoint's names."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

import unifops

Block = tuple[int | None, int | None]
Weight = tuple[Tensor, Tensor, Block]  # codes, scales and the block of a scale


class _Frozen(nn.Module):
    """Codes and scales are buffers, which follow the model to another device but never to another dtype."""

    def hold(self, name: str, codes: Tensor, scales: Tensor) -> None:
        self.register_buffer(name, codes)
        self.register_buffer(f"{name}_scale_inv", scales)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        frozen = list(self.buffers(recurse=False))

        def apply(tensor: Tensor) -> Tensor:
            if any(tensor is each for each in frozen) and (trial := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(trial.device)
            return fn(tensor)

        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        return self


class FP8Linear(_Frozen):
    def __init__(self, codes: Tensor, scales: Tensor, block: Block, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        (self.out_features, self.in_features), self.block = codes.shape, block
        self.hold("weight", codes, scales)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Any:
        held, bias = self._buffers, self._parameters["bias"]  # as attributes, each would take a microsecond
        return unifops.fp8_linear(input, held["weight"], held["weight_scale_inv"], bias, block=self.block)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, block={self.block}, bias={self.bias is not None}"


class FP8Experts(_Frozen, ABC):
    """Takes the place of transformers' experts, whose emptied module it keeps for the activation."""

    def __init__(self, original: nn.Module, order: Sequence[str]) -> None:
        """`order` names an expert's projections: those before the activation, and then the one after it."""
        super().__init__()
        self.original: Any = original
        *self.inner, self.outer = order

    @abstractmethod
    def project(self, expert: int, name: str, x: Tensor) -> Any: ...

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        # Sorted by expert, each one's tokens are a slice, and the steps between the products are taken once for all.
        choices, order = top_k_index.flatten().sort()
        experts, counts = (each.tolist() for each in torch.unique_consecutive(choices, return_counts=True))

        def project(name: str, x: Tensor) -> Tensor:
            shares = zip(experts, torch.split(x, counts), strict=True)
            return torch.cat([self.project(expert, name, share) for expert, share in shares])

        if not experts:
            return hidden_states
        original, x = self.original, hidden_states[order // top_k_index.shape[-1]]
        x = torch.cat([project(name, x) for name in self.inner], dim=-1)
        x = project(self.outer, original._apply_gate(x) if original.has_gate else original.act_fn(x))
        x = x[order.argsort()].reshape(*top_k_index.shape, -1) * top_k_weights[..., None]
        return x.sum(dim=1).to(hidden_states.dtype)


class SeparateExperts(FP8Experts):
    """Experts that were stored one by one. Stacking them would copy them, and misplace short blocks' scales."""

    def __init__(self, original: nn.Module, weights: Mapping[str, Sequence[Weight]]) -> None:
        super().__init__(original, [*weights])
        self._experts = [
            nn.ModuleDict({name: FP8Linear(*weight) for name, weight in zip(weights, expert, strict=True)})
            for expert in zip(*weights.values(), strict=True)
        ]
        for index, expert in enumerate(self._experts):
            self.add_module(str(index), expert)

    def project(self, expert: int, name: str, x: Tensor) -> Any:
        return self._experts[expert][name].forward(x)


class FusedExperts(FP8Experts):
    """Experts that were stored in 3-D tensors."""

    def __init__(self, original: nn.Module, weights: Mapping[str, Weight]) -> None:
        super().__init__(original, [*weights])
        self.blocks = {name: block for name, (_, _, block) in weights.items()}
        for name, (codes, scales, _) in weights.items():
            self.hold(name, codes, scales)

    def project(self, expert: int, name: str, x: Tensor) -> Any:
        codes, scales = getattr(self, name)[expert], getattr(self, f"{name}_scale_inv")[expert]
        return unifops.fp8_linear(x, codes, scales, block=self.blocks[name])
