"""The "cpu" implementations, which serve every framework that has a host bridge.

The modules named after ops allocate results and launch. The kernels themselves are in `unifops.cpu.kernels`.
"""

from collections.abc import Callable
from typing import Any

from unifops.cpu import attention, backward, conv, delta, fp8, norm, rope
from unifops.cpu.memory import bridge
from unifops.plugin import Backward, Call, Framework, Implementation

_BACKWARD: dict[str, Backward] = {
    "causal_conv1d": backward.causal_conv1d,
    "gated_delta": backward.gated_delta,
    "fp8_linear": backward.fp8_linear,
    "fp8_fake_quantize": backward.fake_quantize,
    "apply_rope": backward.apply_rope,
    "attention": backward.attention,
    "rope_attention": backward.rope_attention,
    "linear": backward.linear,
    "rms_norm": backward.rms_norm,
}


def _declines(call: Call, arguments: Any) -> str | None:
    if call.device != "cpu":
        return f"runs on cpu, not {call.device}"
    if call.needs_grad and call.op not in _BACKWARD:
        return "has no backward pass"
    if call.needs_grad and (reason := call.framework.declines_backward(call)):
        return reason
    if call.traced and not bridge(call).defers(call):
        return "needs the values in memory, and these are traced"
    if call.dtype == "float64":
        return "sums in float32, and the input is float64"
    if call.op == "rope_attention" and arguments.past.may_overflow and not call.traced:
        fits = (arguments.past.lengths + arguments.tokens.counts() <= arguments.past.capacity).all()
        return None if fits else "needs the tokens to fit the cache"
    return None


def _serves(framework: Framework) -> bool:
    return framework.host is not None


def _held_back(call: Call, arguments: Any) -> str | None:
    return bridge(call).held_back(call, arguments)


def _kernel(op: str, launch: Callable[[Call, Any], Any]) -> Implementation:
    def run(call: Call, arguments: Any) -> Any:
        return bridge(call).defer(call, arguments) if call.traced else launch(call, arguments)

    return Implementation(
        op, "cpu", run, _declines, _serves, held_back=_held_back, reproducible=True, backward=_BACKWARD.get(op)
    )


IMPLEMENTATIONS = (
    _kernel("causal_conv1d", conv.causal_conv1d),
    _kernel("gated_delta", delta.gated_delta),
    _kernel("fp8_quantize", fp8.quantize),
    _kernel("fp8_dequantize", fp8.dequantize),
    _kernel("fp8_linear", fp8.fp8_linear),
    _kernel("fp8_fake_quantize", fp8.fake_quantize),
    _kernel("apply_rope", rope.apply_rope),
    _kernel("attention", attention.attention),
    _kernel("rope_attention", attention.rope_attention),
    _kernel("linear", fp8.linear),
    _kernel("rms_norm", norm.rms_norm),
)
