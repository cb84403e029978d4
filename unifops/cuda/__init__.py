"""The "triton" implementations, which serve every framework that has a Triton bridge.

The modules named after ops allocate results, choose tiles and launch. The kernels themselves are in
`unifops.cuda.kernels`, which alone imports triton, and is loaded by the first launch.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from unifops.cuda import attention, conv, delta, fp8, linear, norm, rope
from unifops.cuda.launch import gpu, interpreting, recording
from unifops.plugin import Backward, Call, Framework, Implementation

_INSTALLED = find_spec("triton") is not None


def _unavailable(device: str) -> str | None:
    if not _INSTALLED:
        return "triton is not installed"
    if device == "cpu" and not interpreting():
        return "runs on cuda, and on cpu only with TRITON_INTERPRET=1"
    if device not in ("cuda", "cpu") and recording.get() is None:
        return f"runs on cuda, not {device}"
    return None


def _declines(call: Call) -> str | None:
    if reason := _unavailable(call.device):
        return reason
    if call.traced:
        return "needs the values in memory, and these are traced"
    if call.dtype == "float64":
        return "sums in float32, and the input is float64"
    if gpu(call).capability < 80:
        return "needs compute capability 8.0 or later"
    return call.framework.declines_backward(call) if call.needs_grad else None


def _serves(framework: Framework) -> bool:
    return framework.triton is not None


def _held_back(call: Call, arguments: Any) -> str:
    return 'has not yet passed conformance on a real GPU, so it runs only under use("triton")'


def _kernel(
    op: str,
    run: Callable[[Call, Any], Any],
    *,
    backward: Backward | None = lambda *_: {},  # leaves every gradient to the reference
    declines: Callable[[Call, Any], str | None] = lambda call, arguments: None,
) -> Implementation:
    def declined(call: Call, arguments: Any) -> str | None:
        return _declines(call) or declines(call, arguments)

    return Implementation(
        op,
        "triton",
        run,
        declined,
        _serves,
        priority=-10,
        held_back=_held_back,
        backward=backward,
        unavailable=_unavailable,
    )


IMPLEMENTATIONS = (
    _kernel("causal_conv1d", conv.causal_conv1d, backward=conv.backward),
    _kernel("gated_delta", delta.gated_delta, backward=delta.backward, declines=delta.declines),
    _kernel("fp8_quantize", fp8.quantize, backward=None),  # codes and scales have no gradient
    _kernel("fp8_dequantize", fp8.dequantize),
    _kernel("fp8_linear", linear.fp8_linear),
    _kernel("fp8_fake_quantize", fp8.fake_quantize, backward=fp8.straight_through),
    _kernel("apply_rope", rope.apply_rope, backward=rope.turned_back),
    _kernel("attention", attention.attention),
    _kernel("rope_attention", attention.rope_attention),
    _kernel("linear", linear.linear),
    _kernel("rms_norm", norm.rms_norm),
)
