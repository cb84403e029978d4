"""The one meaning of padding: delete it, run each sequence alone, and put the results back among zeros."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .dtypes import Array

PADDINGS = ("lengths", "mask", "cu_seqlens")


class Sequence(NamedTuple):
    """Where one sequence's real tokens lie in a batch."""

    number: int  # its row in states and caches
    row: int
    tokens: Array

    def of(self, x: Array) -> Array:
        """This sequence's part of ``x`` ``[B, T, ...]``, in float64."""
        part: Array = x[self.row, self.tokens]
        return part.astype(np.float64)


class Padding:
    """The sequences in a batch whose shape starts with ``[B, T]``."""

    def __init__(
        self,
        shape: tuple[int, ...],
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
    ) -> None:
        rows, time = shape[:2]
        if cu_seqlens is not None:
            places = [(0, np.arange(start, stop)) for start, stop in pairwise(np.asarray(cu_seqlens).tolist())]
        elif mask is not None:
            places = [(row, np.flatnonzero(flags)) for row, flags in enumerate(np.asarray(mask))]
        else:
            counts = [time] * rows if lengths is None else np.asarray(lengths).tolist()
            places = [(row, np.arange(count)) for row, count in enumerate(counts)]
        self.sequences = [Sequence(number, *place) for number, place in enumerate(places)]
        self.padded = np.ones((rows, time), dtype=bool)
        for sequence in self.sequences:
            self.padded[sequence.row, sequence.tokens] = False

    def run(self, solo: Callable[[Sequence], Array], token_shape: tuple[int, ...]) -> Array:
        """Gather ``solo``'s output for each sequence that has a real token into ``[B, T, *token_shape]``."""
        out = np.zeros(self.padded.shape + token_shape)
        for sequence in self.sequences:
            if sequence.tokens.size:
                out[sequence.row, sequence.tokens] = solo(sequence)
        return out
