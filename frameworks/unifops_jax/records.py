"""Splits an op's arguments into the arrays that JAX traces and the rest, which is static."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from unifops.plugin import Array, Call


class Skeleton(NamedTuple):
    """A call with its arrays taken out, which leaves something hashable. An ellipsis stands for each."""

    call: Call
    structure: Any
    leaves: tuple[Any, ...]

    def filled(self, arrays: Sequence[Array]) -> tuple[Call, Any]:
        remaining = iter(arrays)
        arguments = self.structure.unflatten(next(remaining) if leaf is ... else leaf for leaf in self.leaves)
        return self.call._replace(like=arrays[0]), arguments

    def run(self, maths: Callable[[Call, Any], Any], *arrays: Array) -> Any:
        return maths(*self.filled(arrays))


def split(call: Call, arguments: Any) -> tuple[Skeleton, list[Array]]:
    leaves, structure = jax.tree.flatten(arguments)
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
    statics = tuple(... if isinstance(leaf, jax.Array | np.ndarray) else leaf for leaf in leaves)
    return Skeleton(call._replace(like=None, traced=True), structure, statics), arrays
