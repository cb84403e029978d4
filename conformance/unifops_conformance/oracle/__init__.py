"""What each op should return, written to be obviously right: float64 loops over one unpadded sequence.

Nothing here imports unifops. The functions take the ops' own arguments, as NumPy arrays, and trust them to be valid.
Results are left in float64, except in FP8, which is defined bit for bit in float32.
"""

from .attention import KVCache, append_to_cache, attend_to_cache, attention
from .conv import causal_conv1d
from .delta import gated_delta
from .dtypes import Array, accumulator
from .fp8 import FORMATS, fp8_dequantize, fp8_fake_quantize, fp8_linear, fp8_quantize, linear, pack_ue8m0, unpack_ue8m0
from .norm import rms_norm
from .padding import PADDINGS, Padding
from .rope import Rope, RopeTable, apply_rope

__all__ = [
    "FORMATS",
    "PADDINGS",
    "Array",
    "KVCache",
    "Padding",
    "Rope",
    "RopeTable",
    "accumulator",
    "append_to_cache",
    "apply_rope",
    "attend_to_cache",
    "attention",
    "causal_conv1d",
    "fp8_dequantize",
    "fp8_fake_quantize",
    "fp8_linear",
    "fp8_quantize",
    "gated_delta",
    "linear",
    "pack_ue8m0",
    "rms_norm",
    "unpack_ue8m0",
]
