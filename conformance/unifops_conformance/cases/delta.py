"""Cases for ``gated_delta``."""

import numpy as np

from .. import oracle
from ..comparisons import require_identical, require_within
from ..trial import Trial
from .batches import HOLES, PACKED, PLAIN, RAGGED, Batch, mask_of
from .catalog import EACH_FLOAT, Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out
from .stateful import add_stateful_cases

case = Catalog("gated_delta")

PER_TOKEN = ("q", "k", "v", "beta", "log_decay", "decay")


def draw(
    trial: Trial,
    batch: Batch = PLAIN,
    *,
    heads: tuple[int, int] = (2, 4),
    dims: tuple[int, int] = (7, 19),
    gate: tuple[str, float, float] | None = ("log_decay", -0.3, 0),
    per_channel: bool = False,
    dtype: str | None = None,
) -> Arguments:
    """Random arguments; ``heads`` and ``dims`` are (key, value), and ``dtype`` is that of the gates and the state."""
    (key_heads, value_heads), (key_dim, value_dim) = heads, dims
    tokens = {
        "q": trial.normal(*batch.shape, key_heads, key_dim),
        # Keys of about unit length keep the recurrence from amplifying its errors.
        "k": trial.normal(*batch.shape, key_heads, key_dim, std=key_dim**-0.5),
        "v": trial.normal(*batch.shape, value_heads, value_dim),
        "beta": trial.uniform(0, 1, *batch.shape, value_heads, dtype=dtype),
    }
    if gate:
        name, low, high = gate
        tokens[name] = trial.uniform(low, high, *batch.shape, value_heads, *[key_dim] * per_channel, dtype=dtype)
    state = trial.normal(batch.sequences, value_heads, *dims, dtype=dtype or oracle.accumulator(trial.dtype))
    return {name: batch.poison(x) for name, x in tokens.items()} | {"state": state, **batch.padding}


def unit_keys(trial: Trial, v: list[float] | oracle.Array, **gates: float) -> Arguments:
    """One row of one head, with a value per token, the same unit vector for every q and k, and constant gates."""
    time = len(v)
    key = trial.array(0.5, 1, time, 1, 4)
    constants = {name: trial.array(value, 1, time, 1) for name, value in gates.items()}
    return {"q": key, "k": key, "v": trial.array(v, 1, time, 1, 1), "scale": 1.0, **constants}


def only_decaying(trial: Trial, time: int, log_decay: float) -> Arguments:
    """A 1 x 1 state of 1, which nothing is written to."""
    one = trial.array(1, 1, time, 1, 1)
    gates = {"beta": trial.array(0, 1, time, 1), "log_decay": trial.array(log_decay, 1, time, 1)}
    return {"q": one, "k": one, "v": one, "scale": 1.0, "state": trial.array(1, 1, 1, 1, 1), **gates}


def cut(arguments: Arguments, *index: slice) -> Arguments:
    """The arguments for some rows and tokens."""
    return {name: value[index] if name in PER_TOKEN else value for name, value in arguments.items()}


add_stateful_cases(case, draw, carry="state", content="v")


@case(
    {
        "none": {"gate": None},
        "log": {},
        "log_per_channel": {"per_channel": True},
        "strong_log_per_channel": {"gate": ("log_decay", -30, 0), "per_channel": True},
        "linear": {"gate": ("decay", 0.7, 1)},
        "linear_per_channel": {"gate": ("decay", 0.7, 1), "per_channel": True},
        "negative": {"gate": ("decay", -1, 1)},
        "negative_per_channel": {"gate": ("decay", -1, 1), "per_channel": True},
    }
)
def gate(trial: Trial, options: Arguments) -> None:
    for batch in (Batch(2, 1), HOLES, PACKED, Batch(1, 70)):
        trial(**draw(trial, batch, **options))


