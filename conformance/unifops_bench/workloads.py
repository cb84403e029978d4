"""What can be timed: an op and its parameters. The defaults are layers of Qwen3.5, Qwen3 and DeepSeek-V3."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import ml_dtypes
import numpy as np

import unifops
from unifops.plugin import Array, HostArray

Arrays = dict[str, Array]

ROPE_BASE = 1e6
FLOAT8 = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


class Block(NamedTuple):
    """None spans the whole axis."""

    rows: int | None
    columns: int | None

    def __str__(self) -> str:
        return f"{self.rows or 'all'}x{self.columns or 'all'}"


@cache
def _noise(dtype: str) -> HostArray:
    """Repeating these is far quicker than drawing more. The count is prime, so no two rows come out alike."""
    return np.random.default_rng(0).standard_normal(1_000_003, np.float32).astype(dtype)


def normal(seed: int, *shape: int, dtype: str = "float32") -> HostArray:
    return np.resize(np.roll(_noise(dtype), seed * 104_729), shape)


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    """An integer whose default is 0 may be left at 0, which turns it off or lets another parameter decide."""

    op: ClassVar[str]
    laid_out: ClassVar[tuple[str, ...]]
    """The arrays that `layout` applies to."""

    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    layout: Literal["contiguous", "sliced", "transposed"] = "contiguous"
    layers: int = 1
    threads: int = 0

    def __str__(self) -> str:
        changed = (each.name for each in fields(self) if getattr(self, each.name) != each.default)
        last = [each.name for each in fields(Workload)]
        words = (f"{name}={getattr(self, name)}".lower() for name in sorted(changed, key=last.__contains__))
        return " ".join([self.op, *words])

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @cached_property
    def arrays(self) -> Arrays:
        """One layer's inputs: contiguous, with any padding on the right."""
        return self.draw()

    @abstractmethod
    def draw(self) -> Arrays: ...

    @abstractmethod
    def call(self, arrays: Arrays) -> Array:
        """Make the public call and return its output. States are donated, and replaced in `arrays`."""

    @abstractmethod
    def traffic(self) -> int:
        """The bytes that one layer must read or write."""

    def footprint(self) -> int:
        """The bytes that one layer touches, each counted once."""
        return self.traffic()

    def allocated(self) -> int:
        """Roughly, the bytes of one layer's arrays."""
        return self.footprint()

    def flops(self) -> int:
        """The arithmetic of one layer's matrix products."""
        return 0

    def product_dtype(self) -> str:
        return self.dtype

    def problem(self) -> str | None:
        """Why these parameters do not go together."""
        return None


@dataclass(frozen=True, kw_only=True)
class Sequences(Workload):
    by_token: ClassVar[tuple[str, ...]]
    """The arrays that begin with batch and time."""

    batch: int = 1
    time: int = 1024
    padding: Literal["none", "left", "right", "packed"] = "none"

    @cached_property
    def lengths(self) -> HostArray:
        """Padded rows run evenly from full to nearly empty, so that about half the batch is real."""
        if self.padding == "none":
            return np.full(self.batch, self.time)
        return -(-self.time * np.arange(2 * self.batch - 1, 0, -2) // (2 * self.batch))

    @property
    def offsets(self) -> HostArray:
        return np.cumulative_sum(self.lengths, include_initial=True)

    @property
    def real(self) -> HostArray:
        """Which positions of `arrays` hold real tokens."""
        return np.arange(self.time) < self.lengths[:, None]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())


@dataclass(frozen=True, kw_only=True)
class Conv(Sequences):
    op = "conv"
    by_token = laid_out = ("x",)

    channels: int = 8192
    taps: int = 4

    def draw(self) -> Arrays:
        return {
            "x": normal(0, self.batch, self.time, self.channels, dtype=self.dtype),
            "weight": normal(1, self.channels, self.taps, dtype=self.dtype),
            "state": normal(2, self.batch, self.taps - 1, self.channels, dtype=self.dtype),
        }

    def call(self, arrays: Arrays) -> Array:
        out, arrays["state"] = unifops.causal_conv1d(**arrays, activation="silu", donate=True)
        return out

    def traffic(self) -> int:
        return (2 * self.tokens + self.taps + 2 * self.batch * (self.taps - 1)) * self.channels * self.itemsize

    def problem(self) -> str | None:
        return "taps must be at least 2, got 1" if self.taps == 1 else None


