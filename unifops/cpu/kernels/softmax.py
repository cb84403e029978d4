"""Softmax over keys that arrive a block at a time, for many rows of queries."""

import math
from typing import NamedTuple

from unifops.cpu.kernels.native import Floats, inline, routine
from unifops.cpu.kernels.simd import (
    exp,
    first_lane,
    fma,
    lane_max,
    lane_sum,
    lanes_below,
    load,
    maximum,
    splat,
    store,
    where,
)
from unifops.cpu.kernels.tensors import address_of, fill_zeros
from unifops.cpu.target import LANES

TOTALS = 2 * LANES
"""Floats that follow a row's weighted sum of values: a vector of partial sums of weights, then the top score."""


class Running(NamedTuple):
    """One row's softmax so far. Weights are relative to its top score."""

    sums: Floats
    width: int


@inline
def reset(running: Running) -> None:
    fill_zeros(address_of(running.sums), 4 * (running.width + LANES))
    running.sums[running.width + LANES] = -math.inf


@inline
def _admit(running: Running, score: float) -> float:
    """Raise the top score to at least `score`. Returns what to subtract from scores before taking exponentials."""
    place = running.sums + (running.width + LANES)
    if score > place[0]:
        shrink, place[0] = exp(splat(place[0] - score)), score
        for at in range(0, running.width + LANES, LANES):
            store(running.sums + at, load(running.sums + at) * shrink)
    return float(place[0]) if place[0] > -math.inf else 0.0


@inline
def weigh(running: Running, scores: Floats, count: int, first: int, last: int) -> None:
    """Turn `count` scores into weights, with 0 outside `first .. last`. The caller then adds the weighted values."""
    top = splat(-math.inf)
    for at in range(0, count, LANES):
        score = load(scores + at)
        if at < first or at + LANES > last:
            score = where(lanes_below(first - at), -math.inf, where(lanes_below(last - at), score, -math.inf))
            store(scores + at, score)
        top = maximum(top, score)
    shift = splat(_admit(running, lane_max(top)))
    total = load(running.sums + running.width)
    for at in range(0, count, LANES):
        weight = exp(load(scores + at) - shift)
        store(scores + at, weight)
        total = total + weight
    store(running.sums + running.width, total)


@routine
def merge(running: Running, other: Running) -> None:
    """Add the softmax of the same row over other keys."""
    top = other.sums[other.width + LANES]
    factor = exp(splat(top - _admit(running, top)))
    for at in range(0, running.width + LANES, LANES):
        store(running.sums + at, fma(load(other.sums + at), factor, load(running.sums + at)))


@routine
def normalise(running: Running, sink: float) -> None:
    """Leave the output in `sums`: zeros if the row saw nothing."""
    sunk = first_lane(exp(splat(sink - _admit(running, sink))))
    total = lane_sum(load(running.sums + running.width)) + sunk
    share = splat(1 / total)
    for at in range(0, running.width if total else 0, LANES):
        store(running.sums + at, load(running.sums + at) * share)
