"""Each kind of linear layer, under a policy's rules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from unifops.grafts import Graft, Overlay, bound_forwards, full_name, set_overlay
from unifops_torch.fp8_layers import FP8Linear
from unifops_torch.policies.gemms import Rules, linear, widened

_RULES = "_unifops_rules"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Ruled(Overlay):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rules = getattr(self, _RULES, None)  # gone, if another library's subclass kept the overlay from being lifted
        if rules is None or not self.is_changed_by(rules):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return self.under(rules, *args, **kwargs)

    def is_changed_by(self, rules: Rules) -> bool:
        return bool(rules.roundings)

    def wide_weight(self) -> Any:
        """`(out_features, in_features)`."""
        return self.weight


class Plain(Ruled):
    def under(self, rules: Rules, input: Tensor) -> Tensor:
        return linear(rules, input, self.weight, self.bias)


class Transposed(Ruled):
    """transformers' Conv1D."""

    def under(self, rules: Rules, x: Tensor) -> Tensor:
        return linear(rules, x, self.wide_weight(), self.bias)

    def wide_weight(self) -> Any:
        return self.weight.mT


class Quantized(Ruled):
    def under(self, rules: Rules, input: Tensor) -> Tensor:
        return linear(rules, input, self.weight, self.bias, self.weight_scale_inv, self.block)

    def is_changed_by(self, rules: Rules) -> bool:
        return bool(rules.roundings or rules.disabled)

    def wide_weight(self) -> Any:
        return widened(self.weight, self.weight_scale_inv, self.block, torch.float32)


class Custom(Ruled):
    """A subclass of nn.Linear with a `forward` of its own. That runs, and only its product with the weight changes."""

    def under(self, rules: Rules, *args: Any, **kwargs: Any) -> Any:
        with (interceptor := _Interceptor(rules, self.weight)):
            out = super(Ruled, self).forward(*args, **kwargs)  # type: ignore[misc]
        if not interceptor.found:
            cause = "multiplies by its weight neither with F.linear nor with @, so its GEMMs cannot be reached"
            raise rules.place.error(f"{type(self).__name__}.forward {cause}")
        return out


class _Interceptor(TorchFunctionMode):
    def __init__(self, rules: Rules, weight: Tensor) -> None:
        self.rules, self.weight, self.found = rules, weight, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if self._is_weight(given["weight"]):
                return self._linear(given["input"], given["weight"], given.get("bias"))
        elif func in _MATMULS and len(args) == 2 and not kwargs and args[1].ndim == 2 and self._is_weight(args[1].mT):
            return self._linear(args[0], args[1].mT, None)
        return func(*args, **kwargs)

    def _is_weight(self, operand: Tensor) -> bool:
        """The weight, or something of its shape that was computed, such as a masked copy. Not an adapter's."""
        return operand is self.weight or (operand.shape == self.weight.shape and not isinstance(operand, nn.Parameter))

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.found = True
        return linear(self.rules, x, weight, bias)


def overlay_for(layer: nn.Module) -> type[Ruled] | None:
    """None for what is not a linear layer."""
    author = next(cls for cls in type(layer).__mro__ if "forward" in vars(cls) and not issubclass(cls, Graft))
    if isinstance(layer, nn.Linear):
        return Plain if author is nn.Linear else Custom
    if author is FP8Linear:
        return Quantized
    return Transposed if full_name(author) == "transformers.pytorch_utils.Conv1D" else None


def obstacle(layer: Any) -> str | None:
    """Why rules on this linear layer would have no effect, or a wrong one."""
    if nn.parameter.is_lazy(layer.weight):
        return "is lazy and has no weight yet; run the model once first"
    if not isinstance(layer, FP8Linear) and layer.weight.dtype.itemsize < 2:
        return f"has a weight of {layer.weight.dtype}, which another library has quantized"
    if "forward" in vars(layer) and not bound_forwards(layer):
        return "has a `forward` set on the instance, which would bypass the policy; apply the policy first"
    return None


def rules_of(layer: nn.Module) -> Rules | None:
    return vars(layer).get(_RULES)


def impose(layer: nn.Module, rules: Rules) -> None:
    set_overlay(layer, overlay_for(layer))
    vars(layer)[_RULES] = rules
    layer.register_forward_pre_hook(_ask_to_be_called)


def lift(layer: nn.Module) -> None:
    set_overlay(layer, None)
    del vars(layer)[_RULES]
    # Found by value, since a handle would not follow the model into a copy.
    for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is _ask_to_be_called]:
        del layer._forward_pre_hooks[key]


def _ask_to_be_called(layer: nn.Module, args: tuple[Any, ...]) -> None:
    """nn.TransformerEncoderLayer takes its layers' weights to a fused kernel, unless one of them has a hook."""
