"""Transposes parts of arrays whose rows are neighbours in memory, so that kernels can read dense rows."""

from collections.abc import Callable

from unifops.cpu.kernels.native import (
    I1,
    I8,
    I16,
    I32,
    Floats,
    constant,
    inline,
    loop,
    primitive,
    read,
    read_masked,
    routine,
    shuffle,
    switch,
    write,
    write_masked,
)
from unifops.cpu.kernels.simd import where
from unifops.cpu.kernels.tensors import (
    CACHE_LINE,
    Row,
    Tensor,
    address_of,
    copy_row,
    given,
    is_dense,
    item_size,
    prefetch,
    row,
    skip,
)
from unifops.cpu.kernels.tile import transposed
from unifops.cpu.target import LANES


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
    packed = (length * size & -4 * LANES) // size
    for first in range(0, runs & -LANES, LANES):
        for ahead in range(first + LANES, min(first + 2 * LANES, runs) if source.step > CACHE_LINE else 0):
            prefetch(Row(skip(source, ahead).address, source.kind, size), length)
        lines = Row(target.address + first * size, target.kind, target.step)
        for at in range(0, packed, 4 * LANES // size):
            _turn_packed(skip(lines, at), skip(source, first), at)
        for at in range(packed, whole, LANES):
            _turn_square(skip(lines, at), skip(source, first), at)
    for at in range(length):
        first = runs & -LANES if at < whole else 0
        if first < runs:
            rest = Row(skip(source, first).address + at * size, source.kind, source.step)
            copy_row(Row(skip(target, at).address + first * size, source.kind, size), rest, runs - first)


def _turner(packed: bool) -> Callable[[Row, Row, int], None]:
    """`LANES` runs at a time, with one element to a 32-bit lane, or if `packed` as many as fit."""

    @primitive
    def turn_lanes(target: Row, source: Row, at: int) -> None:
        for size, element in switch(item_size(source), {1: (1, I8), 2: (2, I16), 4: (4, I32)}):
            count = 4 // size if packed else 1
            runs = [read(skip(source, run).address + at * size, element, count * LANES) for run in range(LANES)]
            turned = transposed([run.view(I32) if packed else run.to(I32, signed=False) for run in runs])
            for index, vector in enumerate(turned):
                for part in range(count):
                    line = shuffle(vector.view(element), range(part, 4 // size * LANES, 4 // size))
                    write(skip(target, index * count + part).address, line)

    return turn_lanes


_turn_square, _turn_packed = _turner(packed=False), _turner(packed=True)


@routine
def copy_column(target: Row, source: Row, count: int) -> None:
    """`copy_row`, but quicker where either is a column of a narrow matrix, as in a conv state with channels first."""
    size = item_size(target)
    stride, whole = max(target.step, source.step), count & -LANES
    fits = given(source) and size in (2, 4) and stride in (3 * size, 4 * size)
    if not (fits and min(target.step, source.step) in (size, stride)):
        return copy_row(target, source, count)
    _copy_spaced(target, source, whole, stride)
    return copy_row(skip(target, whole), skip(source, whole), count - whole)


@primitive
def _copy_spaced(target: Row, source: Row, count: int, stride: int) -> None:
    """Masks keep the elements in between from being read or written."""
    layouts = {gap * size: (gap, element) for gap in (3, 4) for size, element in ((2, I16), (4, I32))}
    for gap, element in switch(stride, layouts):
        lanes, dense = (
            gap * LANES,
            where(is_dense(target), constant(2, I8), where(is_dense(source), constant(1, I8), 0)),
        )
        mask = constant([int(lane % gap == 0) for lane in range(lanes)], I1, lanes)
        for gathers, scatters in switch(dense, {0: (True, True), 1: (False, True), 2: (True, False)}):
            for at in loop(0, count, LANES):
                old, new = skip(source, at).address, skip(target, at).address
                values = read_masked(old, element, mask) if gathers else read(old, element, LANES)
                values = shuffle(values, range(0, lanes, gap)) if gathers else values
                if scatters:
                    write_masked(new, shuffle(values, [lane // gap for lane in range(lanes)]), mask)
                else:
                    write(new, values)
