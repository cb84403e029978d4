"""Layers that treat each token alone, and that torch runs slowly on a CPU."""

import platform
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import unifops
from unifops_torch.host import transformed
from unifops_torch.patching.layer import Layer, in_memory

_MKLDNN = torch._C._has_mkldnn
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_MULTIPLIES = {
    torch.float32: True,
    # oneDNN also claims bfloat16 where it would emulate it on AVX-512.
    torch.bfloat16: _MKLDNN
    and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    and (not _X86 or torch.cpu._is_avx512_bf16_supported()),
    torch.float16: _MKLDNN and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}
"""Whether torch has the processor's own instructions for each dtype."""
_FEW_TOKENS = 16  # up to here memory is the limit, which torch falls well short of
_BLOCK = 1 << 18  # elements per thread whose float32 temporaries stay in its cache


class _Product(torch.autograd.Function):
    """Unlike widening under autograd, this keeps no float32 copy of the weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.save_for_backward(x, weight)
        return unifops.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        x, flat = x.reshape(-1, x.shape[-1]), gradient.reshape(-1, gradient.shape[-1])
        return (
            _differentiable(gradient, weight.mT, None) if for_x else None,
            _differentiable(flat.mT, x.mT, None) if for_weight else None,
            flat.sum(0) if for_bias else None,
        )


_differentiable: Any = _Product.apply


class Linear(Layer):
    def forward(self, input: Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if input.dtype == weight.dtype and weight.dtype in _MULTIPLIES and in_memory(input, weight):
            native = _MULTIPLIES[weight.dtype]
            if not self.needs_grad(input):
                if not native or input.numel() <= _FEW_TOKENS * self.in_features:
                    return unifops.linear(input, weight, bias)
            elif not native:
                return _differentiable(input, weight, bias)
        return functional.linear(input, weight, bias)


class Norm(Layer):
    """Runs the model's own code on a few rows at a time, so that its many temporaries never leave the cache."""

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if kwargs or transformed() or inputs[0].numel() <= _BLOCK or not in_memory(*inputs) or self.needs_grad(*inputs):
            return self.stock.forward(self, *inputs, **kwargs)
        shape = inputs[0].shape
        rows = max(1, _BLOCK * torch.get_num_threads() // shape[-1])
        blocks = zip(*(each.reshape(-1, shape[-1]).split(rows) for each in inputs), strict=True)
        return torch.cat([self.stock.forward(self, *block) for block in blocks]).view(shape)
