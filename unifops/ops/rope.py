from unifops.arguments import ApplyRope, Rotation
from unifops.checks import Checker, Indices
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.plugin import Array
from unifops.rotary import Rope, RopeTable


@replayable
def apply_rope(x: Array, rope: Rope | RopeTable, positions: Indices | None = None) -> Array:
    """Rotate the leading channels of every head by its token's position.

    Args:
        x: `(batch, time, heads, dim)`.
        rope: The embedding, or a table of ready angles.
        positions: `(batch, time)`, or `(3, batch, time)` under `mrope_section`; 0, 1, 2 and so on if omitted.
            A batch of 1, or no batch axis, serves every row.
    """
    check = Checker("apply_rope")
    check.array("x", x, ("batch", "time", "heads", "dim"))
    rotation = read_rotation(check, rope, positions)
    return dispatch(check.call(), ApplyRope(x, rotation))


def read_rotation(check: Checker, rope: Rope | RopeTable, positions: Indices | None) -> Rotation:
    """Check an embedding against the axes "batch", "time" and "dim"."""
    dim = check.sizes["dim"]
    if isinstance(rope, RopeTable):
        if positions is not None:
            raise check.wrong_value("positions", "None beside a RopeTable, whose angles are ready", "positions")
        for name, table in (("rope.cos", rope.cos), ("rope.sin", rope.sin)):
            check.array(name, table, None)
            check.broadcast_shape(name, table.shape, ("batch", "time", "pairs"))
        if 2 * check.sizes["pairs"] > dim:
            expected = f"one column per rotated pair, so at most dim / 2 = {dim // 2}"
            raise check.wrong_value("the last axis of rope.cos", expected, check.sizes["pairs"])
        return Rotation(rope._replace(interleaved=check.flag("rope.interleaved", rope.interleaved)), None)

    if not isinstance(rope, Rope):
        raise check.wrong_type("rope", "a unifops.Rope or RopeTable", type(rope).__name__)
    if rope.dim > dim:
        raise check.wrong_value("rope.dim", f"at most the head size, dim={dim}", rope.dim)
    fraction = rope.spectrum.fraction
    if fraction is not None and dim != rope.dim and rope.dim != int(dim * fraction):
        raise check.wrong_value("rope.dim", f"partial_rotary_factor={fraction} of the head size, dim={dim}", rope.dim)
    return Rotation(rope, None if positions is None else _read_positions(check, rope, positions))


def _read_positions(check: Checker, rope: Rope, positions: Indices) -> Indices:
    positions = check.indices("positions", positions)
    if positions.ndim == 1:
        check.shape("positions", positions.shape, ("time",))
        return positions[None, None, :]
    if positions.ndim == 3 and rope.spectrum.axes is not None:
        check.sizes["axes"] = 3
        check.broadcast_shape("positions", positions.shape, ("axes", "batch", "time"))
        return positions
    check.broadcast_shape("positions", positions.shape, ("batch", "time"))
    return positions[None, ...]
