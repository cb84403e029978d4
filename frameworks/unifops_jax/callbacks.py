"""Runs a CPU kernel, or its backward pass, from inside a compiled JAX program, on XLA's own buffers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import unifops
from unifops.buffers import numpy_address
from unifops.gradients import derivative
from unifops.plugin import Call, Framework, HostArray
from unifops_jax.records import Skeleton
from unifops_numpy import NumPy, NumPyHost


class _Outputs(NumPyHost):
    """Allocates by handing out the buffers that XLA has made for the results."""

    def __init__(self, unclaimed: list[HostArray]) -> None:
        self._unclaimed = unclaimed

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], HostArray]:
        for at, array in enumerate(self._unclaimed):
            if array.shape == shape and array.dtype.name == dtype:
                return partial(self._unclaimed.pop, at)
        return super().allocator(shape, dtype)


def implementation(op: str, framework: Framework, name: str) -> Any:
    return next(each for each in unifops.implementations(op, framework) if each.name == name)


def _on_numpy(skeleton: Skeleton, arrays: Sequence[HostArray], unclaimed: list[HostArray]) -> tuple[Call, Any]:
    if not skeleton.call.op.startswith("fp8"):  # where int32 is packed scales, not indices
        arrays = [array.astype(np.int64) if array.dtype == np.int32 else array for array in arrays]
    framework = NumPy()
    framework.host = _Outputs(unclaimed)
    call, arguments = skeleton.filled(arrays)
    return call._replace(framework=framework, traced=False), arguments


def _deliver(results: Sequence[HostArray], targets: Sequence[HostArray]) -> None:
    """Most are there already. Any other is copied first, since it may lie in another's target."""
    pairs = zip(results, targets, strict=True)
    for values, target in [(each.copy(), to) for each, to in pairs if numpy_address(each) != numpy_address(to)]:
        target[...] = values


def forward(skeleton: Skeleton, aliases: dict[int, int], context: Any, outputs: Any, *inputs: Any) -> None:
    targets, arrays = [np.asarray(each) for each in jax.tree.leaves(outputs)], [np.asarray(each) for each in inputs]
    for source, at in aliases.items():
        arrays[source] = targets[at]
    call, arguments = _on_numpy(
        skeleton, arrays, [each for at, each in enumerate(targets) if at not in aliases.values()]
    )
    kernel, reference = (implementation(call.op, call.framework, name) for name in ("cpu", "reference"))
    _deliver(jax.tree.leaves((reference if kernel.declines(call, arguments) else kernel).run(call, arguments)), targets)


def backward(skeleton: Skeleton, wanted: Sequence[int], context: Any, outputs: Any, *inputs: Any) -> None:
    """`inputs` are the call's arrays and then the cotangents."""
    targets, given, count = [*map(np.asarray, outputs)], [*map(np.asarray, inputs)], skeleton.leaves.count(...)
    call, arguments = _on_numpy(skeleton, given[:count], targets.copy())
    kernel = implementation(call.op, call.framework, "cpu")
    functions, arrays = derivative(kernel, kernel, call, arguments)
    found = functions.backward(list(arrays.values()), given[count:], wanted)
    _deliver([found[at] for at in wanted], targets)
