"""Attention's gradients for a block of query rows against a block of keys.

Scores have a line per key and a lane per query. So keys and values are never transposed, and the softmax needs no
sums across lanes. With weights p and `dp = dout . v`, a score's gradient is `p * (dp - mean)`, where the mean of dp is
taken under p.
"""

import math
from typing import NamedTuple

from unifops.cpu.kernels.matrices import add_product, corner, flipped, line, new_matrix, set_product, upright
from unifops.cpu.kernels.native import F32, I32, I64, Floats, Ints, Variable, inline, loop, primitive, read, routine
from unifops.cpu.kernels.simd import exp, fma, load, maximum, splat, store, tanh, where
from unifops.cpu.kernels.team import Worker, scratch
from unifops.cpu.kernels.tensors import integers
from unifops.cpu.kernels.tile import Matrix
from unifops.cpu.target import LANES

ROWS = 64
KEYS = 96


class Held(NamedTuple):
    """One head's keys and values in float32, and their gradients so far.

    A key that is not finite is held as zeros, with NaN for its `taint`, so that it spoils only the rows that see it.
    """

    k: Matrix
    v: Matrix
    d_k: Matrix
    d_v: Matrix
    taints: Floats


class Totals(NamedTuple):
    """For each of `ROWS` rows. They start as the top score and two sums of weights, plain and times dp."""

    shifts: Floats
    shares: Floats
    means: Floats
    d_sinks: Floats


class Block(NamedTuple):
    """One thread's query rows, rotated and scaled. Row r sees the keys ranked `firsts[r] .. lasts[r]`.

    Attributes:
        scores: They turn into weights, as `d_scores` turns from dp into the scores' gradients.
        slopes: Those of the softcap.
        biases: A block of the mask, and `flipped_biases` its transpose.
    """

    dim: int
    value_dim: int
    q: Matrix
    flipped_q: Matrix
    d_q: Matrix
    d_out: Matrix
    flipped_d_out: Matrix
    firsts: Ints
    lasts: Ints
    sinks: Floats
    scores: Matrix
    d_scores: Matrix
    slopes: Matrix
    biases: Matrix
    flipped_biases: Matrix


class Patch(NamedTuple):
    """`rows` queries against `count` keys from rank `first`, whose scores lie from line `top`."""

    rows: int
    first: int
    count: int  # type: ignore[assignment]
    top: int


@inline
def new_block(worker: Worker, dim: int, value_dim: int, keys: int, softcap: float, masked: bool) -> Block:
    return Block(
        dim,
        value_dim,
        new_matrix(worker, ROWS, dim),
        new_matrix(worker, dim, ROWS),
        new_matrix(worker, ROWS, dim),
        new_matrix(worker, ROWS, value_dim),
        new_matrix(worker, value_dim, ROWS),
        integers(scratch(worker, 2 * ROWS)),
        integers(scratch(worker, 2 * ROWS)),
        scratch(worker, ROWS),
        new_matrix(worker, keys, ROWS),
        new_matrix(worker, keys, ROWS),
        new_matrix(worker, keys if softcap else 0, ROWS),
        new_matrix(worker, ROWS * masked, KEYS),
        new_matrix(worker, KEYS * masked, ROWS),
    )


@routine
def score(block: Block, held: Held, patch: Patch, softcap: float, masked: bool, tops: Floats) -> None:
    """Fill in scores and dp, with -inf for the keys that a row does not see, and raise `tops` to the scores."""
    rows, first, count, top = patch
    scores, d_scores = corner(block.scores, top, 0), corner(block.d_scores, top, 0)
    set_product(d_scores, upright(corner(held.v, first, 0)), block.flipped_d_out, count, block.value_dim, rows)
    set_product(scores, upright(corner(held.k, first, 0)), block.flipped_q, count, block.dim, rows)
    for key in range(count if softcap or masked else 0):
        for at in range(0, rows, LANES):
            lanes = load(line(scores, key) + at)
            if softcap:
                bent = tanh(lanes / softcap)
                store(line(block.slopes, top + key) + at, 1.0 - bent * bent)
                lanes = bent * softcap
            if masked:
                bias = load(line(block.flipped_biases, key) + at)
                lanes = where(bias == -math.inf, bias, lanes + bias)
            store(line(scores, key) + at, lanes)
    _hide(block, held, patch, tops)


