"""Reads one head's tokens for the delta rule. A rank that is not a real token neither writes nor decays."""

from typing import Any, NamedTuple

import triton.language as tl

from unifops.cuda.kernels.language import at, helper, load
from unifops.cuda.kernels.tokens import locate, padding, span, tile_of

L2_EPSILON = tl.constexpr(1e-6)
_CLEARED_AT_ONCE = tl.constexpr(16)


class Head(NamedTuple):
    """One value head of one sequence."""

    tokens: Any
    sequence: Any
    start: Any
    length: Any
    number: Any


class Rows(NamedTuple):
    """Where some of a head's tokens lie. `times` and `real` are columns, or scalars."""

    row: Any
    times: Any
    real: Any
    head: Any


@helper
def head_of(tokens, sequence, number):
    start, length = span(tokens, sequence)
    return Head(tokens, sequence, start, length, number)


@helper
def own_columns(tokens, plan: tl.constexpr):
    """For a program that follows a whole sequence: its head, and some of the state's columns."""
    block, rest = tl.program_id(0) % plan.blocks, tl.program_id(0) // plan.blocks
    columns = block * plan.columns + tl.arange(0, plan.columns)
    return head_of(tokens, rest // plan.heads, rest % plan.heads), columns


@helper
def own_chunk(tokens, slot, plan: tl.constexpr):
    """For a program that has one chunk: its head, and the chunk's first rank."""
    sequence, first = tile_of(tokens, slot // plan.heads, plan.chunk)
    return head_of(tokens, sequence, slot % plan.heads), first


@helper
def slot_of(head, number, plan: tl.constexpr):
    """The inverse of `own_chunk`, for a head's chunk with this number."""
    if head.tokens.packed is None:
        opening = head.sequence * ((head.tokens.time + plan.chunk - 1) // plan.chunk)
    else:
        opening = (head.start // plan.chunk + head.sequence).to(tl.int32)
    return (opening + number) * plan.heads + head.number


@helper
def rows_at(head, ranks):
    real = ranks < head.length
    row, times = locate(head.tokens, head.sequence, head.start, ranks, real)
    return Rows(row, times, real, head.number)


@helper
def token_at(head, rank):
    """One that is known to be real."""
    row, time = locate(head.tokens, head.sequence, head.start, tl.cast(rank, tl.int32), True)
    return Rows(row, time, True, head.number)


@helper
def chunk_at(head, first, plan: tl.constexpr):
    return rows_at(head, first + tl.arange(0, plan.chunk)[:, None])


@helper
def key_places(array, rows, channels, plan: tl.constexpr):
    """Pointers into an array like `k`, and their mask."""
    return at(array, rows.row, rows.times, rows.head // plan.group, channels), rows.real & (channels < plan.key_dim)


@helper
def value_places(array, rows, columns, plan: tl.constexpr):
    return at(array, rows.row, rows.times, rows.head, columns), rows.real & (columns < plan.value_dim)


@helper
def _state_places(array, head, channels, columns, plan: tl.constexpr):
    inside = (channels[:, None] < plan.key_dim) & (columns < plan.value_dim)
    return at(array, head.sequence, head.number, channels[:, None], columns), inside


@helper
def gate_places(array, rows, channels, plan: tl.constexpr):
    if plan.per_channel:
        return at(array, rows.row, rows.times, rows.head, channels), rows.real & (channels < plan.key_dim)
    else:
        return at(array, rows.row, rows.times, rows.head), rows.real


@helper
def stored(pointers, mask):
    """In the array's own dtype, which the tensor cores take in the fewest pieces."""
    return tl.load(pointers, mask, other=0)


@helper
def load_state(state, head, channels, columns, plan: tl.constexpr):
    if state is None:
        return tl.zeros((channels.shape[0], plan.columns), tl.float32)
    else:
        return load(*_state_places(state, head, channels, columns, plan))


@helper
def store_state(state, values, head, channels, columns, plan: tl.constexpr):
    pointers, inside = _state_places(state, head, channels, columns, plan)
    tl.store(pointers, values, inside)


@helper
def load_betas(inputs, rows):
    return load(at(inputs.beta, rows.row, rows.times, rows.head), rows.real)


@helper
def load_decays(inputs, rows, channels, plan: tl.constexpr):
    if inputs.gate is None:
        return tl.full(rows.times.shape, 1, tl.float32)
    else:
        pointers, real = gate_places(inputs.gate, rows, channels, plan)
        gates = load(pointers, real)
        if plan.gate_is_log:
            return _exp(gates)
        else:
            return tl.where(real, gates, 1)


@helper
def _exp(x):
    """The GPU's own is 2 ulp off, and a state would gather that error from each token while it barely decays."""
    series = 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(tl.abs(x) < 1 / 8, series, tl.exp(x))


@helper
def norm_factor(squares, plan: tl.constexpr):
    """What a key or query is to be multiplied by, given the sum of its squares."""
    if plan.qk_l2norm:
        return tl.rsqrt(squares + L2_EPSILON)
    else:
        return tl.full(squares.shape, 1, tl.float32)


@helper
def clear_padding(out, head, batch, columns, plan: tl.constexpr):
    """A sequence clears its row's padding, and packed ones take turns at theirs."""
    tokens = head.tokens
    if tokens.starts is not None:
        if tokens.packed is None:
            row, turn, turns, filled = head.sequence, 0, 1, head.length
        else:
            row, turn, turns, filled = 0, head.sequence, tokens.packed, tl.load(tokens.starts + tokens.packed)
        for block in range(turn, tl.cdiv(tokens.time - filled, _CLEARED_AT_ONCE), turns):
            ranks = block * _CLEARED_AT_ONCE + tl.arange(0, _CLEARED_AT_ONCE)[:, None]
            times, exists = padding(tokens, row, batch, ranks)
            pointers, inside = value_places(out, Rows(row, times, exists, head.number), columns, plan)
            tl.store(pointers, 0, inside)
