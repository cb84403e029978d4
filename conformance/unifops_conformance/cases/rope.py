"""Cases for ``apply_rope``, and the ropes that ``rope_attention`` is also tried with."""

import numpy as np

from ..oracle import Rope, RopeTable
from ..subject import ConfiguredRope
from ..trial import Trial
from .catalog import EACH_FLOAT, Arguments, Catalog
from .layouts import LAYOUTS, Layout, lay_out

case = Catalog("apply_rope")

# Trained lengths are short, so that the cases' positions fall on both sides and the ramps span several pairs.
_TRAINED = {"original_max_position_embeddings": 64}
_LINEAR = {"rope_type": "linear", "factor": 2.5}
_DYNAMIC = {"rope_type": "dynamic", "factor": 3.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_TRAINED}
_YARN = {"rope_type": "yarn", "factor": 4.0, **_TRAINED}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + pair / 8 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
    **_TRAINED,
}

ROPES = {
    "halves": Rope(16),
    "interleaved": Rope(16, base=500.0, interleaved=True),
    "linear": Rope(16, scaling=_LINEAR),
    "dynamic": Rope(16, scaling={**_DYNAMIC, "max_position_embeddings": 64}),
    "llama3": Rope(16, base=500.0, scaling=_LLAMA3),
    "yarn": Rope(16, scaling=_YARN),
    "yarn_betas": Rope(16, base=100.0, scaling={**_YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False}),
    "yarn_mscale": Rope(16, interleaved=True, scaling={**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}),
    "yarn_attention_factor": Rope(16, scaling={**_YARN, "attention_factor": 0.8}),
    "longrope": Rope(16, scaling={**_LONGROPE, "factor": 16.0}),
    "longrope_attention_factor": Rope(16, scaling={**_LONGROPE, "factor": 16.0, "attention_factor": 1.1}),
}
MROPES = {
    "sections": Rope(16, scaling={"rope_type": "default", "mrope_section": [2, 3, 3]}),
    "interleaved": Rope(16, scaling={"rope_type": "default", "mrope_section": [4, 3, 1], "mrope_interleaved": True}),
    "yarn": Rope(16, interleaved=True, scaling={**_YARN, "mrope_section": [4, 2, 2]}),
}


def draw_table(trial: Trial, *shape: int, interleaved: bool = False, dtype: str | None = None) -> RopeTable:
    angles = trial.random.uniform(-np.pi, np.pi, shape)
    return RopeTable(trial.array(np.cos(angles), dtype=dtype), trial.array(np.sin(angles), dtype=dtype), interleaved)


def configured(rope: Rope, layer_type: str | None = None, **config: object) -> ConfiguredRope:
    """``rope`` as it should come out of a model's config."""
    model = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 256, **config}
    return ConfiguredRope(rope.dim, rope.base, rope.interleaved, rope.scaling, model, layer_type)


@case(ROPES)
def rope(trial: Trial, rope: Rope) -> None:
    trial(x=trial.normal(2, 70, 3, 16), rope=rope)
    # Rows that end below, at, just past and far past the trained length.
    positions = np.array([[5, 0, 3], [61, 63, 62], [64, 1, 2], [999_999, 1_000_000, 7]])
    trial(x=trial.normal(4, 3, 3, 16), rope=rope, positions=positions)


@case(MROPES)
def mrope(trial: Trial, rope: Rope) -> None:
    for positions in (trial.random.integers(200, size=(3, 3, 5)), trial.random.integers(200, size=(3, 5)), None):
        trial(x=trial.normal(3, 5, 2, 19), rope=rope, positions=positions)


@case({"2_of_2": (2, 2), "6_of_7": (6, 7), "64_of_256": (64, 256), "70_of_70": (70, 70), "128_of_128": (128, 128)})
def rotated_channels(trial: Trial, dims: tuple[int, int]) -> None:
    positions = trial.random.integers(1_000_000, size=(2, 5), dtype=np.int32)
    for interleaved in (False, True):
        trial(x=trial.normal(2, 5, 3, dims[1]), rope=Rope(dims[0], 1e6, interleaved), positions=positions)


@case(EACH_FLOAT)
def table(trial: Trial, dtype: str) -> None:
    for rows, interleaved in ((1, False), (3, False), (3, True)):
        trial(x=trial.normal(3, 5, 2, 23), rope=draw_table(trial, rows, 5, 9, interleaved=interleaved, dtype=dtype))


@case({"no_rows": (0, 3), "no_tokens": (2, 0)})
def empty(trial: Trial, shape: tuple[int, int]) -> None:
    for rope in (ROPES["halves"], ROPES["dynamic"], draw_table(trial, *shape, 8)):
        trial(x=trial.normal(*shape, 2, 16), rope=rope)


@case(LAYOUTS)
def layout(trial: Trial, layout: Layout) -> None:
    angles: Arguments
    for angles in (
        {"rope": Rope(16), "positions": trial.random.integers(200, size=(2, 5))},
        {"rope": draw_table(trial, 2, 5, 8)},
    ):
        trial(**lay_out({"x": trial.normal(2, 5, 3, 19), **angles}, layout))


@case(
    {
        "rope_parameters": configured(ROPES["llama3"], rope_parameters={**_LLAMA3, "rope_theta": 500.0}),
        "rope_scaling": configured(ROPES["linear"], rope_theta=1e4, rope_scaling={"type": "linear", "factor": 2.5}),
        "partial": configured(Rope(8, 500.0), head_dim=32, rope_theta=500.0, partial_rotary_factor=0.25),
        "dynamic": configured(
            ROPES["dynamic"], max_position_embeddings=64, rope_parameters={**_DYNAMIC, "rope_theta": 1e4}
        ),
        "longrope_without_factor": configured(
            ROPES["longrope"], max_position_embeddings=1024, rope_parameters={**_LONGROPE, "rope_theta": 1e4}
        ),
        "layer_type": configured(
            ROPES["linear"],
            "full_attention",
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
                "full_attention": {**_LINEAR, "rope_theta": 1e4},
            },
        ),
    }
)
def from_config(trial: Trial, rope: Rope) -> None:
    trial(x=trial.normal(1, 70, 2, 32), rope=rope)


@case()
def positions_beside_a_table(trial: Trial) -> None:
    arguments = {"x": trial.normal(1, 2, 1, 4), "rope": draw_table(trial, 1, 2, 2)}
    trial(**arguments)
    trial.expect_refusal("apply_rope", **arguments, positions=np.array([[0, 1]]))


# Faults seen in other libraries.


@case()
def angles_keep_their_precision(trial: Trial) -> None:
    out = trial(x=trial.array([1, 0], 1, 1, 1, 2), rope=Rope(2), positions=np.array([[65_536]]))
    trial.expect("out", out, [-0.7218, 0.6921], within=0.00005)
