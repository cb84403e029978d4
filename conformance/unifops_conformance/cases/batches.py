"""Batch shapes in every form of padding."""

from typing import Any

import numpy as np

from ..oracle import Array, Padding
from ..subject import HostArray


class Batch:
    """``rows`` of ``time`` tokens, and the op's padding argument for them."""

    def __init__(self, rows: int, time: int, **padding: Any) -> None:
        self.shape = (rows, time)
        self.padding = padding
        layout = Padding(self.shape, **padding)
        self.padded = layout.padded
        self.places = layout.sequences
        self.sequences = len(self.places)

    def poison(self, x: Array) -> Array:
        """Fill the padding of ``x`` ``[B, T, ...]`` with NaN and infinities, in place."""
        x[self.padded] = np.resize([np.nan, np.inf, np.nan, -np.inf], x[self.padded].shape)
        return x


def mask_of(*rows: str) -> Array:
    """A mask from a drawing in which ``x`` is a real token."""
    return np.array([[mark == "x" for mark in row] for row in rows])


_LENGTHS = [5, 9, 0, 1]
_MASK = mask_of("...xxxxxx", "xxxx.....", ".x..xx.x.", ".........", "xxxxxxxxx")
_OFFSETS = [0, 0, 3, 3, 4, 17, 17]  # of 20 tokens, so the last three are padding

PLAIN = Batch(2, 9)
RAGGED = Batch(4, 9, lengths=np.array(_LENGTHS))
HOLES = Batch(5, 9, mask=_MASK)
PACKED = Batch(1, 20, cu_seqlens=np.array(_OFFSETS))

MASKED_BATCHES = {
    "none": PLAIN,
    "mask": HOLES,
    "mask_of_integers": Batch(5, 9, mask=_MASK.astype(np.int64)),
    "mask_list": Batch(5, 9, mask=_MASK.tolist()),
    "mask_numpy": Batch(5, 9, mask=_MASK.view(HostArray)),
    "mask_long": Batch(2, 150, mask=mask_of("." * 70 + "x" * 80, "xxxx.xxxxxxxxx." * 10)),
    "mask_of_nothing": Batch(2, 3, mask=mask_of("...", "...")),
    "one_token": Batch(3, 1),
    "one_token_and_idle_row": Batch(3, 1, mask=mask_of("x", ".", "x")),
    "no_tokens": Batch(2, 0),
    "no_rows": Batch(0, 5),
}
BATCHES = MASKED_BATCHES | {
    "lengths": RAGGED,
    "lengths_int32": Batch(4, 9, lengths=np.array(_LENGTHS, np.int32)),
    "lengths_list": Batch(4, 9, lengths=_LENGTHS),
    "lengths_numpy": Batch(4, 9, lengths=np.array(_LENGTHS).view(HostArray)),
    "lengths_long": Batch(3, 140, lengths=np.array([64, 140, 65])),
    "lengths_no_tokens": Batch(2, 0, lengths=np.array([0, 0])),
    "lengths_no_rows": Batch(0, 5, lengths=np.zeros(0, np.int64)),
    "packed": PACKED,
    "packed_int32": Batch(1, 17, cu_seqlens=np.array(_OFFSETS, np.int32)),
    "packed_list": Batch(1, 20, cu_seqlens=_OFFSETS),
    "packed_numpy": Batch(1, 20, cu_seqlens=np.array(_OFFSETS).view(HostArray)),
    "packed_long": Batch(1, 200, cu_seqlens=np.array([0, 63, 64, 194])),
    "packed_no_sequences": Batch(1, 4, cu_seqlens=np.array([0])),
}