@dataclass(frozen=True, kw_only=True)
class Delta(Sequences):
    op = "delta"
    by_token, laid_out = ("q", "k", "v", "beta", "log_decay"), ("q", "k", "v")

    heads: int = 32
    key_heads: int = 16
    key_dim: int = 128
    value_dim: int = 128
    gate: Literal["head", "channel", "none"] = "head"
    l2norm: bool = False

    def draw(self) -> Arrays:
        keys, values = (self.batch, self.time, self.key_heads), (self.batch, self.time, self.heads)
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in normal(0, 2, *keys, self.key_dim))
        gates = (*values, self.key_dim) if self.gate == "channel" else values
        beta, rate = (1 / (1 + np.exp(x)) for x in (normal(1, *values), normal(2, *gates)))
        beta[~self.real] = rate[~self.real] = 0  # how peers that know no padding keep their state still
        return {
            "q": q.astype(self.dtype),
            "k": k.astype(self.dtype),
            "v": normal(3, *values, self.value_dim, dtype=self.dtype),
            "beta": beta.astype(self.dtype),
            "log_decay": rate * (0 if self.gate == "none" else -0.2),
            "state": normal(4, self.batch, self.heads, self.key_dim, self.value_dim),
        }

    def call(self, arrays: Arrays) -> Array:
        given = arrays | {"log_decay": None} if self.gate == "none" else arrays
        out, arrays["state"] = unifops.gated_delta(**given, qk_l2norm=self.l2norm, donate=True)
        return out

    def traffic(self) -> int:
        token = 2 * (self.key_heads * self.key_dim + self.heads * self.value_dim) * self.itemsize
        gates = 4 * self.heads * (self.key_dim if self.gate == "channel" else 1)
        return self.tokens * (token + gates) + 2 * self._state_bytes()

    def footprint(self) -> int:
        return self.traffic() - self._state_bytes()

    def _state_bytes(self) -> int:
        return 4 * self.batch * self.heads * self.key_dim * self.value_dim

    def flops(self) -> int:
        return 6 * self.tokens * self.heads * self.key_dim * self.value_dim

    def product_dtype(self) -> str:
        return "float32"

    def problem(self) -> str | None:
        return _ungrouped(self.heads, self.key_heads)


def _ungrouped(heads: int, key_heads: int) -> str | None:
    return f"heads must be a multiple of key_heads={key_heads}, got {heads}" if heads % key_heads else None


@dataclass(frozen=True, kw_only=True)
class Heads(Sequences):
    """Tokens with heads, which come after `past` others."""

    past: int = 0
    heads: int = 16
    key_dim: int = 128

    @property
    def total(self) -> int:
        return self.past + self.time


@dataclass(frozen=True, kw_only=True)
class Rotated(Heads):
    rotary_dim: int = 0

    @cached_property
    def rope(self) -> unifops.Rope:
        return unifops.Rope(self.rotary_dim or self.key_dim, base=ROPE_BASE)

    def table(self, start: int) -> tuple[HostArray, HostArray]:
        """The cos and sin of each position from `start` on, which peers are given ready-made."""
        angles = np.outer(np.arange(start, self.total), ROPE_BASE ** (-np.arange(0, self.rope.dim, 2) / self.rope.dim))
        return np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)

    def problem(self) -> str | None:
        dim = self.rotary_dim or self.key_dim
        if dim % 2 or dim > self.key_dim:
            return f"rotary_dim must be even and at most key_dim={self.key_dim}, got {dim}"
        return super().problem()


@dataclass(frozen=True, kw_only=True)
class ApplyRope(Rotated):
    op = "apply_rope"
    by_token = laid_out = ("x",)

    def draw(self) -> Arrays:
        x = normal(0, self.batch, self.time, self.heads, self.key_dim, dtype=self.dtype)
        return {"x": x, "positions": np.tile(np.arange(self.past, self.total), (self.batch, 1))}

    def call(self, arrays: Arrays) -> Array:
        return unifops.apply_rope(arrays["x"], self.rope, arrays["positions"])

    def traffic(self) -> int:
        return 2 * self.tokens * self.heads * self.key_dim * self.itemsize

    def problem(self) -> str | None:
        return super().problem() if self.padding == "none" else f"padding must be none, got {self.padding}"


