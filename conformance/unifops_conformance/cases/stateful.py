"""Cases written once for all the ops that carry a state or a cache."""

from collections.abc import Callable

import numpy as np

from ..trial import Trial
from .batches import BATCHES, HOLES, PACKED, PLAIN, RAGGED, Batch
from .catalog import Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out

_FORMS = {"none": PLAIN, "lengths": RAGGED, "mask": HOLES, "packed": PACKED}
_LARGE = {
    "long": Batch(1, 1100),
    "many_rows": Batch(70, 2),
    "many_sequences": Batch(1, 140, cu_seqlens=np.cumsum(np.arange(71) % 4)),
}


def add_stateful_cases(case: Catalog, draw: Callable[[Trial, Batch], Arguments], *, carry: str, content: str) -> None:
    """Add the shared cases to an op's catalog.

    Args:
        case: The catalog.
        draw: Makes random arguments for a batch, with poisoned padding.
        carry: The argument that takes the state or the cache.
        content: A per-token argument that reaches every output of its token.
    """

    @case(BATCHES)
    def padding(trial: Trial, batch: Batch) -> None:
        trial(**draw(trial, batch))

    @case(_FORMS | {"no_tokens": BATCHES["no_tokens"]})
    def from_nothing(trial: Trial, batch: Batch) -> None:
        trial(**draw(trial, batch) | {carry: None})

    @case(_FORMS | {"idle_row": BATCHES["one_token_and_idle_row"]})
    def donated(trial: Trial, batch: Batch) -> None:
        carried = draw(trial, batch)[carry]
        for _ in range(3):
            _, carried = trial(**draw(trial, batch) | {carry: carried}, donate=True)

    @case(LAYOUTS)
    def layout(trial: Trial, layout: Layout) -> None:
        for batch, donate in ((PLAIN, False), (RAGGED, False), (HOLES, False), (RAGGED, True)):
            trial(**lay_out(draw(trial, batch), layout), donate=donate)

    @case(_LARGE, dtypes=("float32",))
    def large(trial: Trial, batch: Batch) -> None:
        trial(**draw(trial, batch))

    @case({"rows": Batch(3, 9), "packed": Batch(1, 20, cu_seqlens=[0, 5, 12, 20])})
    def nan_stays_in_its_sequence(trial: Trial, batch: Batch) -> None:
        arguments = draw(trial, batch)
        arguments[content][np.s_[0, 5:12] if batch.padding else 1] = np.nan
        trial(**arguments)
