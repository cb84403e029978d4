"""Moves rows whose elements lie far apart while the rows themselves are neighbours, as in a transposed array.

Each column is then a dense run, so a square of them can be moved by vectors and turned in registers.
Scratch must have room for a multiple of `LANES` rows and columns.
"""

from unifops.cpu.kernels.native import Floats, inline, routine
from unifops.cpu.kernels.system import stack_words
from unifops.cpu.kernels.tensors import Row, address_of, fill_zeros, floats, is_dense, item_size, narrow, skip, widen
from unifops.cpu.kernels.tile import transpose
from unifops.cpu.target import LANES

_RUN = 64


@inline
def is_transposed(elements: Row, row_step: int) -> bool:
    return row_step == item_size(elements) and not is_dense(elements)


@inline
def _run(first: Row, column: int, top: int) -> Row:
    return skip(Row(skip(first, column).address, first.kind, item_size(first)), top)


@routine
def widen_columns(target: Floats, pitch: int, first: Row, rows: int, count: int) -> None:
    """Convert `count` elements each of `rows` rows, from `first` on, to float32 rows `pitch` apart."""
    runs = floats(address_of(stack_words(LANES * _RUN // 2)))
    for left in range(0, count, LANES):
        if left + LANES > count:
            fill_zeros(address_of(runs), 4 * LANES * _RUN)
        for top in range(0, rows, _RUN):
            for lane in range(min(LANES, count - left)):
                widen(runs + lane * _RUN, _run(first, left + lane, top), min(_RUN, rows - top))
            for at in range(0, min(_RUN, rows - top), LANES):
                transpose(target + ((top + at) * pitch + left), pitch, runs + at, _RUN)


@routine
def narrow_columns(first: Row, source: Floats, pitch: int, rows: int, count: int) -> None:
    """The inverse of `widen_columns`."""
    runs = floats(address_of(stack_words(LANES * _RUN // 2)))
    for left in range(0, count, LANES):
        for top in range(0, rows, _RUN):
            for at in range(0, min(_RUN, rows - top), LANES):
                transpose(runs + at, _RUN, source + ((top + at) * pitch + left), pitch)
            for lane in range(min(LANES, count - left)):
                narrow(_run(first, left + lane, top), runs + lane * _RUN, min(_RUN, rows - top))
