"""Cases for ``linear``."""

from ..trial import Trial
from .catalog import EACH_FLOAT, Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out

case = Catalog("linear")


def draw_weight(trial: Trial, rows: int, columns: int, dtype: str | None = None) -> Arguments:
    return {"weight": trial.normal(rows, columns, std=max(columns, 1) ** -0.5, dtype=dtype)}


@case({tokens: tokens for tokens in (0, 1, 2, 7, 16, 70)})
def tokens(trial: Trial, tokens: int) -> None:
    for rows, columns in ((133, 1024), (50, 96), (70, 515), (1, 7), (3, 0)):
        trial(x=trial.normal(tokens, columns), **draw_weight(trial, rows, columns), bias=trial.normal(rows))


@case(EACH_FLOAT)
def weight(trial: Trial, dtype: str) -> None:
    for axes in ((), (2, 1), (2, 20)):
        trial(x=trial.normal(*axes, 128), **draw_weight(trial, 9, 128, dtype))


@case(LAYOUTS)
def layout(trial: Trial, layout: Layout) -> None:
    for tokens in (1, 20):
        trial(**lay_out({"x": trial.normal(tokens, 576), **draw_weight(trial, 70, 576)}, layout))
