"""What the runner knows of a contender, and what the peers of different libraries have in common."""

from collections.abc import Callable
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from unifops.plugin import Array, Framework, HostArray
from unifops.registry import load_framework
from unifops_bench.workloads import Arrays, Attending, Matrix
from unifops_numpy import aligned_empty

Run = Callable[[], Array]
"""One call. It returns the main output, which a reshape would bring to unifops' layout."""

MODULES = {"numpy": "numpy", "torch": "torch", "onnx": "ndonnx", "paddle": "paddle", "mlx": "mlx", "jax": "jax"}
"""The module that each framework's plugin serves."""

device: ContextVar[Any] = ContextVar("unifops_bench.device", default=None)
"""Where torch's contenders get their inputs, if not on the CPU."""

_MOST_SCORES = 1 << 28


class Settings(NamedTuple):
    frameworks: tuple[str, ...]
    rounds: int = 1
    implementation: str | None = None
    peers: tuple[str, ...] = ("",)
    """A peer runs if its name contains one of these."""
    ggml: Path | None = None
    device: str = "cpu"
    graph: bool = False
    executorch: bool = False


class Contender(NamedTuple):
    """`build` prepares one layer, outside the timing. `framework` says whose users would call it."""

    name: str
    framework: str
    build: Callable[[], Run]
    ours: bool = False
    pads_like_us: bool = False
    """Other peers get padding on the right, where it needs no mask, or none at all."""


class CannotError(Exception):
    """Raised by `build` for a workload that the contender cannot express, with the reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise CannotError(reason)


def installed() -> list[str]:
    return [name for name, module in MODULES.items() if find_spec(module)]


def plugin(name: str) -> Framework:
    """Unlike `unifops.frameworks`, this imports no other framework."""
    return load_framework(MODULES[name])


def aligned_copy(array: HostArray) -> HostArray:
    """Every contender's inputs start on a cache line, as they would coming from an earlier op."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def on_framework(name: str, arrays: Arrays) -> Arrays:
    """A contender's own contiguous copy of the inputs."""
    framework, place = plugin(name), device.get() if name == "torch" else None
    stored = {key: each if each.dtype.name in framework.dtypes else each.view("uint8") for key, each in arrays.items()}
    return {key: framework.from_numpy(aligned_copy(each), place) for key, each in stored.items()}


def tiles(work: Matrix) -> tuple[int, int, int, int]:
    """The shape in which axes 1 and 3 run within a block."""
    rows, columns = work.block.rows or work.rows, work.block.columns or work.columns
    require(work.rows % rows == work.columns % columns == 0, "takes no short edge blocks")
    return work.rows // rows, rows, work.columns // columns, columns


def fp8_step(work: Matrix, quantize: Callable[..., Any], dequantize: Callable[..., Array]) -> Callable[..., Array]:
    """The workload's op, from a peer's `quantize(x)` and `dequantize(codes, scales)`."""
    steps: dict[str, Callable[..., Array]] = {
        "fp8_quantize": lambda x: quantize(x)[0],
        "fp8_dequantize": dequantize,
        "fp8_fake_quantize": lambda x: dequantize(*quantize(x)),
    }
    return steps[work.op]


def require_room_for_scores(work: Attending, planes: int) -> None:
    """For a peer that holds this many arrays of every query against every key."""
    scores = planes * work.time * (work.total - work.first_seen)
    require(scores <= _MOST_SCORES, f"would hold {4 * scores / 1e9:.0f} GB of scores or masks")
