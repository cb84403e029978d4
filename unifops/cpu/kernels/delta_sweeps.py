"""The delta rule's passes over a strip of the state's columns, for tokens that are staged in float32.

One sweep per token updates the strip, reads the output, and reads with the next token's key: three multiply-adds
per element. A per-head decay would make it four, so it is owed as one factor on the whole state instead, and is paid
only when that factor nears the edge of a safe range.
"""

from typing import NamedTuple

from unifops.cpu.kernels.native import F32, Floats, Vec, constant, inline, primitive, read
from unifops.cpu.kernels.simd import dot, fma, load, load_strip, splat_strip, store
from unifops.cpu.target import LANES, REGISTERS

WIDE_STRIP = REGISTERS // 4 * LANES

# What each token's sweep needs beside its rows: factors on the key's read, the write and the output, and a flag.
ON_READ, ON_WRITE, ON_OUTPUT, DECAYS, FACTORS = range(5)


class Block(NamedTuple):
    """A block of tokens, a row each. `readers` are the keys times any per-channel decays. Outputs replace `values`."""

    key_dim: int
    key_pitch: int
    value_pitch: int
    queries: Floats
    keys: Floats
    readers: Floats
    decays: Floats
    values: Floats
    factors: Floats


class Strip(NamedTuple):
    """Some columns of a state."""

    start: Floats
    pitch: int


@inline
def first_read(block: Block, source: Strip) -> Vec:
    recalled = splat_strip(0)
    for channel in range(block.key_dim):
        recalled = fma(block.readers[channel], load_strip(source.start + channel * source.pitch), recalled)
    return recalled


@inline
def advance(block: Block, index: int, following: int, column: int, recalled: Vec, source: Strip, target: Strip) -> Vec:
    """Apply token `index`, whose key reads `recalled` from the strip. Returns what token `following` then reads."""
    factors, value = block.factors + index * FACTORS, block.values + (index * block.value_pitch + column)
    write = fma(factors[ON_READ], recalled, load_strip(value)) * factors[ON_WRITE]
    at, reader = index * block.key_pitch, block.readers + following * block.key_pitch
    if factors[DECAYS]:
        output, recalled = _sweep(block, at, reader, source, target, write, block.decays + at)
    else:
        output, recalled = _sweep(block, at, reader, source, target, write, None)
    store(value, output * factors[ON_OUTPUT])
    return recalled


@inline
def _sweep(
    block: Block, at: int, reader: Floats, source: Strip, target: Strip, write: Vec, decays: Floats | None
) -> tuple[Vec, Vec]:
    key, query = block.keys + at, block.queries + at
    output, recalled = splat_strip(0), splat_strip(0)
    for channel in range(block.key_dim):
        state = load_strip(source.start + channel * source.pitch)
        if decays is not None:
            state = state * decays[channel]
        state = fma(key[channel], write, state)
        store(target.start + channel * target.pitch, state)
        output, recalled = fma(query[channel], state, output), fma(reader[channel], state, recalled)
    return output, recalled


@inline
def step(block: Block, columns: int, source: Strip, target: Strip) -> None:
    """A sequence's only token, on whole wide strips. This is bound by memory, not by multiply-adds.

    Both reads share the pass that fetches the state. The update runs backwards, to start on what is still in cache.
    """
    key_dim, _, _, query, key, reader, decay, values, factors = block
    overlap = dot(query, key, key_dim)
    for channel in range(0, key_dim, LANES):
        store(query + channel, load(query + channel) * load(decay + channel))
    for column in range(0, columns, WIDE_STRIP):
        recalled = output = _wide_zeros()
        for channel in range(key_dim):
            state = _load_wide(source.start + (channel * source.pitch + column))
            recalled, output = fma(reader[channel], state, recalled), fma(query[channel], state, output)
        write = fma(factors[ON_READ], recalled, _load_wide(values + column)) * factors[ON_WRITE]
        store(values + column, fma(overlap, write, output) * factors[ON_OUTPUT])
        for channel in range(key_dim - 1, -1, -1):
            state = _load_wide(source.start + (channel * source.pitch + column)) * decay[channel]
            store(target.start + (channel * target.pitch + column), fma(key[channel], write, state))


@primitive
def _load_wide(source: Floats) -> Vec:
    return read(source, F32, WIDE_STRIP)


@primitive
def _wide_zeros() -> Vec:
    return constant(0.0, F32, WIDE_STRIP)
