"""Some sequences, which a law can pad in any form, cut, or run alone, and then compare sequence by sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import unifops

from .. import oracle
from ..cases.batches import Batch
from ..cases.catalog import Arguments
from ..comparisons import require, require_identical, require_within, under_law
from ..oracle import Array, KVCache
from ..subject import map_arrays
from ..tolerances import TOLERANCES
from ..trial import Trial
from .profiles import Profile

PLACINGS = {"lengths": "lengths", "right": "mask", "left": "mask", "holes": "mask", "packed": "cu_seqlens"}
"""The ways to pad, and the argument that each needs. "none" is for sequences of equal length."""

_JUNK = 99.0
_BY_LENGTH = ("dynamic", "longrope")


class Seen(NamedTuple):
    """What a call returned: each sequence's part by name, and the state or cache to go on from."""

    sequences: list[dict[str, Array]]
    carry: Any = None


@dataclass(frozen=True)
class Sample:
    """Sequence n is tokens ``starts[n]:stops[n]`` of row n of the arguments."""

    trial: Trial
    profile: Profile
    arguments: Arguments
    starts: Array
    stops: Array
    margin: int = 0
    """Padding that even the longest row gets."""

    @classmethod
    def draw(
        cls, trial: Trial, profile: Profile, *, ragged: bool, times: Sequence[int] = (9, 1, 2, 5, 17, 70, 150)
    ) -> "Sample":
        time = trial.choose("time", *times)
        rows = trial.choose("rows", 4, 1, 2, 11 if time < 20 else 3)
        stops, margin = np.full(rows, time), 0
        if ragged and profile.paddings:
            shares = trial.choose("real share of each row", (0.6, 1, 0, 0.1), (1, 0.3), (0.9, 0.5, 0.7), (1,))
            stops = np.ceil(time * np.resize(shares, rows)).astype(int)
            margin = trial.choose("margin", 0, 2)
        return cls(trial, profile, profile.draw(trial, Batch(rows, time)), np.zeros_like(stops), stops, margin)

    def changed(self, **arguments: Any) -> "Sample":
        return replace(self, arguments=self.arguments | arguments)

    def causal(self) -> "Sample":
        """Without the options that let a token depend on later ones."""
        arguments = {name: value for name, value in self.arguments.items() if name != "causal"}
        rope = arguments.get("rope")
        if isinstance(rope, oracle.Rope) and (rope.scaling or {}).get("rope_type") in _BY_LENGTH:
            arguments["rope"] = replace(rope, scaling=None)
        return replace(self, arguments=arguments)

    def only(self, rows: slice) -> "Sample":
        names = self.arguments.keys() & {*self.profile.per_token, *self.profile.per_row, self.profile.carry}
        cut = {name: map_arrays(lambda x: x[rows], self.arguments[name]) for name in names}
        return replace(self.changed(**cut), starts=self.starts[rows], stops=self.stops[rows])

    def each(self) -> Iterator["Sample"]:
        return (self.only(slice(n, n + 1)) for n in range(len(self.stops)))

    def batch(self, placing: str) -> Batch:
        counts = self.stops - self.starts
        rows, longest = len(counts), int(counts.max())
        time = longest + (placing != "none") * self.margin
        right = np.arange(time) < counts[:, None]
        match placing:
            case "none":
                return Batch(rows, time)
            case "lengths":
                return Batch(rows, time, lengths=counts)
            case "packed":
                return Batch(1, int(counts.sum()) + time - longest, cu_seqlens=np.cumsum([0, *counts]))
        holes = np.random.default_rng(time).permuted(right, axis=1)
        return Batch(rows, time, mask={"right": right, "left": right[:, ::-1].copy(), "holes": holes}[placing])

    def placed(self, batch: Batch, filler: float = _JUNK) -> Arguments:
        """The op's arguments, with the sequences where ``batch`` has real tokens and ``filler`` elsewhere."""

        def place(x: Array) -> Array:
            spread = np.full((*batch.shape, *x.shape[2:]), 10**6 if x.dtype.kind == "i" else filler, x.dtype)
            for n, row, tokens in batch.places:
                spread[row, tokens] = x[n, self.starts[n] : self.stops[n]]
            return spread

        tokens = {name: map_arrays(place, self.arguments[name]) for name in self.token_names}
        keys = {"key_mask": batch.padding["mask"]} if self.profile.op == "attention" and batch.padding else {}
        return self.arguments | tokens | batch.padding | keys

    @property
    def token_names(self) -> list[str]:
        return [name for name in self.profile.per_token if name in self.arguments]

    def run(self, placing: str, filler: float = _JUNK) -> Seen:
        batch = self.batch(placing)
        return self.call(batch, self.placed(batch, filler))

    def call(self, batch: Batch, arguments: Arguments) -> Seen:
        profile, trial = self.profile, self.trial
        if trial.chooser and profile.op in unifops.OPS:  # a search makes too few calls to leave any unjudged
            returned = trial(**arguments)
        else:
            returned, _ = trial.subject.call(profile.op, arguments)
        results = dict(zip(profile.results, returned if profile.results[1:] else [returned], strict=True))
        if profile.per_token:
            shape = results["out"].shape
            require(shape[:2] == batch.shape, f"out has shape {shape}, expected it to start with {batch.shape}")
        if batch.padding and profile.op in unifops.OPS:
            with under_law("The output at a padded position is exactly 0."):
                at_padding = results["out"][batch.padded]
                require_within("out[padding]", at_padding, np.zeros(at_padding.shape), 0.0)
        sequences = []
        for n, row, tokens in batch.places:
            parts = {"out": results["out"][row, tokens]} if profile.per_token else {}
            for name in profile.results[len(parts) :]:
                parts |= _row(name, results[name], n)
            sequences.append(parts)
        return Seen(sequences, results.get(profile.carry or ""))

    def require_same(self, actual: Seen, expected: Seen, *, exactly: bool = False) -> None:
        """Either may be off by the op's tolerance, so they may differ by twice that."""
        tolerance = None if exactly else TOLERANCES.get(self.profile.op)
        for n, (got, wanted) in enumerate(zip(actual.sequences, expected.sequences, strict=True)):
            for name, values in wanted.items():
                label = f"sequence {n}: {name}"
                if tolerance is None or values.dtype.kind in "iu" or got[name].shape != values.shape:
                    require_identical(label, got[name], values)
                else:
                    wide = values.astype(np.float64)
                    require_within(label, got[name], wide, 2 * tolerance.bound(wide, values.dtype))


def _row(name: str, result: Any, n: int) -> dict[str, Array]:
    if isinstance(result, KVCache):
        filled = np.s_[n, :, : result.lengths[n]]
        return {f"{name}.keys": result.keys[filled], f"{name}.values": result.values[filled]}
    if isinstance(result, np.ndarray):
        return {name: result[n]}
    return {f"the output that follows from its {name}": result.following[n]}
