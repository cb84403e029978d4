"""torch's array API, with the extras that the reference can use."""

import array_api_compat.torch
import torch
from torch import Tensor
from torch.nn import functional

from unifops.buffers import Buffer, writable_beside
from unifops.plugin import namespace
from unifops_torch import sdpa

_GRAIN = 32768  # torch gives a thread at least this many elements
_VECTORS = 64  # elements that are sure to fill whole steps of its vector loops


def _silu(x: Tensor) -> Tensor:
    """On a CPU, the elements left over from a thread's vectors get another last bit. So none are left over."""
    if not x.is_cpu:
        return functional.silu(x)
    count = x.numel()
    spare = -count % (_VECTORS * min(torch.get_num_threads(), -(-count // _GRAIN) or 1))
    if not spare:
        return functional.silu(x.contiguous())
    return functional.silu(functional.pad(x.flatten(), (0, spare)))[:count].view(x.shape)


def _overwritable(array: Tensor, *others: Tensor) -> bool:
    if array.requires_grad or not array.is_contiguous():
        return False
    if array.is_inference() and not torch.is_inference_mode_enabled():
        return False
    # On some devices, addresses in different storages cannot be compared.
    near = (x for x in others if x.is_cpu or x.untyped_storage().data_ptr() == array.untyped_storage().data_ptr())
    return writable_beside(_buffer(array), map(_buffer, near))


def _buffer(x: Tensor) -> Buffer:
    return x.data_ptr(), str(x.dtype), x.shape, x.stride(), x.itemsize


def _cumulative_sum(x: Tensor, *, axis: int = 0, include_initial: bool = False) -> Tensor:
    """array-api-compat's looks up the namespace through caches, of which `torch.compile` warns."""
    sums = x.cumsum(axis)
    return functional.pad(sums, (0, 0) * (x.ndim - 1 - axis % x.ndim) + (1, 0)) if include_initial else sums


xp = namespace(
    array_api_compat.torch,
    astype=Tensor.to,
    clip=torch.clamp,
    concat=torch.concat,
    cumulative_sum=_cumulative_sum,
    take=lambda x, indices, axis: x.index_select(axis, indices),  # without the passes that allow negative indices
    moveaxis=torch.movedim,  # vmap has no rule for the one that array-api-compat calls
    unstack=torch.unbind,
    add_product=Tensor.addcmul_,
    attend=sdpa.attend,
    overwritable=_overwritable,
    silu=_silu,
)
