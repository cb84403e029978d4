"""Time runs one way, and may be cut anywhere."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from ..subject import map_arrays
from ..trial import Trial
from .profiles import Profile
from .sample import Sample, Seen
from .statute import hardest_placing, law

_TIMES = (130, 9, 2, 17)
_CUTS = {"in_thirds": (0.3, 0.65), "at_the_ends": (0, 0.01, 0.99, 1)}


@law(lambda profile, subject: [*_CUTS, *["padded"] * bool(profile.paddings)] if profile.splits else [])
def splitting_is_free(trial: Trial, profile: Profile, how: str) -> None:
    """A sequence fed in pieces, with its state carried along, gives the result of one call."""
    sample = Sample.draw(trial, profile, ragged=how == "padded", times=_TIMES).causal()
    placing = hardest_placing(profile) if how == "padded" else "none"
    piece, pieces = replace(sample, stops=sample.starts), []
    for share in (*_CUTS.get(how, [0.5]), 1):
        piece = replace(piece, starts=piece.stops, stops=(share * sample.stops).astype(int))
        pieces.append(piece.run(placing))
        if profile.carry:
            piece = piece.changed(**{profile.carry: pieces[-1].carry})
    joined = [
        parts[-1] | {"out": np.concatenate([part["out"] for part in parts if part["out"].size] or [parts[0]["out"]])}
        for parts in zip(*(each.sequences for each in pieces), strict=True)
    ]
    sample.require_same(Seen(joined), sample.run(placing))


@law(lambda profile, subject: ["changed", "removed"] if profile.per_token else [])
def causality(trial: Trial, profile: Profile, later_tokens: str) -> None:
    """A later token never changes an earlier output."""
    sample = Sample.draw(trial, profile, ragged=False, times=_TIMES).causal()
    rows, time = len(sample.stops), int(sample.stops[0])
    whole = sample.run("none")
    for kept in sorted({1, time // 2, time - 1}):
        if later_tokens == "removed":
            seen = replace(sample, stops=np.full(rows, kept)).run("none")
        else:  # to copies of earlier ones, which are as valid
            reordered = itemgetter(np.s_[:, [*range(kept), *range(time - kept)]])
            changes = {name: map_arrays(reordered, sample.arguments[name]) for name in sample.token_names}
            seen = sample.changed(**changes).run("none")
        before, after = (Seen([{"out": part["out"][:kept]} for part in each.sequences]) for each in (whole, seen))
        sample.require_same(after, before)
