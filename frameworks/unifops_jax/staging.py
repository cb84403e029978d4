"""A CPU kernel as a step of a JAX program.

`custom_vjp` would take forward mode away. So the kernel's tangent is a linear primitive, which is the reference's
tangent for every purpose but one: its transpose is the backward kernel.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from unifops.gradients import RARE, derivative
from unifops.plugin import Call
from unifops.results import DONATED
from unifops_jax import callbacks
from unifops_jax.records import Skeleton, split

Places = tuple[int, ...]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _kernel(skeleton: Skeleton, donated: Places, *arrays: jax.Array) -> Any:
    results = jax.eval_shape(partial(_reference, skeleton), *arrays)
    shapes = [each.shape for each in jax.tree.leaves(results)]
    aliases = {at: result for result, at in enumerate(donated, 1) if arrays[at].shape == shapes[result]}
    fill = partial(callbacks.forward, skeleton, aliases)
    return buffer_callback(fill, results, vmap_method="sequential", input_output_aliases=aliases)(*arrays)


@partial(_kernel.defjvp, symbolic_zeros=True)
def _derivative(skeleton: Skeleton, donated: Places, arrays: Any, tangents: Any) -> Any:
    moving = tuple(at for at, each in enumerate(tangents) if not isinstance(each, SymbolicZero))
    given = [tangents[at] for at in moving]
    if not _has_backward(skeleton, arrays, moving):
        return jax.jvp(_varied(skeleton, arrays, moving), [arrays[at] for at in moving], given)
    results = _kernel(skeleton, (), *arrays)
    pushed = _tangent.bind(*arrays, *given, skeleton=skeleton, moving=moving)
    return results, jax.tree.unflatten(jax.tree.structure(results), pushed)


def _has_backward(skeleton: Skeleton, arrays: Sequence[jax.Array], moving: Places) -> bool:
    """A callback cannot turn to the reference's derivative, so the kernel must be sure to serve."""
    call, arguments = skeleton.filled([jax.numpy.asarray(each) for each in arrays])
    kernel = callbacks.implementation(call.op, call.framework, "cpu")
    names = list(derivative(kernel, kernel, call, arguments)[1])
    may_overflow = hasattr(arguments, "past") and arguments.past.may_overflow
    return kernel.backward is not None and not may_overflow and RARE.isdisjoint(names[at] for at in moving)


def _reference(skeleton: Skeleton, *arrays: jax.Array) -> Any:
    call = skeleton.call
    return skeleton.run(callbacks.implementation(call.op, call.framework, "reference").run, *arrays)


def _varied(skeleton: Skeleton, arrays: Sequence[jax.Array], moving: Places) -> Callable[..., Any]:
    """The reference, as a function of some of its arrays."""

    def run(*moved: jax.Array) -> Any:
        given = dict(zip(moving, moved, strict=True))
        return _reference(skeleton, *(given.get(at, each) for at, each in enumerate(arrays)))

    return run


def _pushed(*both: jax.Array, skeleton: Skeleton, moving: Places) -> list[jax.Array]:
    """The reference's tangents, for its arrays followed by the tangents of those that are moving."""
    arrays, tangents = both[: -len(moving)], both[-len(moving) :]
    return jax.tree.leaves(jax.jvp(_varied(skeleton, arrays, moving), [arrays[at] for at in moving], [*tangents])[1])


def _tangent_types(*both: Any, skeleton: Skeleton, moving: Places) -> list[Any]:
    results = jax.eval_shape(partial(_reference, skeleton), *both[: -len(moving)])
    return [jax.core.ShapedArray(each.shape, each.dtype) for each in jax.tree.leaves(results)]


def _tangent_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    return jax.jvp(partial(_pushed, **params), tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _tangent_batched(axis: Any, both: Any, axes: Any, **params: Any) -> Any:
    results = jax.vmap(partial(_pushed, **params), tuple(axes), axis_size=axis.size)(*both)
    return results, [0] * len(results)


def _tangent_transposed(cotangents: Any, *both: Any, skeleton: Skeleton, moving: Places) -> list[Any]:
    arrays = both[: -len(moving)]
    return [None] * len(arrays) + _pulled(skeleton, moving, list(arrays), list(map(ad.instantiate_zeros, cotangents)))


_tangent = Primitive("unifops_tangent")
_tangent.multiple_results = True
_tangent.def_impl(_pushed)
_tangent.def_abstract_eval(_tangent_types)
mlir.register_lowering(_tangent, mlir.lower_fun(_pushed))
ad.primitive_jvps[_tangent] = _tangent_jvp
ad.primitive_transposes[_tangent] = _tangent_transposed
batching.fancy_primitive_batchers[_tangent] = _tangent_batched


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _pulled(skeleton: Skeleton, moving: Places, arrays: list[jax.Array], cotangents: list[jax.Array]) -> list[Any]:
    gradients = [jax.ShapeDtypeStruct(arrays[at].shape, arrays[at].dtype) for at in moving]
    run = buffer_callback(partial(callbacks.backward, skeleton, moving), gradients, vmap_method="sequential")
    return list(run(*arrays, *cotangents))


@_pulled.defjvp
def _second_derivative(skeleton: Skeleton, moving: Places, primals: Any, tangents: Any) -> Any:
    def pulled(arrays: list[jax.Array], cotangents: list[jax.Array]) -> list[Any]:
        results, pull_back = jax.vjp(_varied(skeleton, arrays, moving), *(arrays[at] for at in moving))
        return list(pull_back(jax.tree.unflatten(jax.tree.structure(results), cotangents)))

    return jax.jvp(pulled, primals, tangents)


def staged(call: Call, arguments: Any) -> Any:
    skeleton, arrays = split(call, arguments)
    places = {id(array): at for at, array in enumerate(arrays)}
    states = [attrgetter(path)(arguments) for path in DONATED.get(call.op, ())]
    donated = tuple(places[id(each)] for each in states if each is not None and arguments.donate)
    return _kernel(skeleton, donated if len(set(donated)) == len(donated) else (), *arrays)
