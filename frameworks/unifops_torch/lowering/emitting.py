"""Mends the instructions that ExecuTorch emits for loops and branches, with its standard operators."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from executorch.exir.emit._emitter import _Emitter
from executorch.exir.schema import EValue, Instruction, Int, IntList, KernelCall, MoveCall, Null, TensorShapeDynamism
from torch.utils._pytree import tree_leaves

_emit_cond, _emit_scan, _emit_view = _Emitter._emit_cond, _Emitter._emit_scan, _Emitter._emit_view


def mended_control_flow() -> AbstractContextManager[object]:
    return mock.patch.multiple(
        _Emitter, _emit_cond=_emit_copying_cond, _emit_scan=_emit_resizing_scan, _emit_view=_emit_filled_view
    )


def _emit_filled_view(emitter: Any, args: tuple[Any, ...]) -> Any:
    """ExecuTorch points a static view of a loop's operand at memory that it sets aside for it, but never fills."""
    count = len(emitter.chain.instructions)
    view = _emit_view(emitter, args)
    elided = len(emitter.chain.instructions) == count
    if elided and view.tensor.allocation_info not in (None, args[0].tensor.allocation_info):
        shape = _value(emitter, IntList([_value(emitter, Int(size)) for size in view.tensor.sizes]))
        emitter.chain.instructions.append(_call(emitter, "view_copy", "out", args[0].id, shape, view.id, view.id))
    return view


def _emit_copying_cond(emitter: Any, args: tuple[Any, ...], results: list[Any]) -> Any:
    """ExecuTorch leaves a branch's results in memory that all bodies share, for the next one to overwrite."""
    instructions, start = emitter.chain.instructions, len(emitter.chain.instructions)
    emitted = _emit_cond(emitter, args, results)
    tensors = {each.id for each in tree_leaves(results) if each.tensor is not None}
    for at in range(start, len(instructions)):
        if isinstance(move := instructions[at].instr_args, MoveCall) and move.move_to in tensors:
            instructions[at] = _copy(emitter, move.move_from, move.move_to)
    return emitted


def _emit_resizing_scan(emitter: Any, args: tuple[Any, ...], results: list[Any]) -> Any:
    """ExecuTorch keeps a loop's state and outputs at their largest shape, and so fails on any other batch."""
    instructions, carries = emitter.chain.instructions, len(args[1])
    start = len(instructions) + 1  # the first reads the count, and each of the next starts a carry
    emitted = _emit_scan(emitter, args, results)
    for at, (initial, carry) in enumerate(zip(args[1], results[:carries], strict=True), start):
        instructions[at] = _copy(emitter, initial.id, carry.id)
    # No jump leads past the instructions that stack the outputs, so more can go among them.
    stacking, _ = emitter._get_operator(name="executorch_prim::et_copy_index", overload="tensor")
    places = [at for at, each in enumerate(instructions) if getattr(each.instr_args, "op_index", None) == stacking]
    for at in reversed(places[len(places) - len(results[carries:]) :]):
        instructions[at:at] = _shaping(emitter, *instructions[at].instr_args.args[:2])
    return emitted


def _shaping(emitter: Any, stack: int, output: int) -> list[Any]:
    """Shapes `stack` for one `output`. `empty` leaves its memory as it is."""
    tensor = emitter.emitter_state.values[stack].val
    if tensor.shape_dynamism == TensorShapeDynamism.STATIC:
        return []
    sizes = [_value(emitter, Int(1)) for _ in tensor.sizes]
    reads = [
        _call(emitter, "sym_size", "int", output, _value(emitter, Int(axis)), size)
        for axis, size in enumerate(sizes[1:])
    ]
    shape, layout = _value(emitter, IntList(sizes)), _value(emitter, Null())
    return [*reads, _call(emitter, "empty", "out", shape, layout, stack, stack)]


def _copy(emitter: Any, source: int, target: int) -> Any:
    """Gives `target` the shape too."""
    return _call(emitter, "alias_copy", "out", source, target, target)


def _value(emitter: Any, value: Any) -> int:
    return int(emitter._emit_evalue(EValue(value)).id)


def _call(emitter: Any, name: str, overload: str, *values: int) -> Any:
    index, _ = emitter._get_operator(name=f"aten::{name}", overload=overload)
    return Instruction(KernelCall(op_index=index, args=list(values)))
