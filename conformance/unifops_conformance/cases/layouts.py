"""The ways an array may lie in memory."""

from collections.abc import Callable

import numpy as np

from ..oracle import Array
from ..subject import map_arrays
from .catalog import Arguments

Layout = Callable[[Array], Array]


def lay_out(arguments: Arguments, layout: Layout) -> Arguments:
    return {name: map_arrays(layout, argument) for name, argument in arguments.items()}


def _among_nan(x: Array, shape: tuple[int, ...], place: tuple[slice, ...]) -> Array:
    # A run of 0xFF bytes is NaN in every float dtype, so reading a neighbour shows.
    view = np.full(shape, -1, f"i{x.itemsize}").view(x.dtype)[place]
    view[...] = x
    return view


def _middle_third(x: Array) -> Array:
    *outer, size = x.shape
    return _among_nan(x, (*outer, 3 * size), (*(slice(None) for _ in outer), slice(size, 2 * size)))


def _every_other(x: Array) -> Array:
    return _among_nan(x, tuple(2 * size for size in x.shape), (slice(1, None, 2),) * x.ndim)


def _read_only(x: Array) -> Array:
    frozen = x.copy()
    frozen.flags.writeable = False
    return frozen


LAYOUTS: dict[str, Layout] = {
    "middle_third": _middle_third,
    "every_other": _every_other,
    "column_major": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "read_only": _read_only,
}
