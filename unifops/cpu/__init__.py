"""The "cpu" implementations, which serve every framework that has a host bridge.

The modules named after ops allocate results and launch. The kernels themselves are in `unifops.cpu.kernels`.
"""

from collections.abc import Callable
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


def _kernel(op: str, run: Callable[[Call, Any], Any]) -> Implementation:
    return Implementation(op, "cpu", run, _declines, serves=lambda framework: framework.host is not None)


IMPLEMENTATIONS = (
    _kernel("causal_conv1d", conv.causal_conv1d),
    _kernel("gated_delta", delta.gated_delta),
    _kernel("fp8_quantize", fp8.quantize),
    _kernel("fp8_dequantize", fp8.dequantize),
    _kernel("fp8_linear", fp8.linear),
    _kernel("fp8_fake_quantize", fp8.fake_quantize),
    _kernel("apply_rope", rope.apply_rope),
    _kernel("attention", attention.attention),
    _kernel("rope_attention", attention.rope_attention),
)
