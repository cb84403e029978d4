"""unifops as a contender: the public call, with its checks and its output allocation, on arrays as a model has them."""

from functools import partial

import numpy as np

from unifops.plugin import Array, HostArray
from unifops_bench.contenders import Run, on_framework, plugin
from unifops_bench.workloads import Arrays, Attention, Sequences, Workload


def eager(framework: str, work: Workload) -> Run:
    return partial(work.call, arguments(framework, work))


def arguments(framework: str, work: Workload) -> Arrays:
    """What `Workload.call` takes, in the workload's padding and layout."""
    arrays = padded(work)
    views = {name: _laid_out(framework, arrays.pop(name), work.layout) for name in work.laid_out}
    return views | on_framework(framework, arrays)


def real_positions(work: Sequences) -> HostArray:
    return work.real[:, ::-1] if work.padding == "left" else work.real


def padded(work: Workload) -> Arrays:
    arrays = work.arrays | _padding(work) if isinstance(work, Sequences) else work.arrays.copy()
    if isinstance(work, Attention):
        arrays["k"], arrays["v"] = (arrays.pop(name).swapaxes(1, 2) for name in ("keys", "values"))
        if work.padding != "none":
            past = np.ones((work.batch, work.past), bool)
            given, wanted = (np.hstack([past, each]) for each in (work.real, real_positions(work)))
            arrays |= {name: _moved(arrays[name], given, wanted) for name in "kv"} | {"key_mask": wanted}
    return arrays


def _padding(work: Sequences) -> Arrays:
    if work.padding == "none":
        return {}
    if work.padding == "packed":
        return {name: work.arrays[name][work.real][None] for name in work.by_token} | {"cu_seqlens": work.offsets}
    if work.padding == "right" and not isinstance(work, Attention):
        return {"lengths": work.lengths}
    mask = real_positions(work)
    return {name: _moved(work.arrays[name], work.real, mask) for name in work.by_token} | {"mask": mask}


def _moved(array: HostArray, given: HostArray, wanted: HostArray) -> HostArray:
    moved = np.zeros_like(array)
    moved[wanted] = array[given]
    return moved


def _laid_out(framework: str, array: HostArray, layout: str) -> Array:
    """A slice of a wider projection, or a view of memory that has heads, channels or columns first."""
    axis = min(2, array.ndim - 1)
    if layout == "sliced":
        wider = on_framework(framework, {"x": np.concatenate([array, array], axis)})["x"]
        return wider[(*[slice(None)] * axis, slice(array.shape[axis]))]
    if layout == "transposed":
        stored = on_framework(framework, {"x": array.swapaxes(axis, axis - 1)})["x"]
        return plugin(framework).xp.moveaxis(stored, axis, axis - 1)
    return on_framework(framework, {"x": array})["x"]
