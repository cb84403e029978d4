from unifops.arguments import Norm
from unifops.checks import Checker
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.ops.linear import read_features
from unifops.plugin import Array


@replayable
def rms_norm(x: Array, weight: Array, *, gate: Array | None = None, offset: float = 0.0, eps: float = 1e-6) -> Array:
    """Compute `x / sqrt(mean(x * x) + eps) * (offset + weight) * silu(gate)` along the last axis, rounding once.

    Args:
        x: `(..., in_features)`.
        weight: `(in_features,)`.
        gate: Shaped like `x`, such as the one on the delta rule's output. Without it, that factor is 1.
        offset: 1 for weights that are centred on zero, as Qwen3.5's are.
        eps: Positive.
    """
    check = Checker("rms_norm")
    read_features(check, x)
    check.not_empty("x", "in_features")
    check.array("weight", weight, ("in_features",))
    if gate is not None:
        axes = (*(f"axis {axis}" for axis in range(x.ndim - 1)), "in_features")
        check.shape("x", x.shape, axes)
        check.array("gate", gate, axes)
    offset, eps = check.number("offset", offset), check.number("eps", eps, positive=True)
    return dispatch(check.call(), Norm(x, weight, gate, offset, eps))
