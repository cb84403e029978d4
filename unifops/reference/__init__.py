"""Each op's maths, once, against the array API. It runs wherever no kernel does."""

from collections.abc import Callable
from typing import Any

from unifops.plugin import Call, Implementation
from unifops.reference import attention, conv, delta, fp8, linear, norm, rope
from unifops.reference.arrays import NO_NATIVES, Arrays, Natives


def runner(maths: Callable[[Arrays, Any], Any], natives: Natives = NO_NATIVES) -> Callable[[Call, Any], Any]:
    """An `Implementation.run` for code against the array API."""

    def with_arrays(call: Call, arguments: Any) -> Any:
        return maths(Arrays(call, natives), arguments)

    return lambda call, arguments: call.framework.evaluate(with_arrays, call, arguments)


def _reference(op: str, maths: Callable[[Arrays, Any], Any]) -> Implementation:
    return Implementation(op, "reference", runner(maths), priority=-100)


IMPLEMENTATIONS = (
    _reference("causal_conv1d", conv.causal_conv1d),
    _reference("gated_delta", delta.gated_delta),
    _reference("fp8_quantize", fp8.quantize),
    _reference("fp8_dequantize", fp8.dequantize),
    _reference("fp8_linear", fp8.fp8_linear),
    _reference("fp8_fake_quantize", fp8.fake_quantize),
    _reference("apply_rope", rope.apply_rope),
    _reference("attention", attention.attention),
    _reference("rope_attention", attention.rope_attention),
    _reference("linear", linear.linear),
    _reference("rms_norm", norm.rms_norm),
)
