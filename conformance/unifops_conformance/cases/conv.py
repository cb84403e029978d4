"""Cases for ``causal_conv1d``."""

import numpy as np

from ..comparisons import require_identical
from ..trial import Trial
from .batches import HOLES, PLAIN, RAGGED, Batch, mask_of
from .catalog import EACH_FLOAT, Arguments, Catalog
from .stateful import add_stateful_cases

case = Catalog("causal_conv1d")


def draw(
    trial: Trial,
    batch: Batch = PLAIN,
    *,
    channels: int = 19,
    width: int = 4,
    dilation: int = 1,
    dtype: str | None = None,
) -> Arguments:
    """Random arguments; ``dtype`` is that of the weights and the state."""
    return {
        "x": batch.poison(trial.normal(*batch.shape, channels)),
        "weight": trial.normal(channels, width, std=width**-0.5, dtype=dtype),
        "bias": trial.normal(channels, dtype=dtype),
        "state": trial.normal(batch.sequences, (width - 1) * dilation, channels, dtype=dtype),
        "activation": "silu",
        "dilation": dilation,
        **batch.padding,
    }


def moving_sum(trial: Trial, *x: float) -> Arguments:
    """One row of one channel under four taps of 1."""
    return {"x": trial.array(x, 1, len(x), 1), "weight": trial.array(1, 1, 4)}


add_stateful_cases(case, draw, carry="state", content="x")


@case({"bias": ["bias"], "activation": ["activation"], "options": ["bias", "activation", "state", "dilation"]})
def without(trial: Trial, omitted: list[str]) -> None:
    trial(**{name: value for name, value in draw(trial).items() if name not in omitted})


@case({width: width for width in (1, 2, 3, 4, 5, 8, 9)})
def width(trial: Trial, width: int) -> None:
    for time in (*range(width + 1), 21):
        trial(**draw(trial, Batch(2, time), width=width))


@case({2: 2, 5: 5})
def dilation(trial: Trial, dilation: int) -> None:
    for batch in (HOLES, Batch(2, 1), Batch(1, 40)):
        trial(**draw(trial, batch, width=3, dilation=dilation))


@case({channels: channels for channels in (1, 16, 64, 1157)})
def channels(trial: Trial, channels: int) -> None:
    for batch in (Batch(2, 1), Batch(2, 70, lengths=[70, 33])):
        trial(**draw(trial, batch, channels=channels))


@case(EACH_FLOAT)
def weights_and_state(trial: Trial, dtype: str) -> None:
    trial(**draw(trial, RAGGED, dtype=dtype))
    trial(**draw(trial, RAGGED, dtype=dtype), donate=True)


@case({"whole": 3, "but_for_a_slot": 4})
def state_with_channels_first(trial: Trial, slots: int) -> None:
    """As transformers and causal-conv1d keep it."""
    for time, donate in ((1, True), (2, True), (1, False)):
        state = trial.normal(2, 70, slots)[:, :, -3:].mT
        trial(**draw(trial, Batch(2, time), channels=70) | {"state": state}, donate=donate)


@case()
def silu_far_from_zero(trial: Trial) -> None:
    x = trial.array([-60000, -1000, -100, -88, -20, 0, 20], 1, 1, 7)
    trial(x=x, weight=trial.array(1, 7, 1), activation="silu")
    trial(x=-x, weight=trial.array(1, 7, 1), activation="silu")


# Faults seen in other libraries.


@case()
def padding_stays_out_of_state(trial: Trial) -> None:
    _, state = trial(**moving_sum(trial, 1, 2, 3, 99, 99), lengths=[3])
    trial.expect("state", state, [1, 2, 3])


@case()
def mask_on_a_single_row(trial: Trial) -> None:
    out, _ = trial(**moving_sum(trial, 100, 100, 1, 2), mask=mask_of("..xx"))
    trial.expect("out", out, [0, 0, 1, 3])


@case()
def row_of_padding(trial: Trial) -> None:
    arguments = draw(trial, Batch(2, 4, mask=mask_of("xxxx", "....")))
    out, state = trial(**arguments)
    trial.expect("out[1]", out[1], 0)
    require_identical("state[1]", state[1], arguments["state"][1])


@case()
def continuation(trial: Trial) -> None:
    _, state = trial(**moving_sum(trial, 1, 2, 3))
    out, _ = trial(**moving_sum(trial, 4, 5, 6), state=state)
    trial.expect("out", out, [10, 14, 18])


@case()
def rollback(trial: Trial) -> None:
    old = trial.array([1, 2, 3], 1, 3, 1)
    _, state = trial(**moving_sum(trial, 4, 5, 6), state=old, lengths=[1])
    trial.expect("state", state, [2, 3, 4])
    trial.expect("old state", old, [1, 2, 3])


@case({"narrow": 3, "wide": 70})
def ollama_full_and_short_row(trial: Trial, channels: int) -> None:
    arguments = draw(trial, Batch(2, 4), channels=channels)
    x, prior = arguments["x"], arguments["state"]
    x[1, 2:] = 99
    out, state = trial(**arguments, lengths=[4, 2])
    solo_out, solo_state = trial(**arguments | {"x": x[:1], "state": prior[:1]})
    require_identical("the full row's out", out[:1], solo_out)
    require_identical("the full row's state", state[:1], solo_state)
    require_identical("the short row's state", state[1], np.concatenate([prior[1, -1:], x[1, :2]]))