@primitive
def _hide(block: Block, held: Held, patch: Patch, tops: Floats) -> None:
    for at in loop(0, patch.rows, LANES):
        firsts, lasts = ((read(each + at, I64, LANES) - patch.first).to(I32) for each in (block.firsts, block.lasts))
        top = Variable(load(tops + at))
        for key in loop(0, patch.count):
            place = line(block.scores, patch.top + key) + at
            seen = (firsts <= key) & (lasts > key) & (load(place) != -math.inf)
            store(place, lanes := where(seen, load(place) + read(held.taints + (patch.first + key), F32), -math.inf))
            top.set(maximum(top.get(), lanes))
        store(tops + at, top.get())


@primitive
def _weigh(block: Block, patch: Patch, shifts: Floats, sums: Totals) -> None:
    for at in loop(0, patch.rows, LANES):
        shift, total, mean = load(shifts + at), Variable(splat(0.0)), Variable(splat(0.0))
        for key in loop(patch.top, patch.top + patch.count):
            place, d_place = line(block.scores, key) + at, line(block.d_scores, key) + at
            store(place, weight := exp(load(place) - shift))
            store(d_place, d_weight := where(weight == 0.0, weight, load(d_place)))  # a hidden value may be NaN
            total.set(total.get() + weight)
            mean.set(fma(weight, d_weight, mean.get()))
        for target, part in ((sums.shares, total), (sums.means, mean)):
            store(target + at, load(target + at) + part.get())


@routine
def weigh(block: Block, patch: Patch, shifts: Floats, sums: Totals) -> None:
    """Turn scores into weights that still lack their row's share, and add them to `sums`."""
    _weigh(block, patch, shifts, sums)


@routine
def total_up(block: Block, whole: Patch, totals: Totals) -> None:
    """For scores of all the keys that the rows see."""
    for at in range(0, whole.rows, LANES):
        shift = where(load(totals.shifts + at) == -math.inf, splat(0.0), load(totals.shifts + at))
        store(totals.shifts + at, shift)
        store(totals.shares + at, exp(load(block.sinks + at) - shift))
        store(totals.d_sinks + at, load(totals.shares + at))
    for top in range(0, whole.count, KEYS):
        weigh(block, Patch(whole.rows, whole.first + top, min(KEYS, whole.count - top), top), totals.shifts, totals)
    for at in range(0, whole.rows, LANES):
        share = where(load(totals.shares + at) == 0.0, splat(0.0), 1.0 / load(totals.shares + at))
        store(totals.shares + at, share)
        store(totals.means + at, load(totals.means + at) * share)
        store(totals.d_sinks + at, 0.0 - load(totals.d_sinks + at) * share * load(totals.means + at))


@routine
def pull(block: Block, held: Held, patch: Patch, totals: Totals, softcap: float, to_q: bool, to_keys: bool) -> None:
    """Add what some weights give to the gradients of the queries, and to those of the keys and values."""
    rows, first, count, top = patch
    weights, d_scores = corner(block.scores, top, 0), corner(block.d_scores, top, 0)
    for key in range(count):
        for at in range(0, rows, LANES):
            weight = load(line(weights, key) + at) * load(totals.shares + at)
            d_score = weight * (load(line(d_scores, key) + at) - load(totals.means + at))
            store(line(weights, key) + at, weight)
            store(line(d_scores, key) + at, d_score * load(line(block.slopes, top + key) + at) if softcap else d_score)
    if to_keys:
        add_product(corner(held.d_v, first, 0), upright(weights), block.d_out, count, rows, block.value_dim)
        add_product(corner(held.d_k, first, 0), upright(d_scores), block.q, count, rows, block.dim)
    if to_q:
        add_product(block.d_q, flipped(d_scores), corner(held.k, first, 0), rows, count, block.dim)
