"""Chooses what XNNPACK runs."""

import copy
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.partitioner import PartitionResult
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from unifops_torch.lowering.graphs import graph_modules

_MOST_AXES = 6


class _Limits:
    """Corrects the rules for what XNNPACK can take.

    They let through more axes than it loads, and refuse a size with no example value though a bound is enough.
    """

    def _check_inputs_are_valid_dtypes(self, node: Node, valid_dtypes: Any) -> bool:
        values = [each.meta.get("val") for each in node.all_input_nodes]
        tensors = [each for each in values if isinstance(each, Tensor)]
        if any(getattr(each, "ndim", 0) > _MOST_AXES for each in (*tensors, node.meta.get("val"))):
            return False
        if len(tensors) < len(values) or not has_free_unbacked_symbols(tensors):
            return bool(super()._check_inputs_are_valid_dtypes(node, valid_dtypes))  # type: ignore[misc]
        dtypes = {each.dtype for each in tensors}
        return len(dtypes) == 1 and dtypes <= valid_dtypes


class NestedPartitioner(XnnpackPartitioner):  # type: ignore[misc]
    """XNNPACK's own does not look inside loops and branches."""

    def __init__(self) -> None:
        super().__init__([type(each.__name__, (_Limits, each), {}) for each in ALL_PARTITIONER_CONFIGS])

    def partition(self, exported_program: ExportedProgram) -> Any:
        tags: dict[str, Any] = {}
        for module in graph_modules(exported_program.graph_module):
            program = copy.copy(exported_program)
            if module is not exported_program.graph_module:
                program._graph_module, program._graph_signature = module, ExportGraphSignature([], [])
            for partition in self.generate_partitions(program):
                tags[tag := f"tag{len(tags)}"] = self.delegation_spec
                for node in partition.nodes:
                    node.meta["delegation_tag"] = tag
        return PartitionResult(exported_program, tags)
