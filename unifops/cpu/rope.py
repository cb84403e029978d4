from typing import NamedTuple

import numpy as np

from unifops.arguments import ApplyRope, Rotation
from unifops.cpu.frames import Table
from unifops.cpu.launch import launch
from unifops.cpu.memory import bridge, empty
from unifops.padding import Tokens
from unifops.plugin import Array, Call, HostArray
from unifops.rotary import RopeTable


class Angles(NamedTuple):
    """The kernels' record of that name. The default rotates nothing."""

    pairs: int = 0
    interleaved: bool = False
    magnitude: float = 1.0
    cos: Array | None = None
    sin: Array | None = None
    frequencies: Table | None = None
    axes: Table | None = None
    positions: Table | None = None
    firsts: Table | None = None


def apply_rope(call: Call, args: ApplyRope) -> Array:
    batch, time, heads, dim = shape = tuple(args.x.shape)
    out, tokens = empty(call, shape, call.dtype), Tokens(batch, time, batch)
    work = batch * time * (heads + 2) * dim // 4
    launch("rope.apply_rope", bridge(call), work, args.x, out, tokens, *angles(args.rotation, tokens, None))
    return out


def angles(rotation: Rotation | None, tokens: Tokens, firsts: HostArray | None) -> Angles:
    """`firsts` is each sequence's first position, or None for zeros."""
    if rotation is None:
        return Angles()
    rope, positions = rotation
    if isinstance(rope, RopeTable):
        return Angles(rope.cos.shape[2], rope.interleaved, 1.0, rope.cos, rope.sin)
    spectrum = rope.spectrum
    if spectrum.context is None:
        frequencies = spectrum.frequencies[None]
    else:
        frequencies = spectrum.at_lengths(np, np.asarray, _lengths(tokens, positions, firsts)[:, None])
    axes = spectrum.axes if positions is not None and len(positions) > 1 else None
    tables = *map(Table, (frequencies, axes, positions)), Table(firsts, advances=firsts is not None)
    return Angles(rope.dim // 2, rope.interleaved, spectrum.magnitude, None, None, *tables)


def _lengths(tokens: Tokens, positions: HostArray | None, firsts: HostArray | None) -> HostArray:
    """One more than each sequence's largest position."""
    counts: HostArray = tokens.counts()
    if positions is None:
        return counts if firsts is None else counts + firsts
    flat = np.broadcast_to(positions.max(axis=0), (tokens.batch, tokens.time)).ravel()
    real = flat if tokens.order is None else flat[tokens.order[: counts.sum()]]
    lengths = np.zeros_like(counts)
    np.maximum.at(lengths, np.repeat(np.arange(tokens.sequences), counts), real + 1)
    return lengths
