"""Cases for ``attention``, and the options and sizes that ``rope_attention`` is also tried with."""

from collections.abc import Callable

import numpy as np

from ..oracle import Array
from ..trial import Trial
from .batches import HOLES, MASKED_BATCHES, PLAIN, Batch, mask_of
from .catalog import EACH_FLOAT, Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out

case = Catalog("attention")

SCORINGS: dict[str, Arguments] = {
    "not_causal": {"causal": False},
    "window_1": {"window": 1},
    "window_3": {"window": 3},
    "window_beyond_the_keys": {"window": 1000},
    "scale": {"scale": 0.4},
    "zero_scale": {"scale": 0.0},
    "softcap": {"softcap": 1.5},
    "wide_softcap": {"softcap": 50.0},
    "sinks": {"sinks": np.array([-2, 0, 1, 5], np.float32)},
    "together": {"window": 5, "scale": 0.4, "softcap": 2.0, "sinks": np.array([3, -1, 0, 1], np.float32)},
}
HEAD_SIZES: dict[str, Arguments] = {
    "2x1": {"heads": (1, 1), "dims": (2, 1)},
    "33x70": {"heads": (3, 3), "dims": (33, 70)},
    "64x64": {"heads": (9, 3), "dims": (64, 64)},
    "128x128": {"heads": (8, 1), "dims": (128, 128)},
}
# New tokens, earlier tokens and scoring, sized to cross the borders of a kernel's tiles.
SPANS: dict[str, tuple[int, int, Arguments]] = {
    "decode": (1, 1130, {}),
    "decode_window": (1, 1130, {"window": 300, "sinks": np.array([4, 6], np.float32)}),
    "speculate": (5, 1130, {}),
    "prefill": (330, 0, {}),
    "prefill_window": (270, 45, {"window": 70}),
    "prefill_not_causal": (140, 131, {"causal": False}),
    "chunk": (70, 1130, {"softcap": 5.0}),
}


def draw_tokens(
    trial: Trial, queries: Batch, keys: Batch, *, heads: tuple[int, int] = (4, 2), dims: tuple[int, int] = (19, 11)
) -> Arguments:
    """Random q, k and v; ``heads`` is (query, key) and ``dims`` is (key, value)."""
    return {
        "q": queries.poison(trial.normal(*queries.shape, heads[0], dims[0])),
        "k": keys.poison(trial.normal(*keys.shape, heads[1], dims[0])),
        "v": keys.poison(trial.normal(*keys.shape, heads[1], dims[1])),
    }


def draw(trial: Trial, queries: Batch = PLAIN, keys: Batch | None = None, **sizes: tuple[int, int]) -> Arguments:
    keys = keys or queries
    masks = {"mask": queries.padding.get("mask"), "key_mask": keys.padding.get("mask")}
    return draw_tokens(trial, queries, keys, **sizes) | masks


def equal_scores(trial: Trial, queries: int, values: list[float]) -> Arguments:
    q, k = trial.array(1, 1, queries, 1, 1), trial.array(1, 1, len(values), 1, 1)
    return {"q": q, "k": k, "v": trial.array(values, *k.shape)}


# Row by row, there are more real keys than real queries, fewer, more, no queries, and no keys.
_PAST_AND_HOLES = Batch(
    5, 13, mask=mask_of(".xxx...xxxxxx", "....x.x......", "x.xx.x..xx.x.", "xxxx.........", "." * 13)
)


@case(MASKED_BATCHES)
def padding(trial: Trial, batch: Batch) -> None:
    trial(**draw(trial, batch))


@case(
    {
        "more_keys": (PLAIN, Batch(2, 14)),
        "fewer_keys": (PLAIN, Batch(2, 4)),
        "no_keys": (PLAIN, Batch(2, 0)),
        "no_queries": (Batch(2, 0), PLAIN),
        "only_mask": (HOLES, Batch(5, 13)),
        "only_key_mask": (Batch(5, 3), _PAST_AND_HOLES),
        "both_masks": (HOLES, _PAST_AND_HOLES),
    }
)
def queries_are_the_last_keys(trial: Trial, batches: tuple[Batch, Batch]) -> None:
    trial(**draw(trial, *batches))


@case(SCORINGS)
def scoring(trial: Trial, options: Arguments) -> None:
    for batches in ((PLAIN, PLAIN), (Batch(2, 1), PLAIN), (HOLES, _PAST_AND_HOLES)):
        trial(**draw(trial, *batches), **options)


