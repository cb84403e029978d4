"""How far a result may lie from the oracle's, and why.

An op sums in float32 (float64 for float64 input) and rounds once to the output's dtype, so an element may be off by

    half a unit in its own last place  +  roundings * the accumulator's unit roundoff * the result's magnitude.

Only the first term grows for 16-bit dtypes, which is what catches a sum kept in 16 bits. ``roundings`` comes from
counting operations at the largest size among the cases; n independent errors add up to about sqrt(n). A case that
misses its bound has found a fault or outgrown the stated size: neither is a reason to widen an entry.

Whatever is not listed is compared bit for bit: FP8 codes, scales and dequantized values, the conv state, cached values,
keys that were already cached, and the state of a row with no real token.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .oracle import Array, accumulator

# A float64 angle is off by a few roundings of itself: 8 * 2^-53 * 2^20 radians, just past position 1,000,000.
_ANGLE_ERROR = 2.0**-30


@dataclass(frozen=True)
class Tolerance:
    roundings: int
    reason: str
    narrow_roundings: int = 0
    """Roundings to the result's own dtype, for what is more than one op."""
    floor: float = 0.0
    """An error of the judge's own, as a share of the magnitude."""
    least_magnitude: float = 1.0
    """Cancellation shrinks a sum but not its error, and the cases' terms are of order 1."""

    def bound(self, expected: Array, dtype: np.dtype[Any]) -> Array:
        """The largest error allowed in each element of a result of ``dtype``."""
        size = np.where(np.isfinite(expected), np.abs(expected), 0.0)
        wide, narrow = _unit_roundoff(accumulator(dtype)), _unit_roundoff(dtype)
        share = self.roundings * wide + self.narrow_roundings * narrow + self.floor
        arithmetic = share * size.max(initial=self.least_magnitude)
        return np.asarray(arithmetic + narrow * (size + arithmetic))


def _unit_roundoff(dtype: np.dtype[Any]) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2


TOLERANCES = {
    "causal_conv1d": Tolerance(32, "8 products and 8 sums, and as much again for SiLU's exponential and division"),
    "gated_delta": Tolerance(256, "two sums of 128 terms per token, kept by the state for 256 tokens: sqrt(2^16)"),
    "fp8_linear": Tolerance(128, "a sum of 1,024 products is sqrt(1,024), times 4 for the worst element"),
    "linear": Tolerance(128, "as for fp8_linear"),
    "rms_norm": Tolerance(64, "the root halves the error of 1,024 squares (sqrt(1,024) * 2), and a gate adds SiLU's"),
    "apply_rope": Tolerance(
        16, "cos and sin within 2 ulp each, their factor, two products and a sum", floor=_ANGLE_ERROR
    ),
    "attention": Tolerance(256, "exp makes a score's error (128) relative in a weight; 1,024 keys are summed (128)"),
    "rope_attention": Tolerance(
        272, "attention over the keys as they were cached, plus apply_rope on q", floor=_ANGLE_ERROR
    ),
    "gradients": Tolerance(
        1024,
        "each of the forward pass's sums comes back twice, times 2 for the worst element; results, cached keys and "
        "their gradients are rounded to the input's dtype; a central difference is itself right to 1e-7",
        narrow_roundings=4,
        floor=1e-7,
    ),
    "layer": Tolerance(
        1024,
        "an op (256) between projections and norms, each of which may round to the layer's dtype",
        narrow_roundings=8,
        least_magnitude=0.0,
    ),
}