@case({"per_head": False, "per_channel": True})
def sudden_gates(trial: Trial, per_channel: bool) -> None:
    """Small gates still count after a huge one, which differences of cumulative logs lose."""
    for name, low, high, sudden in (("log_decay", -0.05, 0, [-np.inf, -1e4]), ("decay", 0.95, 1, [0, 1e-7])):
        arguments = draw(trial, Batch(1, 80), gate=(name, low, high), per_channel=per_channel)
        chosen = trial.random.random(arguments[name].shape) < 0.05
        arguments[name][chosen] = np.resize(sudden, chosen.sum())
        trial(**arguments)


@case(
    {
        "1x1": {"heads": (1, 1), "dims": (1, 1)},
        "33x5": {"heads": (1, 3), "dims": (33, 5)},
        "16x83": {"heads": (3, 3), "dims": (16, 83)},
        "128x128": {"heads": (1, 2), "dims": (128, 128)},
        "64x80_per_channel": {"heads": (1, 2), "dims": (64, 80), "per_channel": True},
    }
)
def head_size(trial: Trial, options: Arguments) -> None:
    for batch in (Batch(2, 1), Batch(1, 141)):
        trial(**draw(trial, batch, **options), qk_l2norm=True)


@case({"scale": {"scale": 0.3}, "zero_scale": {"scale": 0.0}, "l2norm": {"qk_l2norm": True}})
def option(trial: Trial, options: Arguments) -> None:
    trial(**draw(trial, HOLES), **options)


@case()
def beta_up_to_two(trial: Trial) -> None:
    trial(**draw(trial, Batch(1, 70)) | {"beta": trial.uniform(0, 2, 1, 70, 4)}, qk_l2norm=True)


@case(EACH_FLOAT)
def gates_and_state(trial: Trial, dtype: str) -> None:
    trial(**draw(trial, RAGGED, dtype=dtype))
    trial(**draw(trial, RAGGED, dtype=dtype, per_channel=True), donate=True)


@case(LAYOUTS)
def layout_per_channel(trial: Trial, layout: Layout) -> None:
    trial(**lay_out(draw(trial, RAGGED, per_channel=True), layout))


@case()
def idle_state_keeps_every_bit(trial: Trial) -> None:
    arguments = draw(trial, Batch(2, 3, lengths=[3, 0]))
    arguments["state"][1, 0, 0, :3] = [-0.0, np.inf, np.nan]
    trial(**arguments)


# Faults seen in other libraries.


@case()
def padding_stays_out_of_state(trial: Trial) -> None:
    _, state = trial(**only_decaying(trial, 2, log_decay=-1), lengths=[0])
    trial.expect("state", state, 1)
    arguments = only_decaying(trial, 3, log_decay=-1)
    arguments["log_decay"][0, 0] = 0
    _, state = trial(**arguments, lengths=[1])
    trial.expect("state after a real token", state, 1)


@case()
def row_of_padding(trial: Trial) -> None:
    arguments = draw(trial, Batch(2, 4, mask=mask_of("xxxx", "....")))
    out, state = trial(**arguments)
    trial.expect("out[1]", out[1], 0)
    require_identical("state[1]", state[1], arguments["state"][1])


@case()
def packed_sequences_stay_apart(trial: Trial) -> None:
    out, state = trial(**unit_keys(trial, [1, 1, 0, 0], beta=0.5), cu_seqlens=[0, 2, 4])
    trial.expect("out", out, [0.5, 0.75, 0, 0])
    trial.expect("state", state, [[0.375] * 4, [0.0] * 4])


@case({split: split for split in (1, 2, 63, 64, 65)})
def continuation(trial: Trial, split: int) -> None:
    arguments = draw(trial, Batch(1, 130), heads=(1, 2))
    head, state = trial(**cut(arguments, slice(None), slice(split)))
    tail, state = trial(**cut(arguments, slice(None), slice(split, None)) | {"state": state})
    whole_out, whole_state = oracle.gated_delta(**arguments)
    trial.expect("out", np.concatenate([head, tail], axis=1), whole_out)
    trial.expect("state", state, whole_state)


@case()
def strong_decay(trial: Trial) -> None:
    v = trial.normal(64).astype(np.float64)
    out, _ = trial(**unit_keys(trial, v, beta=0.5, log_decay=-27.6))
    trial.expect("out", out, v / 2, within=1e-11)  # exp(-27.6) is 1e-12, not 0


