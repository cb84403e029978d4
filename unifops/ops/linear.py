from unifops.arguments import WideLinear
from unifops.checks import Checker
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.plugin import Array


@replayable
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """Compute `x @ weight.T + bias`, summing in float32 and never holding a wider copy of the weight.

    It is for 16-bit weights, which most frameworks multiply slowly on a processor that has no instructions for them.

    Args:
        x: `(..., in_features)`.
        weight: `(out_features, in_features)`, of any float dtype.
        bias: `(out_features,)`.

    Returns:
        `(..., out_features)`, in the dtype of `x`.
    """
    check = Checker("linear")
    read_features(check, x)
    check.array("weight", weight, ("out_features", "in_features"))
    if bias is not None:
        check.array("bias", bias, ("out_features",))
    return dispatch(check.call(), WideLinear(x, weight, bias))


def read_features(check: Checker, x: Array) -> None:
    check.array("x", x, None)
    if not x.ndim:
        raise check.wrong_value("x", "(..., in_features)", ())
    check.sizes["in_features"] = x.shape[-1]
