"""Carries the delta rule's state through the chunks that `delta_chunks` prepared, and its cotangent back.

A program keeps a few columns of one head's state in registers for a whole sequence, and writes their outputs as it
goes, so that the forward pass never stores a chunk's state.

In a matrix product an overflow reaches earlier tokens too, as zero times infinity. It always reaches the final
state as well, so a program that ends on a state that is not finite does its work again, a token at a time.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.delta_chunks import BETAS, READ, RECALL, WRITE, factors_at, lines_at, square_at
from unifops.cuda.kernels.delta_products import ALL_PIECES, product
from unifops.cuda.kernels.delta_steps import take_steps
from unifops.cuda.kernels.delta_tokens import (
    chunk_at,
    clear_padding,
    first_chunk,
    key_places,
    load_state,
    own_columns,
    store_state,
    stored,
    value_places,
)
from unifops.cuda.kernels.language import at, helper, load, store, widen


@helper
def _keys(given, decayed, rows, index, head, plan: tl.constexpr):
    """A chunk's keys or queries, but for their line of factors."""
    channels = tl.arange(0, plan.channels)[None, :]
    if plan.per_channel:
        return tl.load(lines_at(decayed, index, head, channels, plan))
    else:
        return stored(*key_places(given, rows, channels, plan))


@helper
def _factors(chunks, index, head, line, plan: tl.constexpr):
    return tl.load(factors_at(chunks, index, head, line, plan))


@helper
def _decayed(state, added, chunks, index, head, plan: tl.constexpr):
    """An explicit fma, or the compiler would leave the sum to the tensor cores, whose truncations would pile up."""
    channels = tl.arange(0, plan.channels)[:, None] if plan.per_channel else 0
    return tl.fma(state, tl.load(at(chunks.decays, index, head.number, channels)), added)


@helper
def _sweep(inputs, chunks, head, columns, initial, out, trail, plan: tl.constexpr):
    state, opening = load_state(initial, head, columns, plan), first_chunk(head, plan)
    for number in tl.range(tl.cdiv(head.length, plan.chunk), num_stages=plan.stages):
        rows, index = chunk_at(head, number * plan.chunk, plan), opening + number
        betas = _factors(chunks, index, head, BETAS, plan)
        recalled = product(_keys(inputs.k, chunks.recallers, rows, index, head, plan), state, plan.pieces)
        errors = load(*value_places(inputs.v, rows, columns, plan))
        errors -= recalled * _factors(chunks, index, head, RECALL, plan)
        errors -= product(tl.load(square_at(chunks.solved, index, head, plan)), betas * errors, ALL_PIECES)
        writes = betas * errors
        if trail is None:
            read = product(_keys(inputs.q, chunks.readers, rows, index, head, plan), state, plan.pieces)
            read *= _factors(chunks, index, head, READ, plan)
            pointers, real = value_places(out, rows, columns, plan)
            store(
                pointers, product(tl.load(square_at(chunks.reads, index, head, plan)), writes, ALL_PIECES, read), real
            )
        else:
            store_state(trail.states, state, index, head, columns, plan)
            tl.store(lines_at(trail.errors, index, head, columns, plan), errors)
        writers = tl.trans(_keys(inputs.k, chunks.writers, rows, index, head, plan))
        added = product(writers, writes * _factors(chunks, index, head, WRITE, plan), ALL_PIECES)
        state = _decayed(state, added, chunks, index, head, plan)
    return state


@triton.jit(do_not_specialize=["batch"])
def forward(inputs, chunks, initial, out, final, batch, plan: tl.constexpr):
    head, columns = own_columns(inputs.tokens, plan)
    if (head.length > 0) | (not plan.in_place):
        state = _sweep(inputs, chunks, head, columns, initial, out, None, plan)
        tl.debug_barrier()  # both branches may store where other threads have just loaded or stored
        if tl.sum(state * 0) == 0:
            store_state(final, state, head.sequence, head, columns, plan)
        else:
            take_steps(inputs, head, columns, initial, out, final, plan)
    clear_padding(out, head, batch, columns, plan)


@triton.jit
def retrace(inputs, chunks, initial, trail, plan: tl.constexpr):
    """The forward sweep again, which now leaves each chunk's first state and its errors e."""
    head, columns = own_columns(inputs.tokens, plan)
    _sweep(inputs, chunks, head, columns, initial, None, trail, plan)


@triton.jit(do_not_specialize=["batch"])
def backward(inputs, chunks, d_out, d_final, trail, d_v, d_initial, batch, plan: tl.constexpr):
    """Leaves the cotangents of each chunk's last state and of its writes, the latter through later tokens too."""
    head, columns = own_columns(inputs.tokens, plan)
    d_state, opening = load_state(d_final, head, columns, plan), first_chunk(head, plan)
    count = tl.cdiv(head.length, plan.chunk)
    for done in tl.range(count, num_stages=plan.stages):
        number = count - 1 - done
        rows, index = chunk_at(head, number * plan.chunk, plan), opening + number
        betas, d_read = _factors(chunks, index, head, BETAS, plan), stored(*value_places(d_out, rows, columns, plan))
        store_state(trail.d_states, d_state, index, head, columns, plan)
        d_writes = product(_keys(inputs.k, chunks.writers, rows, index, head, plan), d_state, plan.pieces)
        d_writes *= _factors(chunks, index, head, WRITE, plan)
        d_writes = product(tl.trans(tl.load(square_at(chunks.reads, index, head, plan))), d_read, plan.pieces, d_writes)
        solved = tl.trans(tl.load(square_at(chunks.solved, index, head, plan)))
        d_writes -= product(solved, betas * d_writes, plan.pieces)
        tl.store(lines_at(trail.d_writes, index, head, columns, plan), d_writes)
        d_values = betas * d_writes
        pointers, real = value_places(d_v, rows, columns, plan)
        store(pointers, d_values, real)
        readers = tl.trans(_keys(inputs.q, chunks.readers, rows, index, head, plan))
        added = product(readers, widen(d_read) * _factors(chunks, index, head, READ, plan), plan.pieces)
        recallers = tl.trans(_keys(inputs.k, chunks.recallers, rows, index, head, plan))
        added = product(recallers, -d_values * _factors(chunks, index, head, RECALL, plan), plan.pieces, added)
        d_state = _decayed(d_state, added, chunks, index, head, plan)
    if d_initial is not None:
        store_state(d_initial, d_state, head.sequence, head, columns, plan)
    clear_padding(d_v, head, batch, columns, plan)
