"""Attention on `scaled_dot_product_attention`, which is the default on CUDA.

It is given float32. In 16 bits it would round each softmax weight to 16 bits as well, which our sums do not allow.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unifops import native
from unifops.arguments import Scoring
from unifops.plugin import Call, Implementation

_QUERY_BLOCK = 512
_ALIGNMENT = 8


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """`Natives.attend`. Without a mask, torch gives 0 for a row of NaN scores, so that is made up for."""
    time, count, window = q.shape[2], k.shape[2], scoring.window or k.shape[2]
    if mask is not None or time == 1 or not scoring.causal:
        return _folded(q, k, v, mask, scoring.scale)
    if time == count <= window and scoring.scale > 0:  # on a CPU, `is_causal` scales the -inf of a hidden key too
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))  # float32 has no fused `enable_gqa`
        return _fused(q, k, v, None, scoring.scale) + (0 * q.detach()).sum(3, keepdim=True)

    def block(q: Tensor, first: int) -> Tensor:
        """Any other band of keys takes a mask, which is kept small by taking a few queries at a time."""
        low, high = max(first + 1 - window, 0), first + q.shape[2]
        seen = q.new_ones(1, 1, q.shape[2], high - low, dtype=torch.bool)
        seen = seen.tril(first - low).triu(first - low + 1 - window)
        return _folded(q, k[:, :, low:high], v[:, :, low:high], seen, scoring.scale)

    pairs = zip(q.split(_QUERY_BLOCK, 2), range(count - time, count, _QUERY_BLOCK), strict=True)  # type: ignore[no-untyped-call]
    return torch.cat([block(*pair) for pair in pairs], 2)


def _folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """A group's heads become rows, so that each key is read once."""
    (batch, heads, time, dim), key_heads = q.shape, k.shape[1]
    if mask is None:
        mask = q.new_zeros(1, 1, 1, k.shape[2])
    elif mask.shape[2] > 1:
        mask = mask.repeat(1, 1, heads // key_heads, 1)
    out = _fused(q.reshape(batch, key_heads, heads // key_heads * time, dim), k, v, mask, scale)
    return out.reshape(batch, heads, time, v.shape[3])


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Causal if there is no mask. Heads are padded, since torch stores every score for any that it cannot fuse."""
    value_dim, causal = v.shape[3], mask is None
    if not q.is_cpu:
        q, k, v = (_padded(x, x.shape[3] + -x.shape[3] % _ALIGNMENT, _ALIGNMENT) for x in (q, k, v))
    elif q.shape[2] > q.shape[3]:  # otherwise the scores are smaller than a copy of the keys
        q, k, v = (_padded(x, max(q.shape[3], value_dim), 1) for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)[..., :value_dim]


def _padded(x: Tensor, size: int, alignment: int) -> Tensor:
    x = functional.pad(x, (0, size - x.shape[3])) if size > x.shape[3] else x
    aligned = x.stride(3) == 1 and not any(step % alignment for step in (*x.stride()[:3], x.storage_offset()))
    return x if aligned else x.clone(memory_format=torch.contiguous_format)


def _declines(call: Call, arguments: Any) -> str | None:
    if call.traced:
        return "needs the values in memory, and these are traced"
    if arguments.scoring.softcap is not None or arguments.scoring.sinks is not None:
        return "has no softcap or sinks"
    forward_mode = call.needs_grad and call.framework.declines_backward(call)
    return forward_mode or native.declines(call, arguments, packed_attention=True)


def _held_back(call: Call, arguments: Any) -> str | None:
    return None if call.device == "cuda" else "is the default only on cuda"


_NATIVES = native.Natives(attend=attend)

IMPLEMENTATIONS = tuple(
    Implementation(op, "sdpa", native.runner(maths, _NATIVES), _declines, priority=-20, held_back=_held_back)
    for op, maths in (("attention", native.attention), ("rope_attention", native.rope_attention))
)
