"""A call as the files hold it: flat tensors, and options that are plain JSON."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unifops.registry import framework_of

from .. import judges, oracle
from ..comparisons import require
from ..oracle import FORMATS, PADDINGS, Array, KVCache, Padding, Rope, RopeTable
from ..oracle.rope import rotate
from ..subject import Subject
from .files import Tensors

_ROTATION = {"rope": None, "interleaved": False}
_SCORING = {"causal": True, "window": None, "scale": None, "softcap": None}
_BLOCKS = {"block": None, "format": "e4m3"}

# Each op's options, with what a case means by leaving one out. The files leave none out.
OPTIONS: dict[str, dict[str, Any]] = {
    "causal_conv1d": {"activation": None, "dilation": 1},
    "gated_delta": {"scale": None, "qk_l2norm": False},
    "fp8_quantize": _BLOCKS | {"pow2": False},
    "fp8_dequantize": _BLOCKS | {"dtype": "float32"},
    "fp8_linear": _BLOCKS,
    "linear": {},
    "rms_norm": {"offset": 0.0, "eps": 1e-6},
    "fp8_fake_quantize": _BLOCKS | {"pow2": False},
    "pack_ue8m0": {},
    "unpack_ue8m0": {"count": None},
    "apply_rope": _ROTATION,
    "attention": _SCORING,
    "rope_attention": _ROTATION | _SCORING,
}

_INDICES = ("lengths", "cu_seqlens", "positions", "cache.lengths", "cache.offsets")


@dataclass(frozen=True)
class Call:
    op: str
    inputs: Tensors
    options: dict[str, Any]

    @property
    def arguments(self) -> dict[str, Any]:
        """The call as the oracle and the judges take it."""
        arguments: dict[str, Any] = self.inputs | self.options
        if "rope" in arguments:
            cos, sin, interleaved = arguments.pop("cos", None), arguments.pop("sin", None), arguments.pop("interleaved")
            if arguments["rope"] is not None:
                arguments["rope"] = Rope(**arguments["rope"], interleaved=interleaved)
            elif cos is not None:
                arguments["rope"] = RopeTable(cos, sin, interleaved)
        if cache := {part: arguments.pop(f"cache.{part}") for part in KVCache._fields if f"cache.{part}" in arguments}:
            arguments["cache"] = KVCache(**cache)
        return arguments

    @property
    def padding(self) -> Tensors:
        return {name: self.inputs[name] for name in PADDINGS if name in self.inputs}

    @property
    def first(self) -> Array:
        """The input whose dtype the output takes."""
        return self.inputs["q" if "q" in self.inputs else "x"]

    def with_inputs(self, **inputs: Array | None) -> "Call":
        """The call with some inputs replaced, or removed by None."""
        return replace(self, inputs={name: x for name, x in (self.inputs | inputs).items() if x is not None})

    def with_options(self, **options: Any) -> "Call":
        return replace(self, options=self.options | options)

    def result(self, outputs: Tensors) -> Any:
        """Named outputs in the form that the op returns them."""
        match self.op:
            case "causal_conv1d" | "gated_delta":
                return outputs["out"], outputs["state"]
            case "fp8_quantize":
                return outputs["codes"], outputs["scales"]
            case "rope_attention":
                parts = (outputs[f"cache.{part}"] for part in ("keys", "values", "lengths"))
                return outputs["out"], KVCache._make([*parts, self.inputs.get("cache.offsets")])
        return outputs["out"]

    def judge(self, outputs: Tensors) -> None:
        """Raise ``MismatchError`` unless the outputs are right."""
        if (keys := outputs.get("cache.keys")) is not None:  # the judge reads the capacity from their shape
            require(keys.ndim == 4, f"cache.keys has shape {keys.shape}, expected (batch, key_heads, capacity, dim)")
        judges.judge(self.op, self.result(outputs), self.arguments)


def numpy_subject() -> Subject:
    framework = framework_of(np.zeros(0))  # `unifops.frameworks` would import every one that is installed
    assert framework
    return Subject(framework, "reference")


def flatten(op: str, arguments: dict[str, Any]) -> Call:
    """A case's call, with defaults spelled out and each kind of input in the one dtype that is easiest to read."""
    given = {name: value for name, value in arguments.items() if value is not None and name not in ("donate", "grow")}
    if cache := given.pop("cache", None):
        given |= {f"cache.{part}": x for part, x in cache._asdict().items() if x is not None}
    match given.pop("rope", None):
        case RopeTable() as table:
            shape = (len(given["q" if "q" in given else "x"]), *table.cos.shape[1:])
            given |= {"cos": np.broadcast_to(table.cos, shape), "sin": np.broadcast_to(table.sin, shape)}
            given["interleaved"] = table.interleaved
        case Rope() as rope:
            given |= _angles(rope, given) | {"interleaved": rope.interleaved}
            given["rope"] = {"dim": rope.dim, "base": rope.base, "scaling": rope.scaling}
    if "scale" in OPTIONS[op]:
        given.setdefault("scale", given["q"].shape[-1] ** -0.5)
    if "dtype" in given:
        given["dtype"] = np.dtype(given["dtype"]).name
    if "codes" in given and "format" not in given:
        given["format"] = next(name for name, format in FORMATS.items() if given["codes"].dtype == format.dtype)
    options = {name: given.pop(name, default) for name, default in OPTIONS[op].items()}
    return Call(op, {name: _plain(name, np.array(value)) for name, value in given.items()}, options)


def _plain(name: str, x: Array) -> Array:
    if name in _INDICES:
        return x.astype(np.int32)
    if name in ("mask", "key_mask"):
        return x.astype(bool)
    if name == "scales" and x.ndim < 2:
        x = np.atleast_2d(x)
    return x.view(np.uint8) if x.dtype.name.startswith("float8") else x


def _angles(rope: Rope, given: dict[str, Any]) -> Tensors:
    """Each token's cos and sin, found by rotating the pair (1, 0), for ports that cannot compute them yet."""
    x = given["q" if "q" in given else "x"]
    units = np.broadcast_to(np.repeat([1.0, 0.0], rope.dim // 2), (*x.shape[:2], 1, rope.dim))
    halves = Rope(rope.dim, rope.base, scaling=rope.scaling)
    batch = Padding(x.shape, **{name: given.get(name) for name in PADDINGS})
    starts = np.zeros(len(batch.sequences), int) + given.get("cache.lengths", 0) + given.get("cache.offsets", 0)
    turned = batch.run(lambda s: rotate(units, s, halves, given.get("positions"), starts[s.number]), (1, rope.dim))
    cos, sin = np.split(turned[:, :, 0].astype(oracle.accumulator(x.dtype)), 2, axis=-1)
    return {"cos": cos, "sin": sin}