@case()
def gate_of_minus_infinity(trial: Trial) -> None:
    arguments = draw(trial, Batch(1, 64))
    arguments["log_decay"][0, 10] = -np.inf
    out, state = trial(**arguments)
    del arguments["state"]
    fresh_out, fresh_state = oracle.gated_delta(**cut(arguments, slice(None), slice(10, None)))
    trial.expect("out", out[:, 10:], fresh_out)
    trial.expect("state", state, fresh_state)


@case()
def no_decay(trial: Trial) -> None:
    out, _ = trial(**unit_keys(trial, np.ones(130), beta=0.5, log_decay=0))
    trial.expect("out", out, 1 - 0.5 ** np.arange(1, 131))


@case()
def repeated_keys(trial: Trial) -> None:
    v = trial.normal(64).astype(np.float64)
    out, _ = trial(**unit_keys(trial, v, beta=1))
    trial.expect("out", out, v)


@case(dtypes=("bfloat16",))
def state_outlasts_bfloat16(trial: Trial) -> None:
    arguments = only_decaying(trial, 1, log_decay=-0.001)
    for _ in range(1000):
        _, arguments["state"] = trial(**arguments)
    trial.expect("state", arguments["state"], 0.368, within=0.0005)


@case({"tiny": (0.001, 0.707), "zero": (0, 0)})
def l2norm_epsilon(trial: Trial, length_and_normalized: tuple[float, float]) -> None:
    length, normalized = length_and_normalized
    x = trial.array([length, 0], 1, 1, 1, 2)
    common = {"q": x, "k": x, "v": trial.array(1, 1, 1, 1, 1), "scale": 1.0, "qk_l2norm": True}
    out, _ = trial(**common, beta=trial.array(0, 1, 1, 1), state=trial.array(1, 1, 1, 2, 1))
    trial.expect("q, read from a state of ones", out, normalized, within=0.0005)
    _, state = trial(**common, beta=trial.array(1, 1, 1, 1))
    trial.expect("k, written to an empty state", state, [normalized, 0], within=0.0005)


@case()
def log_gate_is_a_logarithm(trial: Trial) -> None:
    _, state = trial(**only_decaying(trial, 1, log_decay=-0.5))
    trial.expect("state", state, 0.607, within=0.0005)


@case()
def key_heads_repeat(trial: Trial) -> None:
    q, k, v = trial.array([1, 2], 1, 1, 2, 1), trial.array(1, 1, 1, 2, 1), trial.array(1, 1, 1, 4, 1)
    out, _ = trial(q=q, k=k, v=v, beta=trial.array(1, 1, 1, 4), scale=1.0)
    trial.expect("out", out, [1, 1, 2, 2])


@case()
def state_is_keys_by_values(trial: Trial) -> None:
    k, v = trial.array([0, 1], 1, 1, 1, 2), trial.array([1, 2, 3], 1, 1, 1, 3)
    _, state = trial(q=k, k=k, v=v, beta=trial.array(1, 1, 1, 1))
    trial.expect("state", state, [[0, 0, 0], [1, 2, 3]])


@case()
def ollama_full_and_short_row(trial: Trial) -> None:
    arguments = draw(trial, Batch(2, 4), heads=(1, 2), dims=(4, 4), gate=None)
    arguments["scale"] = 1.0
    arguments["decay"] = trial.array([0.9, -0.1, 0, 0.1, 0.5], 2, 4, 2)
    arguments["beta"] = trial.array([-0.3, 0.5, -0.1], 2, 4, 2)
    arguments["state"] = arguments["state"].swapaxes(2, 3)  # Ollama stores [B, Hv, Dv, Dk]
    _, state = trial(**arguments, lengths=[4, 2])
    _, solo_state = trial(**cut(arguments, slice(1, 2), slice(2)) | {"state": arguments["state"][1:]})
    require_within("the short row's state", state[1:], solo_state, 1e-4)
