"""Carries the delta rule's state through the chunks that `delta_chunks` prepared, and its cotangent back.

A program keeps a few columns of one head's state in registers for a whole sequence, and writes their outputs as it
goes, so that the forward pass never stores a chunk's state. It takes them a band of channels at a time, which bounds
the registers that a product's pieces need.

In a matrix product an overflow reaches earlier tokens too, as zero times infinity. It always reaches the final
state as well, so a program that ends on a state that is not finite stores none, and `delta_steps.finish`
does its work again.
"""

import triton
import triton.language as tl

from unifops.cuda.kernels.delta_products import ALL_PIECES, product, times
from unifops.cuda.kernels.delta_scratch import (
    BETAS,
    READ,
    RECALL,
    WRITE,
    entries,
    factors_of,
    square_at,
    state_at,
    value_lines,
)
from unifops.cuda.kernels.delta_tokens import (
    chunk_at,
    clear_padding,
    key_places,
    load_state,
    own_columns,
    rows_at,
    slot_of,
    store_state,
    stored,
    value_places,
)
from unifops.cuda.kernels.language import at, helper, load, store, widen


@helper
def _band(number, plan: tl.constexpr):
    return number * plan.band + tl.arange(0, plan.band)


@helper
def _load_bands(array, head, columns, plan: tl.constexpr):
    bands = ()
    for band in tl.static_range(plan.channels // plan.band):
        bands += (load_state(array, head, _band(band, plan), columns, plan),)
    return bands


@helper
def _store_bands(array, state, head, columns, plan: tl.constexpr):
    for band in tl.static_range(len(state)):
        store_state(array, state[band], head, _band(band, plan), columns, plan)


@helper
def _keep_bands(states, state, slot, columns, plan: tl.constexpr):
    for band in tl.static_range(len(state)):
        tl.store(state_at(states, slot, _band(band, plan)[:, None], columns, plan), state[band])


@helper
def _keys(given, prepared, chunk, band, count: tl.constexpr, plan: tl.constexpr, across: tl.constexpr = False):
    """The pieces of a band of k D, q D or k E, but for its line of factors. `across` gives a column per token.

    Before Hopper, Triton fetches ahead what is loaded transposed, but not what is transposed afterwards.
    """
    head, first, slot = chunk
    if across:
        tokens, channels = tl.arange(0, plan.chunk)[None, :], _band(band, plan)[:, None]
    else:
        tokens, channels = tl.arange(0, plan.chunk)[:, None], _band(band, plan)[None, :]
    if prepared is None:
        return (stored(*key_places(given, rows_at(head, first + tokens), channels, plan)),)
    else:
        pieces = ()
        for index in tl.static_range(count if plan.per_channel else plan.pieces):
            pieces += (tl.load(entries(prepared, slot, index * plan.chunk + tokens, channels, plan.channels)),)
        return pieces


@helper
def _transposed(pieces):
    flipped = ()
    for index in tl.static_range(len(pieces)):
        flipped += (tl.trans(pieces[index]),)
    return flipped


@helper
def _decayed(state, added, chunks, slot, band, plan: tl.constexpr):
    """An explicit fma, or the compiler would leave the sum to the tensor cores, whose truncations would pile up."""
    channels = _band(band, plan)[:, None] if plan.per_channel else 0
    return tl.fma(state[band], tl.load(at(chunks.decays, slot, channels)), added)


@helper
def _sweep(inputs, chunks, head, columns, initial, out, trail, plan: tl.constexpr):
    state = _load_bands(initial, head, columns, plan)
    for number in tl.range(tl.cdiv(head.length, plan.chunk), num_stages=plan.stages, disable_licm=True):
        first, slot = number * plan.chunk, slot_of(head, number, plan)
        rows, chunk = chunk_at(head, first, plan), (head, first, slot)
        recalled, read, keys, advanced = None, None, (), ()
        for band in tl.static_range(len(state)):
            keys += (_keys(inputs.k, chunks.recallers, chunk, band, plan.pieces, plan),)
            recalled = times(keys[band], state[band], plan.pieces, recalled)
            if trail is None:
                readers = _keys(inputs.q, chunks.readers, chunk, band, plan.pieces, plan)
                read = times(readers, state[band], plan.pieces, read)
        betas = factors_of(chunks, slot, BETAS, plan)
        errors = load(*value_places(inputs.v, rows, columns, plan)) - recalled * factors_of(chunks, slot, RECALL, plan)
        errors -= product(tl.load(square_at(chunks.solved, slot, plan)), betas * errors, ALL_PIECES)
        writes = betas * errors
        if trail is None:
            read *= factors_of(chunks, slot, READ, plan)
            read = product(tl.load(square_at(chunks.reads, slot, plan)), writes, ALL_PIECES, read)
            pointers, real = value_places(out, rows, columns, plan)
            store(pointers, read, real)
        else:
            _keep_bands(trail.states, state, slot, columns, plan)
            tl.store(value_lines(trail.errors, slot, columns, plan), errors)
        writes *= factors_of(chunks, slot, WRITE, plan)
        for band in tl.static_range(len(state)):
            if plan.keeps_keys:
                writers = _transposed(keys[band])
            else:
                writers = _keys(inputs.k, chunks.writers, chunk, band, ALL_PIECES, plan, across=True)
            advanced += (_decayed(state, times(writers, writes, ALL_PIECES), chunks, slot, band, plan),)
        state = advanced
    return state


@triton.jit
def forward(inputs, chunks, initial, out, final, spoiled, plan: tl.constexpr):
    head, columns = own_columns(inputs.tokens, plan)
    zero_if_finite = 0.0
    if (head.length > 0) | (not plan.in_place):
        state = _sweep(inputs, chunks, head, columns, initial, out, None, plan)
        for band in tl.static_range(len(state)):
            zero_if_finite += tl.sum(state[band] * 0)
        tl.debug_barrier()  # other threads may have been loading the same state
        if zero_if_finite == 0:
            _store_bands(final, state, head, columns, plan)
    tl.store(at(spoiled, tl.program_id(0)), tl.where(zero_if_finite == 0, 0, 1))


@triton.jit
def retrace(inputs, chunks, initial, trail, plan: tl.constexpr):
    """The forward sweep again, which now leaves each chunk's first state and its errors e."""
    head, columns = own_columns(inputs.tokens, plan)
    _sweep(inputs, chunks, head, columns, initial, None, trail, plan)


@triton.jit(do_not_specialize=["batch"])
def backward(inputs, chunks, d_out, d_final, trail, d_v, d_initial, batch, plan: tl.constexpr):
    """Leaves the cotangents of each chunk's last state and of its writes, the latter through later tokens too."""
    head, columns = own_columns(inputs.tokens, plan)
    d_state, count = _load_bands(d_final, head, columns, plan), tl.cdiv(head.length, plan.chunk)
    for done in tl.range(count, num_stages=plan.stages, disable_licm=True):
        first, slot = (count - 1 - done) * plan.chunk, slot_of(head, count - 1 - done, plan)
        rows, chunk = chunk_at(head, first, plan), (head, first, slot)
        _keep_bands(trail.d_states, d_state, slot, columns, plan)
        d_writes, keys, earlier = None, (), ()
        for band in tl.static_range(len(d_state)):
            keys += (_keys(inputs.k, chunks.writers, chunk, band, plan.pieces, plan),)
            d_writes = times(keys[band], d_state[band], plan.pieces, d_writes)
        d_writes *= factors_of(chunks, slot, WRITE, plan)
        betas, d_read = factors_of(chunks, slot, BETAS, plan), stored(*value_places(d_out, rows, columns, plan))
        d_writes = product(tl.load(square_at(chunks.reads_back, slot, plan)), d_read, plan.pieces, d_writes)
        d_writes -= product(tl.load(square_at(chunks.solved_back, slot, plan)), betas * d_writes, plan.pieces)
        tl.store(value_lines(trail.d_writes, slot, columns, plan), d_writes)
        pointers, real = value_places(d_v, rows, columns, plan)
        store(pointers, betas * d_writes, real)
        d_recalled = -betas * d_writes * factors_of(chunks, slot, RECALL, plan)
        d_read = widen(d_read) * factors_of(chunks, slot, READ, plan)
        for band in tl.static_range(len(d_state)):
            readers = _keys(inputs.q, chunks.readers, chunk, band, plan.pieces, plan, across=True)
            added = times(readers, d_read, plan.pieces)
            if plan.keeps_keys:
                recallers = _transposed(keys[band])
            else:
                recallers = _keys(inputs.k, chunks.recallers, chunk, band, plan.pieces, plan, across=True)
            added = times(recallers, d_recalled, plan.pieces, added)
            earlier += (_decayed(d_state, added, chunks, slot, band, plan),)
        d_state = earlier
    if d_initial is not None:
        _store_bands(d_initial, d_state, head, columns, plan)
    clear_padding(d_v, head, batch, columns, plan)
