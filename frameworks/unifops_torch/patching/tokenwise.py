"""Layers that treat each token alone, and that torch runs slowly on a CPU."""

import platform
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import unifops
from unifops_torch.patching.layer import Layer, reach_kernels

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


class Linear(Layer):
    def forward(self, input: Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if input.dtype == weight.dtype and weight.dtype in _MULTIPLIES and reach_kernels(input, weight):
            # A graph is specialised for a size of 1 anyway. Any other comparison would cost one more graph.
            compiling = torch.compiler.is_compiling()
            few = 1 in input.shape[-2:-1] if compiling else input.numel() <= _FEW_TOKENS * self.in_features
            if not _MULTIPLIES[weight.dtype] or (few and not self.needs_grad(input)):
                return unifops.linear(input, weight, bias)
        return functional.linear(input, weight, bias)


class Norm(Layer):
    offset: ClassVar = 0.0

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        weight, eps = self.weight, vars(self).get("eps", vars(self).get("variance_epsilon", 0.0))
        plain = eps and not kwargs and reach_kernels(*inputs, weight) and vars(self).get("activation", "silu") == "silu"
        plain = plain and not torch.compiler.is_compiling()  # the compiler fuses a norm with its neighbours
        if not plain or inputs[0].dtype != weight.dtype or weight.dtype == torch.float64:
            return self.stock.forward(self, *inputs, **kwargs)
        gate = inputs[1] if inputs[1:] else None
        return unifops.rms_norm(inputs[0], weight, gate=gate, offset=self.offset, eps=eps)


class CentredNorm(Norm):
    offset = 1.0
