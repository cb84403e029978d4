"""Gives every process the same backward pass, whatever its shard holds.

An op need not touch an argument of which it has no use, as in a shard with no rows. That process would then get no
gradient, and stay out of the collective in which the others wait for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Ties:
    """Whenever a tensor that left gets a gradient, so does each one that entered: zeros, if no other."""

    def __init__(self) -> None:
        self._knots: list[Tensor] = []

    def enter(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not (tensors and torch.is_grad_enabled()):
            return tensors
        knot, *tied = _Entry.apply(*tensors)  # type: ignore[no-untyped-call]
        self._knots.append(knot)
        return list(tied)

    def leave(self, tensor: Tensor, copies: int = 1) -> Any:
        """If several processes computed `copies` of it alike, each takes a share of its gradient."""
        if not (self._knots and tensor.is_floating_point()):
            return tensor
        return _Exit.apply(tensor, copies, *self._knots)  # type: ignore[no-untyped-call]


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors[0].new_empty(0), *(each.view_as(each) for each in tensors)

    @staticmethod
    def backward(ctx: Any, knot: Tensor, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients  # torch fills in the missing ones


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, copies: int, *knots: Tensor) -> Tensor:
        ctx.copies, ctx.knots = copies, len(knots)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient if ctx.copies == 1 else gradient / ctx.copies, None, *[None] * ctx.knots
