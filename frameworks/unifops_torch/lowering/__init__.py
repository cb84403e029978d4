"""Lowers an exported program to ExecuTorch, with XNNPACK as the delegate."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch.export import ExportedProgram

from unifops_torch.lowering.report import Delegation, delegation

__all__ = ["Delegation", "delegation", "to_executorch"]


@torch.no_grad()
def to_executorch(exported_program: ExportedProgram, *, config: Any = None) -> Any:
    """Lower the result of `torch.export.export`, which is left as it was. The device needs no custom operator.

    Args:
        exported_program: Memory is planned for the largest inputs, so each dynamic `Dim` needs a `max`.
        config: An `ExecutorchBackendConfig`.

    Returns:
        ExecuTorch's program, whose `buffer` is the .pte file. It takes and gives float8 tensors as uint8.
    """
    if find_spec("executorch") is None:
        raise ModuleNotFoundError(
            "to_executorch needs ExecuTorch: pip install 'unifops[executorch]'", name="executorch"
        )
    if not isinstance(exported_program, ExportedProgram):
        got = type(exported_program).__name__
        raise TypeError(f"to_executorch: exported_program must be the result of torch.export.export, got {got}")
    _require_bounds(exported_program)
    from unifops_torch.lowering.pipeline import lowered

    weights = *exported_program.state_dict.values(), *exported_program.constants.values()
    return lowered(copy.deepcopy(exported_program, {id(each): each for each in weights}), config)


def _require_bounds(program: ExportedProgram) -> None:
    """ExecuTorch would take the example's size as the limit, and say so only when a longer input came."""
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and not size.node.shape_env.bound_sympy(size.node.expr).upper.is_Integer:
                reason = "must have a largest size, as in Dim('time', max=2048), got none"
                raise ValueError(f"to_executorch: axis {axis} of {node.name} {reason}")