@case(HEAD_SIZES)
def head_size(trial: Trial, sizes: Arguments) -> None:
    for time in (1, 21):
        trial(**draw(trial, Batch(2, time), Batch(2, 37), **sizes))


@case(SPANS)
def span(trial: Trial, span: tuple[int, int, Arguments]) -> None:
    new, earlier, options = span
    trial(**draw(trial, Batch(1, new), Batch(1, earlier + new), heads=(2, 1)), **options)


@case()
def long_key_mask(trial: Trial) -> None:
    """Whole tiles of keys are padding, first among them the one that a running softmax starts from."""
    keys = Batch(2, 1200, mask=mask_of("." * 700 + "x" * 500, "xx." * 100 + "." * 600 + "x" * 300))
    for time in (1, 20):
        trial(**draw(trial, Batch(2, time), keys, heads=(2, 1)))


@case(EACH_FLOAT)
def sinks(trial: Trial, dtype: str) -> None:
    trial(**draw(trial, HOLES, _PAST_AND_HOLES), sinks=trial.normal(4, std=2, dtype=dtype))


@case({"bool": "bool"} | EACH_FLOAT)
def attn_mask(trial: Trial, dtype: str) -> None:
    for rows, queries, keys, options in (
        (1, PLAIN, PLAIN, {"causal": False}),
        (5, HOLES, _PAST_AND_HOLES, SCORINGS["together"]),
        (1, Batch(1, 40), Batch(1, 300), {}),
    ):
        allowed = trial.random.random((rows, 1, queries.shape[1], keys.shape[1])) < 0.7
        allowed[:, :, 2] = False
        additive = np.where(allowed, trial.random.normal(size=allowed.shape), -np.inf)
        trial(**draw(trial, queries, keys), attn_mask=allowed if dtype == "bool" else additive.astype(dtype), **options)


@case(LAYOUTS)
def layout(trial: Trial, layout: Layout) -> None:
    options = {"attn_mask": trial.normal(5, 1, 9, 13), "sinks": trial.normal(4)}
    trial(**lay_out(draw(trial), layout))
    trial(**lay_out(draw(trial, HOLES, _PAST_AND_HOLES) | options, layout))


@case({"high": 100, "low": -110})
def scores_beyond_exp(trial: Trial, score: float) -> None:
    """In float32, exp of these overflows or vanishes unless the largest score is taken off first."""
    k = trial.array(score + trial.random.integers(4, size=(1, 40, 1, 1)))
    trial(q=trial.array(1, 1, 40, 1, 1), k=k, v=trial.normal(1, 40, 1, 5), scale=1.0)


@case()
def nan_stays_in_its_row(trial: Trial) -> None:
    arguments = draw(trial, Batch(3, 9))
    arguments["v"][1] = np.nan
    trial(**arguments)


# Faults seen in other libraries.

_HIDINGS: dict[str, Callable[[Array], Arguments]] = {
    "key_mask": lambda seen: {"key_mask": seen},
    "bool": lambda seen: {"attn_mask": seen[None, None]},
    "additive": lambda seen: {"attn_mask": np.where(seen, 0, -np.inf).astype(np.float32)[None, None]},
}


@case({name: hide(mask_of("..")) for name, hide in _HIDINGS.items()})
def query_sees_no_key(trial: Trial, hiding: Arguments) -> None:
    trial.expect("out", trial(**equal_scores(trial, 1, [1, 3]), **hiding), 0)


@case({name: hide(mask_of("x.")) for name, hide in _HIDINGS.items()})
def masked_nan(trial: Trial, hiding: Arguments) -> None:
    arguments = equal_scores(trial, 1, [3, np.nan])
    arguments["k"][0, 1] = np.nan
    trial.expect("out", trial(**arguments, **hiding), 3)


@case({name: _HIDINGS[name](mask_of("x.", "xx")) for name in ("bool", "additive")})
def nan_masked_for_one_query(trial: Trial, hiding: Arguments) -> None:
    arguments = equal_scores(trial, 2, [3, np.nan])
    arguments["k"][0, 1] = np.nan
    trial.expect("out", trial(**arguments, **hiding, causal=False), [3, np.nan])


@case()
def causal_diagonal(trial: Trial) -> None:
    trial.expect("out", trial(**equal_scores(trial, 2, [1, 2, 3, 4, 5])), [2.5, 3])


@case()
def key_heads_repeat(trial: Trial) -> None:
    out = trial(q=trial.array(1, 1, 1, 4, 1), k=trial.array(1, 1, 1, 2, 1), v=trial.array([1, 2], 1, 1, 2, 1))
    trial.expect("out", out, [1, 1, 2, 2])
