"""Tells which operators of a lowered program run in a delegate."""

from collections import Counter
from typing import Any, NamedTuple

from torch.fx import GraphModule

from unifops_torch.lowering.graphs import graph_modules


class Delegation(NamedTuple):
    """Operators, counted by name. One in the body of a loop or a branch counts once.

    Attributes:
        calls: The calls to a delegate.
        delegated: What those run.
        portable: What is left to ExecuTorch's own kernels.
    """

    calls: int
    delegated: Counter[str]
    portable: Counter[str]

    def __str__(self) -> str:
        names = sorted(self.delegated | self.portable)
        rows = [("operator", "delegated", "portable"), *((n, self.delegated[n], self.portable[n]) for n in names)]
        rows.append((f"all, in {self.calls} delegate calls", self.delegated.total(), self.portable.total()))
        return "\n".join("{:<32}{:>10}{:>10}".format(*row) for row in rows)


def delegation(program: Any) -> Delegation:
    """What became of the operators in a result of `to_executorch`."""
    calls, delegated, portable = 0, Counter[str](), Counter[str]()
    for module in graph_modules(program.exported_program().graph_module):
        portable.update(_operators(module))
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", None) == "executorch_call_delegate":
                calls += 1
                delegated.update(_operators(getattr(module, node.args[0].target).original_module.graph_module))
    return Delegation(calls, delegated, portable)


def _operators(module: GraphModule) -> list[str]:
    """Those on tensors, and not the bookkeeping between them."""
    names = [node.target._schema.name for node in module.graph.nodes if hasattr(node.target, "_schema")]
    return [name.split("::")[1] for name in names if not name.startswith(("executorch_prim", "aten::sym_"))]
