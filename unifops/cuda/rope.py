from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from unifops.arguments import ApplyRope, Rotation
from unifops.cuda.launch import (
    TokenView,
    View,
    gpu,
    launch,
    power_of_two,
    tile_count,
    tiles,
    token_view,
    typical_time,
    views_of,
)
from unifops.cuda.memory import empty, on_device, table
from unifops.padding import Tokens
from unifops.plugin import Array, Call
from unifops.rotary import RopeTable

_TILE = 1024  # pairs; 16 bytes of each half for every thread of four warps
_HEADS = 8


class Move(NamedTuple):
    """`x` is written to `to`, and what rounding takes from it to `rest`. All have time or slots before heads."""

    x: Array
    to: Array
    rest: Array | None = None
    rotated: bool = True
    appended: bool = False


class Cached(NamedTuple):
    """A cache's lengths and offsets on the device, each None for zeros, and its capacity."""

    lengths: Array | None = None
    offsets: Array | None = None
    capacity: int = 0


class Views(NamedTuple):
    x: View
    to: View
    rest: View | None


class Shape(NamedTuple):
    heads: int
    dim: int
    pairs: int
    appended: bool


class Tile(NamedTuple):
    """`copied` is for the channels that do not rotate. A `direction` of -1 undoes a rotation."""

    tokens: int
    heads: int
    pairs: int
    copied: int
    interleaved: bool
    direction: int


class Angles(NamedTuple):
    """Either a table, or each sequence's frequencies and what goes with them."""

    cos: View | None = None
    sin: View | None = None
    frequencies: View | None = None
    positions: View | None = None
    axes: View | None = None
    magnitude: float = 1.0


def apply_rope(call: Call, args: ApplyRope, direction: int = 1) -> Array:
    out, (batch, time, *_) = empty(call, args.x.shape, call.dtype), args.x.shape
    tokens = Tokens(batch, time, batch)
    rotate(call, [Move(args.x, out)], args.rotation, tokens, token_view(call, tokens), Cached(), direction)
    return out


def turned_back(
    call: Call, args: ApplyRope, cotangents: tuple[Array | None, ...], wanted: frozenset[str]
) -> Mapping[str, Array]:
    (cotangent,) = cotangents
    return {} if cotangent is None or "x" not in wanted else {"x": apply_rope(call, args._replace(x=cotangent), -1)}


def rotate(
    call: Call,
    moves: Sequence[Move],
    rotation: Rotation | None,
    tokens: Tokens,
    view: TokenView,
    cached: Cached,
    direction: int = 1,
) -> None:
    """Make all the moves, of real tokens only, in one launch."""
    pairs, interleaved, angles = 0, False, None
    if rotation is not None:
        rope, angles = rotation.rope, _angles(call, rotation, tokens, view, cached)
        pairs, interleaved = rope.cos.shape[2] if isinstance(rope, RopeTable) else rope.dim // 2, rope.interleaved
    shapes = tuple(Shape(each.x.shape[2], each.x.shape[3], pairs * each.rotated, each.appended) for each in moves)
    tile_pairs = min(power_of_two(pairs), 64)
    copied = min(power_of_two(max(shape.dim - 2 * shape.pairs for shape in shapes)), 64)
    size = 1 if typical_time(tokens) <= 1 else _TILE // max(tile_pairs, copied, 16)
    programs = tile_count(tokens, size)
    # A program's heads share the cost of its angles. A small decode step would rather have them side by side.
    heads = _HEADS if size > 1 or programs >= gpu(call).processors else 1
    launch(
        call, "rope.rotate", (programs, sum(tiles(shape.heads, heads) for shape in shapes)),
        tuple(Views(*views_of(call, *move[:3])) for move in moves), view, angles, *cached, shapes=shapes,
        tile=Tile(size, heads, tile_pairs, copied, interleaved, direction), num_warps=1 if size == 1 else 4,
    )  # fmt: skip


def _angles(call: Call, rotation: Rotation, tokens: Tokens, view: TokenView, cached: Cached) -> Angles:
    xp, (rope, positions), axes = call.framework.xp, rotation, None
    if isinstance(rope, RopeTable):
        return Angles(*views_of(call, *(xp.broadcast_to(each, (tokens.batch, *each.shape[1:])) for each in rope[:2])))
    spectrum = rope.spectrum
    if positions is not None:
        positions = xp.broadcast_to(on_device(call, positions), (positions.shape[0], tokens.batch, tokens.time))
        axes = table(call, spectrum.axes) if spectrum.axes is not None and positions.shape[0] > 1 else None
    if spectrum.context is None:
        frequencies = xp.broadcast_to(table(call, spectrum.frequencies), (tokens.sequences, rope.dim // 2))
    else:
        lengths = empty(call, (tokens.sequences, 1), "int64")
        options = {"axes": 1 if axes is None else 3, "tile": 512}
        launch(call, "rope.reach", (tokens.sequences,), view, positions, *cached[:2], lengths, **options)
        frequencies = spectrum.at_lengths(xp, partial(table, call), lengths)
    return Angles(None, None, *views_of(call, frequencies, positions, axes))._replace(magnitude=spectrum.magnitude)
