"""Loops and branches. torch's public `scan` and `cond` would have dynamo read the bodies, so these go beneath."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch.multiprocessing.reductions import StorageWeakRef

from unifops_torch.exporting.steps import Body


def scan(body: Body, carry: Tensor, inputs: Sequence[Tensor], captured: Sequence[Any]) -> Any:
    operands, (step,) = _closed(captured, body)
    carry, *rest = _apart([carry.contiguous(), *inputs, *operands])
    return scan_op(step, [carry], rest[: len(inputs)], tuple(rest[len(inputs) :]))


def branch(condition: Tensor, then: Body, otherwise: Body, captured: Sequence[Any]) -> Any:
    operands, functions = _closed(captured, then, otherwise)
    return cond_op(condition, *functions, tuple(_apart(operands)))  # type: ignore[call-arg]


def without_derivative(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The results of a call with a loop or a branch, such that a backward pass raises instead of passing them by.

    Bodies get detached operands. torch would take seconds on every call to prepare their gradients, often in vain.
    """
    sources = [each[..., :0].sum() for each in inputs if each.ndim and each.is_floating_point() and each.itemsize > 1]
    nothing = sum(sources[1:], sources[0])
    copy = torch.ops.aten.copy  # which has no derivative
    return [
        copy(nothing.to(each.dtype).expand_as(each), each) if each.is_floating_point() else each for each in results
    ]


def _closed(captured: Sequence[Any], *bodies: Body) -> tuple[tuple[Any, ...], list[Callable[..., Any]]]:
    """The operands that bodies need, none of them twice, and each body as a function that ends with those."""
    keys = [*map(_identity, captured)]
    operands = {key: value for key, value in zip(keys, captured, strict=True) if not isinstance(value, int)}

    def as_function(body: Body) -> Callable[..., tuple[Tensor, ...]]:
        def function(*values: Any) -> tuple[Tensor, ...]:
            given = dict(zip((*body.parameters, *operands), values, strict=True))
            known = {
                step: given.get(key, value) for step, key, value in zip(body.captured, keys, captured, strict=True)
            }
            results = body.run(known | {step: given[step] for step in body.parameters})
            # No result may be a view of an argument, and both branches must give the same strides.
            return tuple(each.clone(memory_format=torch.contiguous_format) for each in results)

        return function

    return tuple(operands.values()), [*map(as_function, bodies)]


def _identity(value: Any) -> Hashable:
    return value.node.expr if isinstance(value, torch.SymInt) else ("object", id(value))


def _apart(operands: Sequence[Any]) -> Iterator[Any]:
    """Copies of the tensors that torch would refuse: constants, and those that share memory with an earlier one."""
    seen = set()
    for each in operands:
        if isinstance(each, Tensor):
            storage = StorageWeakRef(each.untyped_storage())  # type: ignore[no-untyped-call]
            each = each.clone() if storage in seen or type(each) is Tensor else each
            seen.add(storage)
        yield each