@dataclass(frozen=True, kw_only=True)
class Attending(Heads):
    """`keys` and `values` are heads first, and end with the slots of the new tokens."""

    key_heads: int = 8
    value_dim: int = 0
    window: int = 0
    sinks: bool = False

    @property
    def out_dim(self) -> int:
        return self.value_dim or self.key_dim

    @property
    def first_seen(self) -> int:
        """The earliest key that any query sees. Peers are spared those before it."""
        return max(0, self.past + 1 - self.window) if self.window else 0

    def visible(self) -> HostArray:
        """Which keys, from `first_seen` on, each query sees."""
        queries, keys = np.arange(self.past, self.total)[:, None], np.arange(self.first_seen, self.total)
        return (keys <= queries) & (keys > queries - (self.window or self.total))

    @property
    def needs_mask(self) -> bool:
        """Whether a plain causal flag, aligned to the first key, falls short."""
        return self.time > 1 and bool(self.past or self.window)

    def draw(self) -> Arrays:
        held = self.batch, self.key_heads, self.total
        return {
            "q": normal(0, self.batch, self.time, self.heads, self.key_dim, dtype=self.dtype),
            "keys": normal(1, *held, self.key_dim, dtype=self.dtype),
            "values": normal(2, *held, self.out_dim, dtype=self.dtype),
        } | ({"sinks": normal(3, self.heads, dtype=self.dtype) + np.array(4, self.dtype)} if self.sinks else {})

    def traffic(self) -> int:
        seen = self.batch * (self.past - self.first_seen) + self.tokens
        return (self.tokens * self.heads + seen * self.key_heads) * (self.key_dim + self.out_dim) * self.itemsize

    def allocated(self) -> int:
        return replace(self, window=0, padding="none").traffic()

    def flops(self) -> int:
        seen = np.minimum(np.arange(self.past, self.total) + 1, self.window or self.total).cumsum(dtype=float)
        return int(seen[self.lengths - 1].sum()) * 2 * self.heads * (self.key_dim + self.out_dim)

    def problem(self) -> str | None:
        return _ungrouped(self.heads, self.key_heads) or super().problem()


@dataclass(frozen=True, kw_only=True)
class Attention(Attending):
    op = "attention"
    by_token, laid_out = ("q",), ("q", "k", "v")

    def call(self, arrays: Arrays) -> Array:
        return unifops.attention(**arrays, window=self.window or None)

    def problem(self) -> str | None:
        return "padding must be none, left or right, got packed" if self.padding == "packed" else super().problem()


@dataclass(frozen=True, kw_only=True)
class RopeAttention(Attending, Rotated):
    op = "rope_attention"
    by_token = laid_out = ("q", "k", "v")

    def draw(self) -> Arrays:
        new = self.batch, self.time, self.key_heads
        k, v = normal(4, *new, self.key_dim, dtype=self.dtype), normal(5, *new, self.out_dim, dtype=self.dtype)
        return super().draw() | {"k": k, "v": v, "held": np.full(self.batch, self.past)}

    def call(self, arrays: Arrays) -> Array:
        """Every call appends to the same `past` tokens, so all do the same work."""
        given = arrays.copy()
        cache = unifops.KVCache(given.pop("keys"), given.pop("values"), given.pop("held"))
        out, cache = unifops.rope_attention(
            **given, rope=self.rope, cache=cache, window=self.window or None, grow=False, donate=True
        )
        arrays["keys"], arrays["values"] = cache[:2]
        return out


@dataclass(frozen=True, kw_only=True)
class Training(Sequences):
    """An op's forward and backward pass, with no state. `unifops_bench.training` runs it."""

    @property
    @abstractmethod
    def out_shape(self) -> tuple[int, ...]:
        """Of one token's output."""

    def draw(self) -> Arrays:
        return {name: each for name, each in super().draw().items() if name != "state"}  # type: ignore[safe-super]

    def traffic(self) -> int:
        """The backward pass reads the inputs and a cotangent, and writes the gradients."""
        return 5 * super().traffic() // 2  # type: ignore[safe-super]

    def flops(self) -> int:
        return 3 * super().flops()

    def problem(self) -> str | None:
        if self.padding not in ("none", "right") or self.layers > 1:
            return "padding must be none or right, and layers 1"
        return super().problem()


@dataclass(frozen=True, kw_only=True)
class ConvTraining(Training, Conv):
    op = "train_conv"

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.channels,)


@dataclass(frozen=True, kw_only=True)
class DeltaTraining(Training, Delta):
    op = "train_delta"

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.heads, self.value_dim


@dataclass(frozen=True, kw_only=True)
class AttentionTraining(Training, Attention):
    op = "train_attention"

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.heads, self.out_dim


@dataclass(frozen=True, kw_only=True)
class Matrix(Workload):
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    rows: int = 4096
    columns: int = 7168
    block: Block = Block(1, 128)  # noqa: RUF009 (a tuple)
    format: Literal["e4m3", "e5m2"] = "e4m3"
    pow2: bool = False

    @cached_property
    def coding(self) -> dict[str, Any]:
        return {"block": tuple(self.block), "format": self.format}

    @property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(FLOAT8[self.format]).max)

    def draw(self) -> Arrays:
        return {"x": normal(0, self.rows, self.columns, dtype=self.dtype)}

    def quantized(self, x: HostArray) -> Arrays:
        codes, scales = unifops.fp8_quantize(x, pow2=self.pow2, **self.coding)
        return {"codes": codes, "scales": scales}

    def traffic(self) -> int:
        return self.rows * self.columns * (1 + self.itemsize)


