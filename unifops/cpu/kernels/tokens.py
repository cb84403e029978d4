"""`unifops.padding.Tokens`, inside a kernel. Kernels visit real tokens only, so padding costs just its zeros."""

from typing import NamedTuple

from unifops.cpu.kernels.native import Ints, inline, routine
from unifops.cpu.kernels.team import Worker, ceil_div, tasks
from unifops.cpu.kernels.tensors import Tensor, fill_zeros, integers, item_size

_CLEARED_PER_TASK = 32


class Tokens(NamedTuple):
    """`order` and `starts` are addresses, and are 0 when every row is whole."""

    batch: int
    time: int
    sequences: int
    packed: int
    order: int
    starts: int


class Sequence(NamedTuple):
    """Sequence `number` has `count` tokens in `row`. `order` is the address of their flat positions, or 0."""

    number: int
    row: int
    count: int  # type: ignore[assignment]
    order: int
    origin: int


@inline
def tokens_before(tokens: Tokens, number: int) -> int:
    return int(integers(tokens.starts)[number]) if tokens.starts else number * tokens.time


@inline
def sequence_at(tokens: Tokens, number: int) -> Sequence:
    first, row = tokens_before(tokens, number), 0 if tokens.packed else number
    count = tokens_before(tokens, number + 1) - first
    return Sequence(number, row, count, tokens.order + 8 * first if tokens.starts else 0, row * tokens.time)


@routine
def longest(tokens: Tokens) -> int:
    most = 0
    for number in range(tokens.sequences):
        most = max(most, sequence_at(tokens, number).count)
    return most


@inline
def time_of(sequence: Sequence, rank: int) -> int:
    """Where in its row the sequence's token number `rank` lies."""
    return int(integers(sequence.order)[rank]) - sequence.origin if sequence.order else rank


@inline
def bisect(starts: Ints, count: int, index: int) -> int:
    """The last of `count` ascending starts that is at most `index`."""
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if starts[middle] <= index else (low, middle)
    return low


@inline
def locate(tokens: Tokens, index: int) -> tuple[Sequence, int]:
    """The sequence and rank of real token number `index`, counting through all sequences."""
    number = bisect(integers(tokens.starts), tokens.sequences, index) if tokens.starts else index // tokens.time
    return sequence_at(tokens, number), index - tokens_before(tokens, number)


@routine
def clear_padding(worker: Worker, tokens: Tokens, out: Tensor) -> None:
    """A phase that zeroes the padded positions of a contiguous `(batch, time, ...)` output."""
    real, positions = tokens_before(tokens, tokens.sequences), tokens.batch * tokens.time
    size = out.shape[2] * max(out.shape[3], 1) * item_size(out)
    for task in tasks(worker, ceil_div(positions - real, _CLEARED_PER_TASK)):
        first = real + task * _CLEARED_PER_TASK
        for index in range(first, min(first + _CLEARED_PER_TASK, positions)):
            fill_zeros(out.address + integers(tokens.order)[index] * size, size)
