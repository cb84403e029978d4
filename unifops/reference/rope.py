import math
from collections.abc import Callable
from functools import partial
from typing import Any

from unifops.arguments import ApplyRope, Rotation
from unifops.padding import Tokens
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, cast, take
from unifops.reference.constants import constant
from unifops.reference.sequences import Sequences, never_empty
from unifops.rotary import RopeTable
from unifops.rotary.spectrum import Spectrum


def apply_rope(arrays: Arrays, args: ApplyRope) -> Array:
    batch, time = args.x.shape[:2]
    rotate = rotator(Sequences(arrays, Tokens(batch, time, batch)), args.rotation, arrays.arange(time)[None, :])
    return rotate(args.x, args.x.dtype)


def rotator(sequences: Sequences, rotation: Rotation, default_positions: Array) -> Callable[[Array, Any], Array]:
    """The function that rotates `(batch, time, heads, dim)` by every token's angles, and gives that in a dtype."""
    arrays, rope = sequences.arrays, rotation.rope
    xp, turn = arrays.xp, arrays.natives.turn
    if isinstance(rope, RopeTable):
        cos, sin = (sequences.clear(arrays.widen(each)) for each in (rope.cos, rope.sin))
    else:
        positions = default_positions[None, ...] if rotation.positions is None else arrays.here(rotation.positions)
        lengths = None if rope.spectrum.context is None else _lengths(sequences, positions)
        # Angles need float64: in float32, position 1,000,000 is off by a twentieth of a radian.
        with arrays.framework.with_float64():
            radians, magnitude = _radians(arrays, rope.spectrum, positions, lengths), rope.spectrum.magnitude
            if turn and magnitude == 1:
                radians = cast(xp, radians - xp.round(radians / math.tau) * math.tau, arrays.wide)
                return partial(_leading, arrays, rope.dim, lambda part: turn(part, radians, rope.interleaved))
            waves = [wave(radians) if magnitude == 1 else wave(radians) * magnitude for wave in (xp.cos, xp.sin)]
            cos, sin = (xp.asarray(cast(xp, each, arrays.wide), device=arrays.device) for each in waves)
    rotate = arrays.natives.rotate or partial(_rotate, arrays)

    def rotated(x: Array, dtype: Any) -> Array:
        def tokens(start: int, stop: int) -> Array:
            table = RopeTable(cos[:, start:stop, :], sin[:, start:stop, :], rope.interleaved)
            return _leading(arrays, 2 * cos.shape[-1], lambda part: rotate(part, table), x[:, start:stop, ...], dtype)

        return arrays.in_slabs(tokens, x.shape, 1)

    return rotated


def _leading(arrays: Arrays, dim: int, change: Callable[[Array], Array], x: Array, dtype: Any) -> Array:
    xp, x = arrays.xp, arrays.widen(x)
    if dim == x.shape[-1]:
        return cast(xp, change(x), dtype)
    return cast(xp, xp.reshape(xp.concat((change(x[..., :dim]), x[..., dim:]), axis=-1), x.shape), dtype)


def _rotate(arrays: Arrays, x: Array, table: RopeTable) -> Array:
    cos, sin, pairs = table.cos[:, :, None, :], table.sin[:, :, None, :], table.cos.shape[-1]
    xp, axis = arrays.xp, -1 if table.interleaved else -2
    both = xp.reshape(x, (*x.shape[:-1], pairs, 2) if table.interleaved else (*x.shape[:-1], 2, pairs))
    a, b = (both[..., 0], both[..., 1]) if table.interleaved else (both[..., 0, :], both[..., 1, :])
    turned = arrays.add_product(a * cos, b, -sin), arrays.add_product(b * cos, a, sin)
    return xp.reshape(xp.stack(turned, axis=axis), x.shape)


def _radians(arrays: Arrays, spectrum: Spectrum, positions: Array, lengths: Array | None) -> Array:
    framework, xp = arrays.framework, arrays.xp
    device = arrays.device if framework.has_float64(arrays.device) else framework.cpu
    positions = xp.astype(xp.asarray(positions, device=device), xp.float64)
    table = partial(constant, framework, device=device, like=positions)
    if not positions.shape[0] <= 1 and spectrum.axes is not None:
        positions = take(xp, positions, table(spectrum.axes))
    if lengths is None:
        frequencies = table(spectrum.frequencies)
    else:
        frequencies = spectrum.at_lengths(xp, table, xp.asarray(lengths, device=device)[..., None])
    return xp.moveaxis(positions, 0, -1) * frequencies


def _lengths(sequences: Sequences, positions: Array) -> Array:
    """For each token, one more than the largest position in its sequence."""
    xp, tokens = sequences.arrays.xp, sequences.tokens
    lengths = sequences.clear(xp.broadcast_to(xp.max(positions, axis=0), tokens[:2]) + 1, 0)
    if not (tokens.time and tokens.sequences):
        return lengths
    if not tokens.packed:
        return xp.max(lengths, axis=1, keepdims=True)
    # Sorted by sequence and then by length, each sequence ends on its largest.
    by_length = xp.argsort(lengths[0, :])
    owners = xp.where(sequences.real, sequences.owner, tokens.sequences)[0, :]
    ascending = take(xp, lengths[0, :], take(xp, by_length, xp.argsort(take(xp, owners, by_length), stable=True)))
    return sequences.per_token(
        take(xp, never_empty(sequences.arrays, ascending), xp.clip(sequences.starts[1:] - 1, 0, None))
    )
