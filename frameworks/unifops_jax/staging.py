"""Runs a CPU kernel from inside a compiled JAX program, on XLA's own buffers. Derivatives come from the reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

import unifops
from unifops.buffers import numpy_address
from unifops.plugin import Call, Framework, HostArray
from unifops_jax.records import Skeleton, split
from unifops_numpy import NumPy, NumPyHost


class _Outputs(NumPyHost):
    """Allocates by handing out the buffers that XLA has made for the results."""

    def __init__(self, unclaimed: list[HostArray]) -> None:
        self._unclaimed = unclaimed

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], HostArray]:
        for at, array in enumerate(self._unclaimed):
            if array.shape == shape and array.dtype.name == dtype:
                return functools.partial(self._unclaimed.pop, at)
        return super().allocator(shape, dtype)


def _implementation(op: str, framework: Framework, name: str) -> Any:
    return next(each for each in unifops.implementations(op, framework) if each.name == name)


def _fill(skeleton: Skeleton, aliases: dict[int, int], context: Any, outputs: Any, *inputs: Any) -> None:
    targets, arrays = [np.asarray(each) for each in jax.tree.leaves(outputs)], [np.asarray(each) for each in inputs]
    if not skeleton.call.op.startswith("fp8"):  # where int32 is packed scales, not indices
        arrays = [array.astype(np.int64) if array.dtype == np.int32 else array for array in arrays]
    for source, at in aliases.items():
        arrays[source] = targets[at]
    framework = NumPy()
    framework.host = _Outputs([each for at, each in enumerate(targets) if at not in aliases.values()])
    call, arguments = skeleton.filled(arrays)
    call = call._replace(framework=framework, traced=False)
    kernel, reference = (_implementation(call.op, framework, name) for name in ("cpu", "reference"))
    results = (reference if kernel.declines(call, arguments) else kernel).run(call, arguments)
    for result, target in zip(jax.tree.leaves(results), targets, strict=True):
        if numpy_address(result) != numpy_address(target):
            target[...] = result


def _donated(arguments: Any) -> list[Any]:
    """The arrays that results 1, 2 and so on may overwrite."""
    if not getattr(arguments, "donate", False):
        return []
    return [arguments.state] if hasattr(arguments, "state") else [arguments.past.keys, arguments.past.values]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _kernel(skeleton: Skeleton, donated: tuple[int, ...], *arrays: jax.Array) -> Any:
    results = jax.eval_shape(functools.partial(_reference, skeleton), *arrays)
    shapes = [each.shape for each in jax.tree.leaves(results)]
    aliases = {at: result for result, at in enumerate(donated, 1) if arrays[at].shape == shapes[result]}
    fill = functools.partial(_fill, skeleton, aliases)
    return buffer_callback(fill, results, vmap_method="sequential", input_output_aliases=aliases)(*arrays)


@_kernel.defjvp
def _derivative(skeleton: Skeleton, donated: tuple[int, ...], arrays: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_reference, skeleton), arrays, tangents)


def _reference(skeleton: Skeleton, *arrays: jax.Array) -> Any:
    call = skeleton.call
    return skeleton.run(_implementation(call.op, call.framework, "reference").run, *arrays)


def staged(call: Call, arguments: Any) -> Any:
    skeleton, arrays = split(call, arguments)
    places = {id(array): at for at, array in enumerate(arrays)}
    donated = tuple(places[id(each)] for each in _donated(arguments) if each is not None)
    return _kernel(skeleton, donated if len(set(donated)) == len(donated) else (), *arrays)
