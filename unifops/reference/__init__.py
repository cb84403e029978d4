"""Each op's maths, once, against the array API. It runs wherever no kernel does."""

from collections.abc import Callable
from typing import Any

from unifops.plugin import Call, Implementation
from unifops.reference import attention, conv, delta, fp8, rope
from unifops.reference.arrays import Arrays


def _reference(op: str, maths: Callable[[Arrays, Any], Any]) -> Implementation:
    def run(call: Call, arguments: Any) -> Any:
        with call.framework.full_precision(call.like):
            return maths(Arrays(call), arguments)

    return Implementation(op, "reference", run, priority=-100)


IMPLEMENTATIONS = (
    _reference("causal_conv1d", conv.causal_conv1d),
    _reference("gated_delta", delta.gated_delta),
    _reference("fp8_quantize", fp8.quantize),
    _reference("fp8_dequantize", fp8.dequantize),
    _reference("fp8_linear", fp8.linear),
    _reference("fp8_fake_quantize", fp8.fake_quantize),
    _reference("apply_rope", rope.apply_rope),
    _reference("attention", attention.attention),
    _reference("rope_attention", attention.rope_attention),
)