@dataclass(frozen=True, kw_only=True)
class Quantize(Matrix):
    op, laid_out = "fp8_quantize", ("x",)

    def call(self, arrays: Arrays) -> Array:
        return unifops.fp8_quantize(**arrays, pow2=self.pow2, **self.coding)[0]


@dataclass(frozen=True, kw_only=True)
class FakeQuantize(Matrix):
    op, laid_out = "fp8_fake_quantize", ("x",)

    def call(self, arrays: Arrays) -> Array:
        return unifops.fp8_fake_quantize(**arrays, pow2=self.pow2, **self.coding)

    def traffic(self) -> int:
        return 2 * self.rows * self.columns * self.itemsize


@dataclass(frozen=True, kw_only=True)
class Dequantize(Matrix):
    op, laid_out = "fp8_dequantize", ("codes",)

    def draw(self) -> Arrays:
        return self.quantized(super().draw()["x"])

    def call(self, arrays: Arrays) -> Array:
        return unifops.fp8_dequantize(**arrays, dtype=self.dtype, **self.coding)


@dataclass(frozen=True, kw_only=True)
class Linear(Matrix):
    op, laid_out = "fp8_linear", ("x",)

    tokens: int = 1
    block: Block = Block(128, 128)  # noqa: RUF009 (a tuple)

    def draw(self) -> Arrays:
        weight = self.quantized(normal(0, self.rows, self.columns) / math.isqrt(self.columns))
        return {"x": normal(1, self.tokens, self.columns, dtype=self.dtype), **weight}

    def dequantized(self, dtype: str) -> Arrays:
        """The inputs of an ordinary linear layer."""
        weight = unifops.fp8_dequantize(self.arrays["codes"], self.arrays["scales"], dtype=dtype, **self.coding)
        return {"x": self.arrays["x"].astype(dtype), "weight": weight}

    def call(self, arrays: Arrays) -> Array:
        return unifops.fp8_linear(**arrays, **self.coding)

    def traffic(self) -> int:
        return self.rows * self.columns + self.tokens * (self.rows + self.columns) * self.itemsize

    def flops(self) -> int:
        return 2 * self.tokens * self.rows * self.columns


@dataclass(frozen=True, kw_only=True)
class Model(Workload):
    """A forward call of a random model of Qwen3.5-0.8B's shape. `unifops_bench.models` makes it.

    With `fp8`, ours is converted and loaded in FP8 before it is patched.
    """

    op = "model"
    laid_out = ()
    sizes: ClassVar = {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    }

    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"
    batch: int = 1
    time: int = 512
    past: int = 0
    depth: int = 24
    width: int = 1024
    vocabulary: int = 248_320
    fp8: bool = False

    @property
    def mlp_width(self) -> int:
        return self.width * 7 // 2

    def draw(self) -> Arrays:
        return {"ids": np.random.default_rng(0).integers(self.vocabulary, size=(self.batch, self.past + self.time))}

    def call(self, arrays: Arrays) -> Array:
        raise NotImplementedError("a model is not one op")

    def traffic(self) -> int:
        return self._layer_weights() * (1 if self.fp8 else self.itemsize) + self.vocabulary * self.width * self.itemsize

    def allocated(self) -> int:
        """The contenders share their weights, so this leaves out the room that others need for copies."""
        return (self.traffic() + self.batch * (self.past + self.time) * self.depth * 8192) // (1 if self.fp8 else 2)

    def flops(self) -> int:
        return 2 * self.batch * self.time * self._layer_weights()

    def problem(self) -> str | None:
        if self.layout != "contiguous" or self.layers > 1:
            return "layout and layers do not apply; depth is its number of layers"
        if self.fp8 and self.width % 256:
            return f"width must be a multiple of 256 for FP8's blocks, got {self.width}"
        return "depth must be at least 4, since every fourth layer is attention" if self.depth < 4 else None

    def _layer_weights(self) -> int:
        return self.depth * self.width * (3 * self.mlp_width + 9500)


KINDS: dict[str, type[Workload]] = {
    kind.op: kind
    for kind in (
        *(Conv, Delta, RopeAttention, Attention, ApplyRope, Quantize, Dequantize, FakeQuantize, Linear, Model),
        *(ConvTraining, DeltaTraining, AttentionTraining),
    )
}
