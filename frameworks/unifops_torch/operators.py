"""The ops as torch operators, which is how they stand in a compiled graph.

A call is checked as it is traced. The operator takes the checked record, and picks an implementation when it runs.
Its shape rule is all that the compiler sees, so no loop is unrolled and no length is fixed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from unifops.arguments import RECORDS
from unifops.dispatch import derivative_of, dispatch
from unifops.plugin import Call
from unifops.registry import load_framework
from unifops.results import DONATED, results
from unifops_torch.autograd import pulled_back
from unifops_torch.host import TORCH_DTYPES
from unifops_torch.signatures import builder, flattened, parameters

_library = torch.library.Library("unifops", "DEF")  # type: ignore[no-untyped-call]


class _Operator:
    """`unifops::<op>`, with `<op>_backward` and, for an op with a state, `<op>_in_place`."""

    def __init__(self, op: str) -> None:
        self.op, self._build, self._donated = op, builder(RECORDS[op]), DONATED.get(op, ())
        types = {path: schema for path, schema in parameters(RECORDS[op]) if path != "donate"}
        self.paths = tuple(types)

        def signature(written: Sequence[str] = ()) -> str:
            marks = {path: f"({alias}!)" for path, alias in zip(written, "ab", strict=False)}
            return ", ".join(f"{kind}{marks.get(path, '?')} {path.replace('.', '_')}" for path, kind in types.items())

        self.forward = self._define(op, f"({signature()}) -> Tensor[]", self._run, self._shapes)
        schema = f"(Tensor?[] cotangents, int[] wanted, {signature()}) -> Tensor[]"
        self._backward = self._define(f"{op}_backward", schema, self._gradients, self._gradient_shapes)
        torch.library.register_autograd(self.forward, self._pull_back, setup_context=self._save, lib=_library)
        if self._donated:
            schema = f"({signature(self._donated)}) -> Tensor"
            self.in_place = self._define(f"{op}_in_place", schema, self._overwrite, lambda *all: self._shapes(*all)[0])

    @staticmethod
    def _define(name: str, schema: str, run: Any, shapes: Any) -> Any:
        _library.define(name + schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
        _library.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"unifops::{name}", shapes, lib=_library)
        return getattr(torch.ops.unifops, name).default

    def _record(self, values: Sequence[Any], *, traced: bool = False, donate: bool = False) -> tuple[Call, Any]:
        framework, like = load_framework("torch"), values[0]
        flat = {path: value for path, value in zip(self.paths, values, strict=True) if value is not None}
        if like.is_cpu and not traced:
            flat |= {path: framework.to_numpy(value) for path, value in flat.items() if _is_indices(value)}
        call = Call(self.op, framework, like, framework.dtype_names[like.dtype], like.device.type, False, traced)
        return call, self._build(flat | {"donate": donate})

    def _shapes(self, *values: Any) -> list[Tensor]:
        described = results(*self._record(values, traced=True))
        return [values[0].new_empty(shape, dtype=TORCH_DTYPES[dtype]) for shape, dtype in described]

    def _run(self, *values: Any) -> list[Tensor]:
        result = dispatch(*self._record(values))
        return _fresh(result if isinstance(result, tuple) else [result], values)

    def _overwrite(self, *values: Any) -> Tensor:
        out, *states = dispatch(*self._record(values, donate=True))
        targets = [values[self.paths.index(path)] for path in self._donated]
        (out,) = _fresh([out], values)
        for target, state in zip(targets, states, strict=True):
            if state is not target:
                target.copy_(state)
        return out

    def _save(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
        ctx.scalars = [None if isinstance(each, Tensor) else each for each in inputs]
        if self.op == "fp8_quantize":
            ctx.mark_non_differentiable(output[0])

    def _pull_back(self, ctx: Any, cotangents: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        values = [scalar if each is None else each for each, scalar in zip(ctx.saved_tensors, ctx.scalars, strict=True)]
        wanted = [at for at, needed in enumerate(ctx.needs_input_grad) if needed]
        found = dict(zip(wanted, self._backward(cotangents, wanted, *values), strict=True))
        return tuple(map(found.get, range(len(values))))

    def _gradient_shapes(self, cotangents: Any, wanted: list[int], *values: Any) -> list[Tensor]:
        return [values[at].new_empty(values[at].shape) for at in wanted]

    def _gradients(self, cotangents: list[Tensor | None], wanted: list[int], *values: Any) -> list[Tensor]:
        call, arguments = self._record(values)
        derivative, arrays = derivative_of(call._replace(needs_grad=True), arguments)
        places = [list(arrays).index(self.paths[at]) for at in wanted]
        with _with_autograd(), torch.no_grad():
            found = pulled_back(derivative, list(arrays.values()), cotangents, places)
        return _fresh([found[at] for at in places], (*values, *cotangents))


def _is_indices(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.int64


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


_OPERATORS = {op: _Operator(op) for op in RECORDS}


def staged(call: Call, arguments: Any) -> Any:
    """Put the call into the graph that is being compiled."""
    operator, flat = _OPERATORS[call.op], flattened(arguments)
    values = [flat.get(path) for path in operator.paths]
    if flat.get("donate") and (states := _overwritable(call, arguments, flat)):
        return operator.in_place(*values), *states
    outputs = operator.forward(*values)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _overwritable(call: Call, arguments: Any, flat: Mapping[str, Any]) -> list[Tensor]:
    """The donated arrays, if the new state fits them."""
    states = [flat[path] for path in DONATED[call.op] if path in flat]
    if call.needs_grad or (len(states) > 1 and states[0] is states[1]):
        return []
    for state, (shape, _) in zip(states, results(call, arguments)[1:], strict=False):
        if state.requires_grad or state.shape != shape or not state.is_contiguous():
            return []
    return states
