"""Which keys an attention layer has, and which of them each query may see."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from unifops_torch.patching.batch import Batch, padding_first


class Keys:
    """Stands in for the model's cache during one layer's call, and leaves out the slots that are not yet filled.

    A sliding layer keeps its last few slots, so padding there would push tokens out of the window. It is therefore
    kept with each row's tokens at the end.
    """

    def __init__(self, batch: Batch, cache: Any, index: int, time: int, window: int | None) -> None:
        assert batch.past is not None
        self._batch, self._cache, self._time, self._window = batch, cache, time, window
        self._count = time if cache is None else min(cache.get_mask_sizes(time, index)[0], batch.past + time)
        seen, layers = batch.seen, [] if cache is None else cache.layers[index : index + 1]
        self._aligns = batch.ragged and any(layer.is_sliding for layer in layers) and seen is not None and seen.is_cpu
        if seen is not None and self._aligns:
            seen = torch.cat((seen[:, :-time].sort(dim=1).values, seen[:, -time:]), dim=1)
        self.real = None if seen is None else seen[:, -self._count :]

    def update(self, k: Tensor, v: Tensor, index: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        k, v = (each[:, :, : self._count] for each in self._cache.update(k, v, index, *args, **kwargs))
        if self._aligns and self.real is not None and self._batch.real is not None:
            k, v, layer = k.clone(), v.clone(), self._cache.layers[index]
            order = padding_first(self.real)[:, None, -layer.keys.shape[2] :, None]
            for stored, new in ((layer.keys, k), (layer.values, v)):
                stored[:, :, : layer.get_seq_length()][:, :, -order.shape[2] :] = new.take_along_dim(order, dim=2)
        return k, v

    def same_sequence(self) -> Tensor | None:
        """`(batch, 1, time, keys)`, if sequences are packed. A row's first one continues what is cached."""
        if self._batch.starts is None:
            return None
        labels = functional.pad(self._batch.starts.cumsum(1), (self._count - self._time, 0))
        return labels[:, None, -self._time :, None] == labels[:, None, None, :]

    def visible(self, device: torch.device) -> Tensor:
        """The whole rule as a mask, `(batch or 1, 1, time, keys)`."""
        real = torch.ones(1, self._count, dtype=torch.bool, device=device) if self.real is None else self.real
        ranks = real.cumsum(1)
        queries, keys = ranks[:, None, -self._time :, None], ranks[:, None, None, :]
        mask = real[:, None, None, :] & (keys <= queries) & (keys > queries - (self._window or self._count))
        return mask if (same := self.same_sequence()) is None else mask & same
