from unifops.arguments import ApplyRope, Rotation
from unifops.padding import Tokens
from unifops.plugin import Array, HostArray
from unifops.reference.arrays import Arrays, cast, take
from unifops.reference.sequences import Sequences
from unifops.rotary import RopeTable
from unifops.rotary.spectrum import Spectrum


def apply_rope(arrays: Arrays, args: ApplyRope) -> Array:
    batch, time = args.x.shape[:2]
    sequences = Sequences(arrays, Tokens(batch, time, batch))
    table = angles(sequences, args.rotation, arrays.arange(time)[None, :])
    return arrays.narrow(rotate(arrays, arrays.widen(args.x), table))


def rotate(arrays: Arrays, x: Array, table: RopeTable) -> Array:
    xp, pairs = arrays.xp, table.cos.shape[-1]
    cos, sin = table.cos[:, :, None, :], table.sin[:, :, None, :]
    turning, still = x[..., : 2 * pairs], x[..., 2 * pairs :] if 2 * pairs < x.shape[-1] else x[..., :0]
    a, b = (
        (turning[..., ::2], turning[..., 1::2]) if table.interleaved else (turning[..., :pairs], turning[..., pairs:])
    )
    turned = xp.stack((a * cos - b * sin, b * cos + a * sin), axis=-1 if table.interleaved else -2)
    turned = xp.reshape(turned, turning.shape)
    return xp.concat((turned, still), axis=-1) if still.shape[-1] else turned


def angles(sequences: Sequences, rotation: Rotation, default_positions: Array) -> RopeTable:
    """Every token's cos and sin, in the dtype of sums."""
    arrays, rope = sequences.arrays, rotation.rope
    if isinstance(rope, RopeTable):
        cos, sin = rope.cos, rope.sin
    else:
        positions = default_positions[None, ...] if rotation.positions is None else arrays.here(rotation.positions)
        lengths = None if rope.spectrum.context is None else _lengths(sequences, positions)
        cos, sin = _cos_and_sin(arrays, rope.spectrum, positions, lengths)
    return RopeTable(sequences.clear(arrays.widen(cos)), sequences.clear(arrays.widen(sin)), rope.interleaved)


def _cos_and_sin(arrays: Arrays, spectrum: Spectrum, positions: Array, lengths: Array | None) -> tuple[Array, Array]:
    """Angles need float64: in float32, position 1,000,000 is off by a twentieth of a radian."""
    framework, xp = arrays.framework, arrays.xp
    device = arrays.device if framework.has_float64(arrays.device) else framework.cpu

    def constant(values: HostArray) -> Array:
        return framework.from_numpy(values, device)

    positions = xp.astype(xp.asarray(positions, device=device), xp.float64)
    if positions.shape[0] > 1 and spectrum.axes is not None:
        positions = take(xp, positions, constant(spectrum.axes))
    if lengths is None:
        frequencies = constant(spectrum.frequencies)
    else:
        frequencies = spectrum.at_lengths(xp, constant, xp.asarray(lengths, device=device)[..., None])
    radians = xp.moveaxis(positions, 0, -1) * frequencies
    cos, sin = (cast(xp, wave(radians) * spectrum.magnitude, arrays.wide) for wave in (xp.cos, xp.sin))
    return xp.asarray(cos, device=arrays.device), xp.asarray(sin, device=arrays.device)


def _lengths(sequences: Sequences, positions: Array) -> Array:
    """For each token, one more than the largest position in its sequence."""
    xp, tokens = sequences.arrays.xp, sequences.tokens
    lengths = sequences.clear(xp.broadcast_to(xp.max(positions, axis=0), sequences.real.shape) + 1, 0)
    if not (tokens.time and tokens.sequences):
        return lengths
    if not tokens.packed:
        return xp.max(lengths, axis=1, keepdims=True)
    # Sorted by sequence and then by length, each sequence ends on its largest.
    by_length = xp.argsort(lengths[0, :])
    owners = xp.where(sequences.real, sequences.owner, tokens.sequences)[0, :]
    ascending = take(xp, lengths[0, :], take(xp, by_length, xp.argsort(take(xp, owners, by_length), stable=True)))
    return sequences.per_token(take(xp, ascending, xp.clip(sequences.starts[1:] - 1, 0, None)))
