"""Joins an implementation's backward pass to a framework's automatic differentiation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from unifops.plugin import Array, Call, Derivative, Implementation

RARE = frozenset({"attn_mask", "rotation.rope.cos", "rotation.rope.sin", "weight.scales"})
"""The gradients that the CPU kernels leave to the reference."""


def derivative(
    chosen: Implementation, reference: Implementation, call: Call, arguments: Any
) -> tuple[Derivative, dict[str, Array]]:
    """A call as functions of its arrays, and those by name. The backward pass is given them and nothing else."""
    leaves = dict(_leaves(arguments))
    given = {path: leaf for path, leaf in leaves.items() if call.framework.owns(type(leaf))}
    paths, backward = list(given), chosen.backward or (lambda *unused: {})
    # Only the framework may hold the arrays, or checkpointing could not free them. Indices are the caller's to reuse.
    kept = {path: leaf.copy() for path, leaf in leaves.items() if isinstance(leaf, np.ndarray)}
    blank = _replaced(arguments, kept | dict.fromkeys(paths) | {"donate": False})
    circumstances = call._replace(like=None)

    def filled(arrays: Sequence[Array], needs_grad: bool) -> tuple[Call, Any]:
        record = _replaced(blank, dict(zip(paths, arrays, strict=True)))
        return circumstances._replace(like=arrays[0], needs_grad=needs_grad), record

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


def _is_record(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in zip(record._fields, record, strict=True):
        yield from _leaves(value, f"{prefix}{name}.") if _is_record(value) else [(prefix + name, value)]


def _replaced(record: Any, leaves: Mapping[str, Any], prefix: str = "") -> Any:
    return record._make(
        _replaced(value, leaves, f"{prefix}{name}.") if _is_record(value) else leaves.get(prefix + name, value)
        for name, value in zip(record._fields, record, strict=True)
    )
