"""The stages of `to_edge_transform_and_lower`, taken one at a time so that sizes can be pinned between them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from executorch import exir
from executorch.exir.program._program import _generate_edge_program
from executorch.exir.tracer import _default_decomposition_table
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram

from unifops_torch.lowering.emitting import mended_control_flow
from unifops_torch.lowering.float8 import hold_as_bytes
from unifops_torch.lowering.graphs import graph_modules
from unifops_torch.lowering.partitioner import NestedPartitioner
from unifops_torch.lowering.pinning import pinned_sizes, unpinning
from unifops_torch.lowering.products import reshape_products
from unifops_torch.lowering.tidying import tidy


def lowered(program: ExportedProgram, config: Any) -> Any:
    """Uses `program` up."""
    values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    if (mode := detect_fake_mode(values)) and mode.shape_env:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()  # which `torch.onnx.export` leaves on a program
    hold_as_bytes(program)
    reshape_products(program)
    partitioner, config = NestedPartitioner(), config or exir.ExecutorchBackendConfig()
    whole, takes = partitioner.ops_to_not_decompose(program)
    program = _decomposed(program, whole, takes)
    # The runtime has these two, but the verifier does not know it.
    settings = exir.EdgeCompileConfig(preserve_ops=whole, _core_aten_ops_exception_list=[torch.sym_max, torch.sym_min])
    with pinned_sizes(program.graph_module), mended_control_flow():
        edge = exir.EdgeProgramManager(_generate_edge_program(settings, program, preserve_ops=whole), None, settings)
        edge = edge.transform([tidy]).to_backend(partitioner)
        return edge.to_executorch(replace(config, to_out_var_pass=unpinning(config.to_out_var_pass)))


def _decomposed(program: ExportedProgram, whole: list[Any], takes: Callable[..., bool]) -> ExportedProgram:
    """Operators that XNNPACK has `whole`, such as `linear`, stay so wherever it `takes` them."""
    table = _default_decomposition_table()
    parts = {op: table.pop(op) for op in whole if op in table}
    for module in graph_modules(program.graph_module):
        for node in module.graph.nodes:
            if node.target in parts and not (module is program.graph_module and takes(node)):
                node.target = _as_function(parts[node.target])
        module.recompile()
    decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed


def _as_function(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    def decomposed(*args: Any, **kwargs: Any) -> Any:
        return decomposition(*args, **kwargs)

    return decomposed
