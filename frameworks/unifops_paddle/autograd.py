"""A kernel's backward pass, as a node of Paddle's graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from unifops.plugin import Derivative


class Kernel(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, derivative: Derivative, *arrays: Tensor) -> tuple[Tensor, ...]:
        ctx.derivative, ctx.versions = derivative, [each.inplace_version for each in arrays]
        ctx.wanted = [at for at, each in enumerate(arrays) if not each.stop_gradient]
        ctx.save_for_backward(*arrays)
        ctx.set_materialize_grads(False)
        return derivative.forward(arrays)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        arrays = ctx.saved_tensor()
        # Paddle checks this for its own ops, but not for a PyLayer.
        if any(each.inplace_version > version for each, version in zip(arrays, ctx.versions, strict=True)):
            raise RuntimeError("unifops: a tensor that the backward pass needs has been modified in place")
        with paddle.no_grad():
            found = ctx.derivative.backward(arrays, cotangents, ctx.wanted)
        if lacking := [at for at in ctx.wanted if at not in found]:
            found |= zip(lacking, _from_reference(ctx.derivative, arrays, cotangents, lacking), strict=True)
        if paddle.is_grad_enabled():
            sources = (each for each in (*arrays, *cotangents) if each is not None)
            found = dict(zip(found, _Final.apply(found, *sources), strict=True))
        return tuple(map(found.get, range(len(arrays))))


class _Final(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Gradients that refuse to be differentiated, instead of passing for constants."""

    @staticmethod
    def forward(ctx: Any, gradients: Mapping[int, Tensor], *sources: Tensor) -> list[Tensor]:
        return [each.detach() for each in gradients.values()]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise NotImplementedError('unifops: kernels have no second derivative in Paddle; try unifops.use("reference")')


@paddle.enable_grad()  # type: ignore[untyped-decorator]
def _from_reference(
    derivative: Derivative, arrays: Sequence[Tensor], cotangents: Sequence[Tensor | None], wanted: Sequence[int]
) -> Sequence[Tensor]:
    """Not by `paddle.grad`, which alone can build a graph, but crashes inside another."""
    arrays = [each.detach() for each in arrays]
    for at in wanted:
        arrays[at].stop_gradient = False
    pairs = zip(derivative.reference(arrays), cotangents, strict=True)
    if used := [(out, given.detach()) for out, given in pairs if given is not None and not out.stop_gradient]:
        paddle.autograd.backward(*zip(*used, strict=True))
    return [paddle.zeros_like(arrays[at]) if arrays[at].grad is None else arrays[at].grad for at in wanted]
