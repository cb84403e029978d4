"""The ops as torch operators, which is how they stand in a compiled graph.

A call is checked as it is traced. The operator takes the checked record, and picks an implementation when it runs.
Its shape rule is all that the compiler sees, so no loop is unrolled and no length is fixed.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from unifops.dispatch import derivative_of
from unifops.plugin import OPS, Array, Call
from unifops.results import DONATED, Result, results
from unifops.staging import Stage
from unifops_torch.autograd import pulled_back
from unifops_torch.host import TORCH_DTYPES

_SCHEMA_TYPES = {Array: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str"}
_library = torch.library.Library("unifops", "DEF")  # type: ignore[no-untyped-call]


class _Operator:
    """`unifops::<op>`, with `<op>_backward` and, for an op with a state, `<op>_in_place`."""

    def __init__(self, op: str) -> None:
        self.stage, donated = Stage(op), DONATED.get(op, ())
        types = {path: _SCHEMA_TYPES[kind] for path, kind in self.stage.kinds.items()}
        self._paths = list(types)
        self.donated = [self._paths.index(path) for path in donated]

        def signature(written: Sequence[str] = ()) -> str:
            marks = {path: f"({alias}!)" for path, alias in zip(written, "ab", strict=False)}
            return ", ".join(f"{kind}{marks.get(path, '?')} {path.replace('.', '_')}" for path, kind in types.items())

        self.forward = self._define(op, f"({signature()}) -> Tensor[]", self._run, self._shapes)
        schema = f"(Tensor?[] cotangents, int[] wanted, {signature()}) -> Tensor[]"
        self._backward = self._define(f"{op}_backward", schema, self._gradients, self._gradient_shapes)
        torch.library.register_autograd(self.forward, self._pull_back, setup_context=self._save, lib=_library)
        if donated:
            schema = f"({signature(donated)}) -> Tensor"
            self.in_place = self._define(f"{op}_in_place", schema, self._overwrite, lambda *all: self._shapes(*all)[0])

    @staticmethod
    def _define(name: str, schema: str, run: Any, shapes: Any) -> Any:
        _library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
        _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _library.impl(name, shapes, "Meta")  # type: ignore[no-untyped-call]
        return getattr(torch.ops.unifops, name).default

    def _shapes(self, *values: Any) -> list[Tensor]:
        described = results(*self.stage.record(values, traced=True))
        return [values[0].new_empty(shape, dtype=TORCH_DTYPES[dtype]) for shape, dtype in described]

    def _run(self, *values: Any) -> list[Tensor]:
        return _fresh(self.stage.run(values, False), values)

    def _overwrite(self, *values: Any) -> Tensor:
        targets = [values[at] for at in self.donated]
        for low, high in pairwise(sorted(targets, key=Tensor.data_ptr)):
            if high.data_ptr() - low.data_ptr() < low.nbytes:  # which the trace could not see
                raise ValueError(f"{self.stage.op}: donated keys and values must not overlap in compiled code")
        out, *states = self.stage.run(values, True)
        (out,) = _fresh([out], values)
        for target, state in zip(targets, states, strict=True):
            if state is not target:
                target.copy_(state)
        return out

    def _save(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        ctx.scalars = [None if isinstance(each, Tensor) else each for each in inputs]
        if self.stage.op == "fp8_quantize":  # only scales that were given pass through
            ctx.mark_non_differentiable(*output[: 2 if inputs[self._paths.index("scales")] is None else 1])

    def _pull_back(self, ctx: Any, cotangents: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        values = [scalar if each is None else each for each, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)]
        wanted = [at for at, needed in enumerate(ctx.needs_input_grad) if needed]
        found = dict(zip(wanted, self._backward(cotangents, wanted, *values), strict=True))
        return tuple(map(found.get, range(len(values))))

    def _gradient_shapes(self, cotangents: Any, wanted: list[int], *values: Any) -> list[Tensor]:
        return [values[at].new_empty(values[at].shape) for at in wanted]

    def _gradients(self, cotangents: list[Tensor | None], wanted: list[int], *values: Any) -> list[Tensor]:
        call, arguments = self.stage.record(values, traced=False)
        derivative, arrays = derivative_of(call._replace(needs_grad=True), arguments)
        places = [list(arrays).index(self._paths[at]) for at in wanted]
        with _with_autograd(), torch.no_grad():
            found = pulled_back(derivative, list(arrays.values()), cotangents, places)
        return _fresh([found[at] for at in places], (*values, *cotangents))


def _with_autograd() -> Any:
    """torch turns it off inside an operator, but the reference's gradients need it."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def _fresh(outputs: Sequence[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """As the shape rules promise: contiguous, and sharing memory with nothing."""
    taken, fresh = {each.untyped_storage()._cdata for each in inputs if isinstance(each, Tensor)}, []
    for out in outputs:
        storage = out.untyped_storage()._cdata
        as_promised = storage not in taken and out.is_contiguous() and not out.storage_offset()
        fresh.append(out if as_promised else out.clone(memory_format=torch.contiguous_format))
        taken.add(storage)
    return fresh


_OPERATORS = {op: _Operator(op) for op in OPS}


def staged(call: Call, arguments: Any) -> Any:
    """Put the call into the graph that is being compiled."""
    operator = _OPERATORS[call.op]
    values = operator.stage.values(arguments)
    states = [values[at] for at in operator.donated]
    if states and arguments.donate and not call.needs_grad and _overwritable(states, results(call, arguments)[1:]):
        return operator.in_place(*values), *states
    outputs = operator.forward(*values)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _overwritable(states: list[Tensor | None], new: list[Result]) -> bool:
    for state, (shape, _) in zip(states, new, strict=True):
        if state is None or state.requires_grad or state.shape != shape or not state.is_contiguous():
            return False
    return len(states) == 1 or states[0] is not states[1]
