"""A kernel under MLX's transformations, which would take its results for constants and give zeros.

MLX does not say which gradients it needs. So the kernel gives all that it can, and the rest are left lazy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from unifops.plugin import Derivative
from unifops_mlx.tracing import keeping_graphs, lacks_values

Arrays = Sequence[mx.array]
Function = Callable[[Arrays], Arrays]
PullBack = Callable[[Arrays, Arrays], Arrays]


def attach(derivative: Derivative, arrays: Arrays) -> tuple[mx.array, ...]:
    floats = [at for at, each in enumerate(arrays) if mx.issubdtype(each.dtype, mx.floating)]

    def filled(primals: Arrays) -> Arrays:
        given = dict(zip(floats, primals, strict=True))
        return [given.get(at, each) for at, each in enumerate(arrays)]

    def reference(primals: Arrays) -> Arrays:
        return derivative.reference(filled(primals))

    def by_reference(both: Arrays, wanted: Sequence[int]) -> Arrays:
        gradients = _pull_back(reference)(both[: len(floats)], both[len(floats) :])
        return [gradients[floats.index(at)] for at in wanted]

    def back(primals: Arrays, cotangents: Arrays) -> Arrays:
        both = [*primals, *cotangents]
        found = {} if lacks_values(both) else derivative.backward(filled(primals), cotangents, floats)
        if given := list(found):
            results = _attached(list(found.values()), both, lambda both: by_reference(both, given))
            found = dict(zip(given, results, strict=True))
        if lacking := [at for at in floats if at not in found]:
            found |= zip(lacking, by_reference(both, lacking), strict=True)
        return [found[at] for at in floats]

    results = keeping_graphs(lambda: derivative.forward(arrays))
    return tuple(_attached(results, [arrays[at] for at in floats], reference, back))


def _attached(results: Arrays, primals: Arrays, reference: Function, pull_back: PullBack | None = None) -> Arrays:
    """`results`, with the derivatives of `reference(primals)`. `pull_back` is quicker for reverse mode."""
    back, unclaimed = pull_back or _pull_back(reference), [list(results)]  # so that the graph does not hold them

    def push_forward(primals: Arrays, tangents: Sequence[mx.array | None]) -> Arrays:
        pairs = zip(primals, tangents, strict=True)
        filled = [mx.zeros_like(primal) if tangent is None else tangent for primal, tangent in pairs]
        return mx.jvp(_unpacked(reference), list(primals), filled)[1]

    function: Any = mx.custom_function(lambda primals: unclaimed.pop())
    function.vjp(lambda primals, cotangents, results: list(back(primals, cotangents)))
    function.jvp(push_forward)
    attached: Arrays = function(list(primals))
    return attached


def _pull_back(function: Function) -> PullBack:
    return lambda primals, cotangents: mx.vjp(_unpacked(function), list(primals), list(cotangents))[1]


def _unpacked(function: Function) -> Callable[..., list[mx.array]]:
    return lambda *arrays: list(function(arrays))
