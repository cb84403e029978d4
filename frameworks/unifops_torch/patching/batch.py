"""The padding and packing of one forward call, read once from the decoder's arguments and handed to its layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from unifops_torch.host import transformed

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds")


@dataclass(frozen=True)
class Batch:
    """A mask is None if it is known to be all true, and `starts` if it is known to be all false."""

    real: Tensor | None = None
    """True at the new tokens that are not padding, `(batch, time)`."""
    starts: Tensor | None = None
    """True where a packed sequence follows another, `(batch, time)`."""
    past: int | None = None
    """Positions already cached. None if attention must go by the model's own masks, which may say anything."""
    seen: Tensor | None = None
    """`real`, for the cached positions too."""
    ragged: bool = False
    """Some padding follows a token."""
    misread: bool = False
    """The model's own layers would let padding into the cache, or one sequence into the next."""

    def to(self, device: torch.device) -> "Batch":
        masks: dict[str, Any] = {name: each.to(device) for name, each in vars(self).items() if isinstance(each, Tensor)}
        return replace(self, **masks) if masks else self


def announce_batch(
    decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A forward pre-hook. Keywords reach every layer, also when gradient checkpointing runs it again."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if not isinstance(inputs, Tensor) or inputs.ndim < 2 or inputs.is_meta:
        return None
    if transformed() and not (torch.compiler.is_compiling() and inputs.is_cpu):
        return None
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    if cache is not None and not hasattr(cache, "layers"):  # a paged one, which has its own bookkeeping
        return None
    (rows, time), mask, batch = inputs.shape[:2], given.get("attention_mask"), None
    if inputs.is_cpu or time > 1:  # looking at a mask would make decoding wait for the device
        batch = _read(decoder.config, given, cache, rows, time)
        kwargs = kwargs | {"unifops_batch": batch}
    if given.get("position_ids") is None and getattr(mask, "ndim", 0) == 2 and (batch is None or batch.ragged):
        positions, at = _positions(given["attention_mask"], cache, time), _POSITIONAL.index("position_ids")
        if len(args) > at:
            return (*args[:at], positions, *args[at + 1 :]), kwargs
        return args, kwargs | {"position_ids": positions}
    return args, kwargs


def _places(mask: Tensor, cache: Any, time: int) -> Tensor:
    """The new tokens' columns in the mask."""
    return torch.arange(time, device=mask.device) + (0 if cache is None else cache.get_seq_length())


def _positions(mask: Tensor, cache: Any, time: int) -> Tensor:
    """The model's default ones, less the padding that follows a token. Padding before a row only shifts it."""
    places = _places(mask, cache, time)
    skipped = ((mask == 0) & (mask.cumsum(1) > 0)).cumsum(1)
    return places - skipped[:, places.clamp(max=mask.shape[1] - 1)]


def _read(config: Any, given: dict[str, Any], cache: Any, rows: int, time: int) -> Batch:
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    past = 0 if cache is None else cache.get_seq_length()
    if isinstance(past, Tensor):  # a static cache's
        past = None if torch.compiler.is_compiling() else int(past)
    seen = real = None
    plain = mask is None
    if isinstance(mask, dict):  # by layer type, as `generate` makes them for a static cache
        real = mask.get("linear_attention", mask.get("conv"))
        seen = real = None if real is None else real.bool()
    elif isinstance(mask, Tensor) and mask.ndim == 2 and past is None:
        seen = mask.bool()
        real = seen[:, _places(mask, cache, time).clamp(max=mask.shape[1] - 1)].expand(rows, time)
    elif isinstance(mask, Tensor) and mask.ndim == 2 and past is not None:
        mask = mask[:, : past + time].bool()  # it may be as long as a static cache
        plain = mask.shape == (rows, past + time)
        if _may_have(lambda: ~mask):
            seen = mask
            real = seen[:, -time:].expand(rows, time) if _may_have(lambda: ~seen[:, -time:]) else None

    starts = _starts(given, real, rows, time) if time > 1 else None
    if mask is None and starts is None and positions is not None and time > 1:
        plain = not _may_have(lambda: positions.diff() != 1)  # transformers may cut its mask where positions jump
    ragged = seen is not None and _may_have(lambda: seen[:, :-1] & ~seen[:, 1:])
    caches = cache is not None or given.get("use_cache", config.use_cache) is not False
    # Flash attention and flash-linear-attention keep sequences apart when they are given the offsets.
    misread = (ragged and caches) or (starts is not None and given.get("cu_seq_lens_q") is None)
    misread |= time == 1 and real is not None  # transformers takes a lone token to be real
    return Batch(real, starts, past if plain else None, seen, ragged, misread)


def _starts(given: dict[str, Any], real: Tensor | None, rows: int, time: int) -> Tensor | None:
    positions, labels, offsets = given.get("position_ids"), given.get("seq_idx"), given.get("cu_seq_lens_q")
    if labels is not None:
        starts = labels.diff(prepend=labels[:, :1]) != 0
    elif offsets is not None:
        starts = torch.isin(torch.arange(rows * time, device=offsets.device), offsets).view(rows, time)
    elif positions is None or positions.shape[-1] != time:
        return None
    elif positions.ndim == 3 and len(positions) != 4:  # mrope's axes fall back within an image, but not all to 0
        starts = (positions == 0).all(0)
    else:
        positions = (positions[0] if positions.ndim == 3 else positions).expand(rows, time)
        places = torch.arange(time, device=positions.device).expand(rows, time)
        last_real = places if real is None else (places * real).cummax(1).values
        starts = (positions == 0) | (positions < positions.gather(1, last_real).roll(1, 1))
    real = starts.new_ones(rows, time) if real is None else real
    starts = starts & real & (real.cumsum(1) > 1)
    return starts if _may_have(lambda: starts) else None


def _may_have(flags: Callable[[], Tensor]) -> bool:
    """A graph must serve whatever values it is given later, and making the flags might constrain its sizes."""
    return torch.compiler.is_compiling() or bool(flags().any())


def padding_first(real: Tensor) -> Tensor:
    """The order of positions that moves each row's tokens to its end."""
    return real.to(torch.uint8).argsort(dim=1, stable=True)
