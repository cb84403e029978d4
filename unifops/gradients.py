"""Joins an implementation's backward pass to a framework's automatic differentiation."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from unifops.plugin import Array, Call, Derivative, Implementation

RARE = frozenset({"attn_mask", "rotation.rope.cos", "rotation.rope.sin", "weight.scales"})
"""The gradients that the CPU kernels leave to the reference."""

_CONSTANTS = {type(None), bool, int, float}
_Refill = Callable[[Iterator[Array]], Any]


def derivative(
    chosen: Implementation, reference: Implementation, call: Call, arguments: Any
) -> tuple[Derivative, dict[str, Array]]:
    """A call as functions of its arrays, and those by name. The backward pass is given them and nothing else."""
    given: dict[str, Array] = {}
    refill = _emptied(arguments, call.framework.owns, given)
    paths, backward = list(given), chosen.backward or (lambda *unused: {})
    op, framework, _, dtype, device, _, traced = call

    def filled(arrays: Sequence[Array], needs_grad: bool) -> tuple[Call, Any]:
        return Call(op, framework, arrays[0], dtype, device, needs_grad, traced), refill(iter(arrays))

    def results(run: Callable[[Call, Any], Any], needs_grad: bool) -> Callable[[Sequence[Array]], tuple[Array, ...]]:
        def as_tuple(arrays: Sequence[Array]) -> tuple[Array, ...]:
            result = run(*filled(arrays, needs_grad))
            return result if isinstance(result, tuple) else (result,)

        return as_tuple

    def pull_back(
        arrays: Sequence[Array], cotangents: Sequence[Array | None], wanted: Sequence[int]
    ) -> dict[int, Array]:
        found = backward(*filled(arrays, False), tuple(cotangents), frozenset(paths[at] for at in wanted))
        return {at: found[paths[at]] for at in wanted if paths[at] in found}

    return Derivative(results(chosen.run, False), pull_back, results(reference.run, True)), given


def _emptied(record: Any, owns: Callable[[type], bool], given: dict[str, Array], prefix: str = "") -> _Refill:
    """Move a record's arrays into `given`. Only the framework may hold them, or checkpointing could not free them."""
    make, fields, gaps = record._make, list(record), dict[int, _Refill]()
    for at, (name, value) in enumerate(zip(record._fields, record, strict=True)):
        if type(value) in _CONSTANTS:
            fields[at] = value if name != "donate" else False
        elif owns(type(value)):
            given[prefix + name], fields[at], gaps[at] = value, None, next
        elif isinstance(value, np.ndarray):  # indices, which are the caller's to reuse
            fields[at] = value.copy()
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            fields[at], gaps[at] = None, _emptied(value, owns, given, f"{prefix}{name}.")

    def refill(arrays: Iterator[Array]) -> Any:
        values = fields.copy()
        for at, fill in gaps.items():
            values[at] = fill(arrays)
        return make(values)

    return refill
