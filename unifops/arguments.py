"""What an implementation is given: one record per op, checked and with defaults filled in.

Shapes are those of the public op. An implementation returns what the public op does, unless its record says otherwise.
"""

from typing import NamedTuple

from unifops.checks import Indices
from unifops.float8 import Format
from unifops.padding import Tokens
from unifops.plugin import Array
from unifops.rotary import Rope, RopeTable


class Conv(NamedTuple):
    """`state`, if given, has the dtype of `x`."""

    x: Array
    weight: Array
    bias: Array | None
    state: Array | None
    silu: bool
    dilation: int
    tokens: Tokens
    donate: bool


class Delta(NamedTuple):
    """`state`, if given, has the dtype of the result's state."""

    q: Array
    k: Array
    v: Array
    beta: Array
    gate: Array | None
    gate_is_log: bool
    state: Array | None
    scale: float
    qk_l2norm: bool
    tokens: Tokens
    donate: bool


class Blocks(NamedTuple):
    """How a matrix is cut up and coded. A block is at least 1 x 1, and no larger than the matrix needs."""

    rows: int
    columns: int
    format: Format

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales for an array of this shape."""
        return *shape[:-2], -(-shape[-2] // self.rows), -(-shape[-1] // self.columns)


class Quantize(NamedTuple):
    """For `fp8_quantize` and `fp8_fake_quantize`. `scales`, if given, is float32 with one element per block."""

    x: Array
    blocks: Blocks
    pow2: bool
    scales: Array | None


class Quantized(NamedTuple):
    """`codes` is float8 or uint8. `scales` has one element per block, or if int32, packs four along its last axis."""

    codes: Array
    scales: Array
    blocks: Blocks


class Dequantize(NamedTuple):
    source: Quantized
    dtype: str


class Linear(NamedTuple):
    x: Array
    weight: Quantized
    bias: Array | None


class WideLinear(NamedTuple):
    x: Array
    weight: Array
    bias: Array | None


class Norm(NamedTuple):
    x: Array
    weight: Array
    gate: Array | None
    offset: float
    eps: float


class Rotation(NamedTuple):
    """`positions` is `(1 or 3, 1 or batch, time)`, or None to count the real tokens."""

    rope: Rope | RopeTable
    positions: Indices | None


class ApplyRope(NamedTuple):
    x: Array
    rotation: Rotation


class Scoring(NamedTuple):
    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    sinks: Array | None


class Attention(NamedTuple):
    q: Array
    k: Array
    v: Array
    attn_mask: Array | None
    scoring: Scoring
    query_tokens: Tokens
    key_tokens: Tokens


class Past(NamedTuple):
    """The cache before the call, in the dtype of `q`, and the capacity that it must have afterwards.

    `keys` and `values` are None for a new cache. `offsets` is None for zeros. No slot from `filled` on will be in use.
    If `may_overflow`, the lengths could not be checked, and tokens that do not fit must give NaN.
    """

    keys: Array | None
    values: Array | None
    lengths: Indices
    offsets: Indices | None
    capacity: int
    filled: int
    may_overflow: bool = False


class RopeAttention(NamedTuple):
    """An implementation returns the output, the cache's keys and the cache's values."""

    q: Array
    k: Array
    v: Array
    rotation: Rotation | None
    past: Past
    scoring: Scoring
    tokens: Tokens
    donate: bool


RECORDS: dict[str, type] = {
    "causal_conv1d": Conv,
    "gated_delta": Delta,
    "fp8_quantize": Quantize,
    "fp8_dequantize": Dequantize,
    "fp8_linear": Linear,
    "fp8_fake_quantize": Quantize,
    "apply_rope": ApplyRope,
    "attention": Attention,
    "rope_attention": RopeAttention,
    "linear": WideLinear,
    "rms_norm": Norm,
}
