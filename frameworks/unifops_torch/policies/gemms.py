"""A linear layer's three matrix products, each with its own roundings."""

from typing import Any

import torch
from torch import Tensor

import unifops
from unifops.policy import Section
from unifops_torch.fp8_layers import Block
from unifops_torch.host import PLAIN, transformed


class Rules:
    """What a policy asks of one layer, and how far each rounding moved its tensor the last time."""

    def __init__(self, section: Section) -> None:
        self.section, self.place, self.disabled = section.name, section.place, section.disabled
        self.roundings = section.roundings
        self.errors: dict[tuple[str, str], Tensor] = {}

    def round(self, gemm: str, tensor: str, matrix: Tensor) -> Tensor:
        how = self.roundings.get((gemm, tensor))
        if how is None:
            return matrix
        rounded: Tensor = unifops.fp8_fake_quantize(matrix, block=how.block, format=how.format, pow2=how.pow2)
        if _measurable(matrix):
            self.errors[gemm, tensor] = _relative_error(rounded.detach(), matrix.detach())
        return rounded

    def measure(self, gemm: str, tensor: str, matrix: Tensor) -> None:
        if _measurable(matrix):
            self.round(gemm, tensor, matrix)


def _measurable(matrix: Tensor) -> bool:
    """Not in a trace, and not a DTensor, whose norm would make one rank that prints wait for the others."""
    return not transformed() and type(matrix) in PLAIN and matrix.numel() > 0 and not matrix.is_meta


def _relative_error(rounded: Tensor, exact: Tensor) -> Tensor:
    """It stays a tensor, so that a device is not waited for."""
    wide = torch.promote_types(exact.dtype, torch.float32)
    error, size = (torch.linalg.vector_norm(each, dtype=wide) for each in (rounded - exact, exact))
    return torch.where(error == 0, error, error / size)


def linear(
    rules: Rules,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor | None = None,
    block: Block | None = None,
) -> Tensor:
    """`x @ weight.T + bias`. With `scales` and `block`, `weight` holds FP8 codes."""
    if x.is_nested:  # as nn.TransformerEncoder makes of a padded batch
        rows = x.unbind()
        joined = linear(rules, torch.cat(rows), weight, bias, scales, block)
        return torch.nested.as_nested_tensor(list(torch.split(joined, [len(row) for row in rows])))
    matrix = x.flatten(0, -2) if x.ndim > 1 else x[None]
    out: Tensor = _Gemms.apply(matrix, weight, bias, scales, block, rules)  # type: ignore[no-untyped-call]
    return out.reshape(*x.shape[:-1], out.shape[-1])


def widened(weight: Tensor, scales: Tensor | None, block: Any, dtype: torch.dtype) -> Any:
    return weight if scales is None else unifops.fp8_dequantize(weight, scales, block=block, dtype=dtype)


class _Gemms(torch.autograd.Function):
    """It keeps the operands as they came, since the backward products may round them otherwise, or not at all."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, block: Any, rules: Rules) -> Any:
        x = rules.round("fprop", "activation", x)
        if scales is not None and "fprop" not in rules.disabled and ("fprop", "weight") not in rules.roundings:
            out = unifops.fp8_linear(x, weight, scales, bias, block=block)
        else:
            weight = rules.round("fprop", "weight", widened(weight, scales, block, x.dtype))
            out = torch.mm(x, weight.mT) if bias is None else torch.addmm(bias.to(weight.dtype), x, weight.mT)
        rounded = rules.round("fprop", "output", out)
        return out if rounded is out else rounded.clone()  # a view could not be changed in place later

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, scales, ctx.block, ctx.rules = inputs
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if weight.requires_grad else None, weight, scales)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, scales), rules = ctx.saved_tensors, ctx.rules
        for_x = for_weight = None
        # Under autocast the gradient has the dtype of the forward product, and the saved operands may not.
        if ctx.needs_input_grad[0]:
            wide = rules.round("dgrad", "weight", widened(weight, scales, ctx.block, ctx.dtype))
            for_x = torch.mm(rules.round("dgrad", "gradient", gradient), wide.to(gradient.dtype))
            for_x = rules.round("dgrad", "dgrad", for_x.to(ctx.dtype))
        if ctx.needs_input_grad[1]:
            x = rules.round("wgrad", "activation", x)
            for_weight = torch.mm(rules.round("wgrad", "gradient", gradient).mT, x.to(gradient.dtype))
            for_weight = rules.round("wgrad", "wgrad", for_weight.to(weight.dtype))
        return for_x, for_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None, None, None, None
