"""`lengths`, `mask` and `cu_seqlens` become one form here, and nowhere else."""

from typing import Any, NamedTuple

import numpy as np

from unifops.checks import Checker, Indices, on_host


class Tokens(NamedTuple):
    """Which positions of a `(batch, time)` grid are real, and which sequence each belongs to.

    `order` lists every flat position `row * time + t`: the real ones first, sequence by sequence, and then the
    padding. Sequence n owns `order[starts[n]:starts[n + 1]]`. If `packed`, all sequences lie in row 0;
    otherwise sequence n is row n. Both arrays are None when every row is whole. They are NumPy arrays unless
    the padding was traced or on a device. If `trailing`, no row has padding before a token.
    """

    batch: int
    time: int
    sequences: int
    packed: bool = False
    order: Indices | None = None
    starts: Indices | None = None
    trailing: bool = True

    def counts(self) -> Indices:
        """The real tokens of each sequence."""
        if self.starts is None:
            return np.full(self.sequences, self.time)
        return self.starts[1:] - self.starts[:-1]


def read_padding(check: Checker, lengths: Indices | None, mask: Indices | None, cu_seqlens: Indices | None) -> Tokens:
    """Check the padding against the axes "batch" and "time", and fix the axis "sequences" for states."""
    batch, time = check.sizes["batch"], check.sizes["time"]
    if lengths is None and cu_seqlens is None:
        tokens = Tokens(batch, time, batch) if mask is None else read_mask(check, "mask", mask, "time")
    elif mask is None and cu_seqlens is None:
        tokens = _read_lengths(check, lengths, time)
    elif mask is None and lengths is None:
        tokens = _read_offsets(check, cu_seqlens, batch, time)
    else:
        forms = {"lengths": lengths, "mask": mask, "cu_seqlens": cu_seqlens}
        given = " and ".join(name for name, form in forms.items() if form is not None)
        raise check.wrong_value("padding", "at most one of lengths, mask and cu_seqlens", given)
    check.sizes["sequences"] = tokens.sequences
    return tokens


def read_mask(check: Checker, name: str, mask: Indices | None, axis: str) -> Tokens:
    """The tokens that a mask of shape `(batch, axis)` marks."""
    batch, time = check.sizes["batch"], check.sizes[axis]
    if mask is not None:
        real = check.indices(name, mask, flags=True)
        check.shape(name, real.shape, ("batch", axis))
        if not (on_host(real) and real.all()):
            xp, _ = _namespace(check, real)
            return _tokens(xp, real, xp.sum(xp.astype(real, xp.int64), axis=1))._replace(trailing=False)
    return Tokens(batch, time, batch)


def _read_lengths(check: Checker, lengths: Indices, time: int) -> Tokens:
    lengths = check.indices("lengths", lengths)
    check.shape("lengths", lengths.shape, ("batch",))
    lengths = check.within("lengths", lengths, "time")
    batch = lengths.shape[0]
    if on_host(lengths) and lengths.tolist().count(time) == batch:
        return Tokens(batch, time, batch)
    xp, device = _namespace(check, lengths)
    return _tokens(xp, xp.arange(time, device=device) < lengths[:, None], lengths)


def _read_offsets(check: Checker, offsets: Indices, batch: int, time: int) -> Tokens:
    offsets = check.indices("cu_seqlens", offsets)
    check.shape("cu_seqlens", offsets.shape, ("sequences + 1",))
    check.not_empty("cu_seqlens", "sequences + 1")
    if batch != 1:
        raise check.wrong_value("batch", "1 when cu_seqlens is given", batch)
    offsets = check.within("cu_seqlens", offsets, "time")
    xp, device = _namespace(check, offsets)
    counts = offsets[1:] - offsets[:-1]
    if not on_host(offsets):
        offsets = xp.clip(xp.cumulative_sum(xp.clip(counts, 0, time), include_initial=True), 0, time)
    elif offsets[0]:
        raise check.wrong_value("cu_seqlens[0]", "0", offsets[0])
    elif (counts < 0).any():
        at = np.argmax(counts < 0)
        raise check.wrong_value("cu_seqlens", "non-decreasing", f"{offsets[at]} and then {offsets[at + 1]}")
    else:
        offsets = offsets.copy()  # contiguous, and out of the caller's reach while a kernel runs
    return Tokens(1, time, counts.shape[0], True, xp.arange(time, device=device), offsets)


def _tokens(xp: Any, real: Indices, counts: Indices) -> Tokens:
    batch, time = real.shape
    order = xp.argsort(xp.astype(xp.reshape(~real, (batch * time,)), xp.int8), stable=True)
    return Tokens(batch, time, batch, False, order, xp.cumulative_sum(counts, include_initial=True))


def _namespace(check: Checker, values: Indices) -> tuple[Any, Any]:
    return (np, None) if on_host(values) else (check.framework.xp, check.framework.device(values))
