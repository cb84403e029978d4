"""Cases for ``rope_attention`` and its cache."""

import numpy as np
from numpy.typing import ArrayLike

import unifops

from ..comparisons import require_form, require_identical
from ..oracle import KVCache, Rope
from ..trial import Trial
from .attention import HEAD_SIZES, SCORINGS, SPANS, draw_tokens, equal_scores
from .batches import HOLES, PACKED, PLAIN, RAGGED, Batch
from .catalog import EACH_FLOAT, Arguments, Catalog
from .rope import MROPES, ROPES, draw_table
from .stateful import add_stateful_cases

case = Catalog("rope_attention")


def draw(
    trial: Trial, batch: Batch = PLAIN, *, cached: ArrayLike = (6, 0, 3), spare: int = 2, **sizes: tuple[int, int]
) -> Arguments:
    """Random arguments, with a cache whose rows hold ``cached`` tokens in turn and NaN in their other slots."""
    tokens = draw_tokens(trial, batch, batch, **sizes)
    slots = Batch(batch.sequences, np.max(cached) + spare, lengths=np.resize(cached, batch.sequences))
    earlier = draw_tokens(trial, slots, slots, **sizes)
    keys, values = (earlier[name].swapaxes(1, 2).copy() for name in "kv")
    rope = Rope(keys.shape[3] // 2 * 2)
    return tokens | {"rope": rope, "cache": KVCache(keys, values, slots.padding["lengths"]), **batch.padding}


def with_offsets(arguments: Arguments, *offsets: int) -> Arguments:
    cache = arguments["cache"]
    return arguments | {"cache": cache._replace(offsets=np.resize(offsets, len(cache.lengths)))}


add_stateful_cases(case, draw, carry="cache", content="v")


@case(SCORINGS)
def scoring(trial: Trial, options: Arguments) -> None:
    for batch in (Batch(3, 1), HOLES, PACKED):
        trial(**draw(trial, batch), **options)


@case(HEAD_SIZES)
def head_size(trial: Trial, sizes: Arguments) -> None:
    for time in (1, 21):
        trial(**draw(trial, Batch(2, time), cached=(16, 35), **sizes))


@case(SPANS)
def span(trial: Trial, span: tuple[int, int, Arguments]) -> None:
    new, earlier, options = span
    batch = Batch(2, new, lengths=[new, new // 3 + 1])
    trial(**draw(trial, batch, cached=(earlier, earlier // 5), heads=(2, 1)), **options)


@case(ROPES | {"none": None})
def rope(trial: Trial, rope: Rope | None) -> None:
    # With their real tokens, the rows end on both sides of the trained length, 64, and exactly at it.
    trial(**with_offsets(draw(trial, RAGGED), 53, 56, 7, 999_990) | {"rope": rope})
    trial(**draw(trial, PACKED, cached=(60,)) | {"rope": rope})


@case({"halves": ROPES["halves"], "dynamic": ROPES["dynamic"]} | {f"mrope_{name}": MROPES[name] for name in MROPES})
def positions(trial: Trial, rope: Rope) -> None:
    axes = (3,) if "mrope_section" in (rope.scaling or {}) else ()
    for batch in (PLAIN, HOLES, PACKED):
        # A position at padding must not count towards the row's length.
        positions = np.where(batch.padded, 10**6, trial.random.integers(90, size=axes + batch.shape))
        trial(**with_offsets(draw(trial, batch), 5, 0) | {"rope": rope}, positions=positions)


@case(EACH_FLOAT)
def table_and_sinks(trial: Trial, dtype: str) -> None:
    sinks = trial.normal(4, dtype=dtype)
    trial(**draw(trial, RAGGED) | {"rope": draw_table(trial, 1, 9, 8, dtype=dtype)}, sinks=sinks)
    for batch in (HOLES, PACKED):
        table = draw_table(trial, *batch.shape, 5, interleaved=True, dtype=dtype)
        batch.poison(table.cos)
        batch.poison(table.sin)
        trial(**draw(trial, batch) | {"rope": table}, sinks=sinks)


@case({"kept": False, "donated": True})
def fixed_capacity(trial: Trial, donate: bool) -> None:
    # Only real tokens need room: the first row is filled exactly, though six cached and nine more would not fit.
    trial(**draw(trial, RAGGED, spare=5), grow=False, donate=donate)
    trial(**draw(trial, PACKED, spare=30), grow=False, donate=donate)
    trial.expect_refusal("rope_attention", **draw(trial, RAGGED, spare=4), grow=False, donate=donate)


@case({"kept": False, "donated": True})
def prefill_then_decode(trial: Trial, donate: bool) -> None:
    cache = None
    for batch in (RAGGED, *[Batch(4, 1)] * 10):
        _, cache = trial(**draw(trial, batch) | {"cache": cache}, donate=donate)


@case()
def rewind(trial: Trial) -> None:
    _, cache = trial(**draw(trial))
    trial(**draw(trial, Batch(2, 2)) | {"cache": cache._replace(lengths=np.array([7, 1], np.int32))})


@case({"no_room": 0, "room": 12})
def empty_cache(trial: Trial, capacity: int) -> None:
    arguments = draw(trial)
    cache = trial.subject.fetch(unifops.KVCache.empty(2, 2, capacity, 19, 11, like=trial.subject.send(arguments["k"])))
    require_form("keys", cache.keys, (2, 2, capacity, 19), trial.dtype)
    require_form("values", cache.values, (2, 2, capacity, 11), trial.dtype)
    trial.expect("lengths", cache.lengths.astype(float), 0)
    trial(**arguments | {"cache": cache})


@case()
def keep_last(trial: Trial) -> None:
    arguments = draw(trial, Batch(3, 2))
    full = cache = arguments["cache"]
    lengths = full.lengths.tolist()
    for count in (4, 2):
        cache = trial.subject.fetch(trial.subject.send(cache).keep_last(count))
        offsets = [max(length - count, 0) for length in lengths]
        trial.expect("offsets", cache.offsets.astype(float), offsets)
        trial.expect("lengths", cache.lengths.astype(float), np.subtract(lengths, offsets))
        for n, (start, stop) in enumerate(zip(offsets, lengths, strict=True)):
            require_identical(f"keys[{n}]", cache.keys[n, :, : stop - start], full.keys[n, :, start:stop])
            require_identical(f"values[{n}]", cache.values[n, :, : stop - start], full.values[n, :, start:stop])
        trial(**arguments | {"cache": cache})


# Faults seen in other libraries.


@case()
def causal_diagonal(trial: Trial) -> None:
    _, cache = trial(**equal_scores(trial, 3, [1, 2, 3]), rope=None)
    out, _ = trial(**equal_scores(trial, 2, [4, 5]), rope=None, cache=cache)
    trial.expect("out", out, [2.5, 3])


@case()
def packed_sequences_stay_apart(trial: Trial) -> None:
    out, _ = trial(**equal_scores(trial, 4, [1, 1, 0, 0]), rope=None, cu_seqlens=[0, 2, 4])
    trial.expect("out", out, [1, 1, 0, 0])


@case()
def angles_keep_their_precision(trial: Trial) -> None:
    x = trial.array([1, 0], 1, 1, 1, 2)
    _, cache = trial(q=x, k=x, v=x, rope=Rope(2), positions=np.array([[65_536]]))
    trial.expect("the cached key", cache.keys[:, :, :1], [-0.7218, 0.6921], within=0.00005)
