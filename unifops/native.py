"""For plugins: implementations on a framework's own fused ops, with our padding rule and dtypes around them."""

from unifops.reference import attention as _attention
from unifops.reference import rope as _rope
from unifops.reference import runner
from unifops.reference.arrays import Arrays, Natives, pad
from unifops.reference.native import around_cached_attention, around_delta, declines

apply_rope, attention, rope_attention = _rope.apply_rope, _attention.attention, _attention.rope_attention

__all__ = [
    "Arrays",
    "Natives",
    "apply_rope",
    "around_cached_attention",
    "around_delta",
    "attention",
    "declines",
    "pad",
    "rope_attention",
    "runner",
]
