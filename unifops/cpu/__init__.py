"""The "cpu" implementations, which serve every framework that has a host bridge.

The modules named after ops allocate results and launch. The kernels themselves are in `unifops.cpu.kernels`.
"""

from typing import Any

from unifops.cpu import attention, conv, delta, fp8, rope
from unifops.plugin import Call, Implementation


def _declines(call: Call, arguments: Any) -> str | None:
    if call.device != "cpu":
        return f"runs on cpu, not {call.device}"
    if call.needs_grad:
        return "has no backward pass"
    if call.traced:
        return "needs the values in memory, and these are traced"
    if call.dtype == "float64":
        return "sums in float32, and the input is float64"
    return None


IMPLEMENTATIONS = tuple(
    Implementation(op, "cpu", run, _declines, serves=lambda framework: framework.host is not None)
    for op, run in {
        "causal_conv1d": conv.causal_conv1d,
        "gated_delta": delta.gated_delta,
        "fp8_quantize": fp8.quantize,
        "fp8_dequantize": fp8.dequantize,
        "fp8_linear": fp8.linear,
        "fp8_fake_quantize": fp8.fake_quantize,
        "apply_rope": rope.apply_rope,
        "attention": attention.attention,
        "rope_attention": attention.rope_attention,
    }.items()
)
