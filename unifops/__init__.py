"""The ops of hybrid language models, written once and fast on every framework."""

from unifops.dispatch import DeclinedError, Report, explain, use
from unifops.kv_cache import KVCache
from unifops.ops.attention import attention, rope_attention
from unifops.ops.conv import causal_conv1d
from unifops.ops.delta import gated_delta
from unifops.ops.fp8 import fp8_dequantize, fp8_fake_quantize, fp8_linear, fp8_quantize
from unifops.ops.linear import linear
from unifops.ops.norm import rms_norm
from unifops.ops.rope import apply_rope
from unifops.ops.ue8m0 import pack_ue8m0, unpack_ue8m0
from unifops.patching import patch, unpatch
from unifops.plugin import OPS
from unifops.registry import frameworks, implementations
from unifops.rotary import Rope, RopeTable
from unifops.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "OPS",
    "DeclinedError",
    "KVCache",
    "Report",
    "Rope",
    "RopeTable",
    "apply_rope",
    "attention",
    "causal_conv1d",
    "explain",
    "fp8_dequantize",
    "fp8_fake_quantize",
    "fp8_linear",
    "fp8_quantize",
    "frameworks",
    "gated_delta",
    "get_num_threads",
    "implementations",
    "linear",
    "pack_ue8m0",
    "patch",
    "rms_norm",
    "rope_attention",
    "set_num_threads",
    "unpack_ue8m0",
    "unpatch",
    "use",
]
