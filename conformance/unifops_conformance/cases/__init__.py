"""The cases, one module per family of ops.

A case is a function of a ``Trial``. Every call that it makes is held to the oracle, so most cases only choose
arguments. Those that come from faults in other libraries also state the right values outright.
"""

from . import attention, conv, delta, fp8, linear, norm, rope, rope_attention
from .catalog import Case

CASES: dict[str, list[Case]] = {
    catalog.op: catalog.cases
    for catalog in (
        conv.case,
        delta.case,
        fp8.quantize_case,
        fp8.dequantize_case,
        fp8.linear_case,
        fp8.fake_quantize_case,
        rope.case,
        attention.case,
        rope_attention.case,
        linear.case,
        norm.case,
    )
}

__all__ = ["CASES", "Case"]
