"""Cases for ``rms_norm``."""

from ..trial import Trial
from .catalog import EACH_FLOAT, Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out

case = Catalog("rms_norm")


def draw(trial: Trial, *shape: int, dtype: str | None = None) -> Arguments:
    """``dtype`` is that of the weight and the gate."""
    weight, gate = trial.normal(shape[-1], dtype=dtype), trial.normal(*shape, dtype=dtype)
    return {"x": trial.normal(*shape), "weight": weight, "gate": gate, "offset": 1.0}


@case({"one_row": (70,), "one_feature": (3, 1), "heads": (2, 3, 2, 128), "wide": (20, 1024), "no_rows": (0, 5)})
def shape(trial: Trial, shape: tuple[int, ...]) -> None:
    trial(**draw(trial, *shape))


@case(EACH_FLOAT)
def weight_and_gate(trial: Trial, dtype: str) -> None:
    trial(**draw(trial, 3, 70, dtype=dtype))


@case(LAYOUTS)
def layout(trial: Trial, layout: Layout) -> None:
    trial(**lay_out(draw(trial, 2, 3, 70), layout))


@case()
def epsilon_is_under_the_root(trial: Trial) -> None:
    out = trial(x=trial.array([[0.5, 0.5], [0.0, 0.0]]), weight=trial.array([1, 2]), eps=0.75)
    trial.expect("out", out, [0.5, 1, 0, 0])
