"""Transposes parts of arrays whose rows are neighbours in memory, so that kernels can read dense rows."""

from unifops.cpu.kernels.native import I8, I16, I32, Floats, inline, primitive, read, routine, switch, write
from unifops.cpu.kernels.tensors import (
    CACHE_LINE,
    Row,
    Tensor,
    address_of,
    copy_row,
    is_dense,
    item_size,
    prefetch,
    row,
    skip,
)
from unifops.cpu.kernels.tile import transposed
from unifops.cpu.target import LANES

_ELEMENTS = {1: I8, 2: I16, 4: I32}


@inline
def is_transposed(stack: Tensor) -> bool:
    """Whether the columns of these matrices are dense, and their rows are not."""
    return is_dense(row(stack, 0)) and not is_dense(row(stack, 0, 0)) and item_size(stack) <= 4


@inline
def densified(stack: Tensor, matrix: int, top: int, rows: int, left: int, width: int, room: Floats) -> Tensor:
    """`stack`, or if it is transposed, a stand-in for this part of it. `room` takes `rows * width` elements."""
    if not is_transposed(stack):
        return stack
    size = item_size(stack)
    turn(Row(address_of(room), stack.kind, width * size), skip(row(stack, matrix, top), left), width, rows)
    origin = address_of(room) - (top * width + left) * size
    return Tensor(origin, stack.kind, size, stack.shape, (0, width, 1, 0))


@routine
def turn(target: Row, source: Row, runs: int, length: int) -> None:
    """Transpose, bit for bit. Each element of either row starts a dense run: `runs` of `length` in the source."""
    size, whole = item_size(source), length & -LANES
    for first in range(0, runs & -LANES, LANES):
        for ahead in range(first + LANES, min(first + 2 * LANES, runs) if source.step > CACHE_LINE else 0):
            prefetch(Row(skip(source, ahead).address, source.kind, size), length)
        for at in range(0, whole, LANES):
            _turn_square(skip(target, at).address + first * size, target.step, skip(source, first), at * size)
    for at in range(length):
        first = runs & -LANES if at < whole else 0
        rest = Row(skip(source, first).address + at * size, source.kind, source.step)
        if first < runs:
            copy_row(Row(skip(target, at).address + first * size, source.kind, size), rest, runs - first)


@primitive
def _turn_square(target: int, target_step: int, source: Row, offset: int) -> None:
    for element in switch(item_size(source), _ELEMENTS):
        runs = [read(skip(source, run).address + offset, element, LANES).to(I32, signed=False) for run in range(LANES)]
        for index, vector in enumerate(transposed(runs)):
            write(target + index * target_step, vector.to(element))
