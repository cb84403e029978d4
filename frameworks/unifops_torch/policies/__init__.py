"""Applies a precision policy to the linear layers of a torch model."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from unifops.policy import GEMMS, Policy
from unifops.text import printable
from unifops_torch.policies.gemms import Rules
from unifops_torch.policies.layers import impose, lift, obstacle, overlay_for, rules_of

# What torch.compile, activation checkpointing and FSDP put into a layer's name.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Choice(NamedTuple):
    """What a policy does to one tensor of one GEMM. Where it disables a GEMM, `tensor` and `quant_format` are None.

    `error` is the norm of the rounding's change over the norm of the tensor, as last seen; None until one is.
    """

    section: str
    layer: str
    gemm: str
    tensor: str | None
    feature: str
    quant_format: str | None
    error: float | None


class AppliedPolicy:
    """Print it to see what applies where. As a context manager, it is removed at the end of the block."""

    def __init__(self, policy: Policy, layers: Mapping[str, tuple[nn.Module, Rules]], unreached: list[str]) -> None:
        self.policy, self._layers, self._unreached = policy, layers, unreached

    def choices(self) -> list[Choice]:
        """In the order of the model's layers. There are none once the policy is removed or replaced."""
        return [choice for name, layer, rules in self._in_force() for choice in _choices(name, layer, rules)]

    def remove(self) -> None:
        for _, layer, _ in self._in_force():
            lift(layer)

    def _in_force(self) -> list[tuple[str, nn.Module, Rules]]:
        return [(name, layer, rules) for name, (layer, rules) in self._layers.items() if rules_of(layer) is rules]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __str__(self) -> str:
        rows = [("section", "layer", "GEMM", "tensor", "feature", "format", "relative error")]
        rows += map(_cells, self.choices())
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if rows[1:] else []
        notes = [f"{name} stays wide: nn.MultiheadAttention never calls it" for name in self._unreached]
        return "\n".join(map(printable, table + notes if table else [f"{self.policy.source}: nothing applies"]))


def apply_policy(model: nn.Module, path: str | os.PathLike[str] | Policy | Mapping[str, Any]) -> AppliedPolicy:
    """Quantize the model's linear layers as a policy says, in place and instead of any earlier policy.

    Args:
        model: Its layers go by their names in `named_modules()`.
        path: A file in the YAML of Transformer Engine's debug tools, what such a file holds, or a `Policy`.

    Raises:
        PolicyError: The policy is wrong or does not fit the model, which is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply_policy: model must be a torch.nn.Module, got {type(model).__name__}")
    policy = path if isinstance(path, Policy) else Policy(path) if isinstance(path, Mapping) else Policy.load(path)
    layers = _linear_layers(model)
    uncalled = [layers.pop(each.out_proj, []) for each in model.modules() if isinstance(each, nn.MultiheadAttention)]
    chosen = {}
    for (layer, names), section in zip(layers.items(), policy.assign(layers.values()), strict=True):
        if section is not None:
            if cause := obstacle(layer):
                raise section.place.error(f"the layer {names[0]!r} {cause}")
            chosen[names[0]] = layer, Rules(section)
    unreached = [names[0] for names in uncalled if policy.section_for(*names)]

    remove_policy(model)
    for layer, rules in chosen.values():
        impose(layer, rules)
    return AppliedPolicy(policy, chosen, unreached)


def remove_policy(model: nn.Module) -> None:
    """Take any policy off a model, such as a copy of one to which it was applied."""
    for layer in model.modules():
        if rules_of(layer) is not None:
            lift(layer)


def _linear_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """With all their names, since one layer may serve in several places."""
    layers: dict[nn.Module, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if overlay_for(module):
            layers.setdefault(module, []).append(".".join(part for part in path.split(".") if part not in _WRAPPERS))
    return layers


def _choices(name: str, layer: Any, rules: Rules) -> Iterator[Choice]:
    for gemm, tensors in GEMMS.items():
        if feature := rules.disabled.get(gemm):
            yield Choice(rules.section, name, gemm, None, feature, None, None)
        for tensor in tensors:
            if how := rules.roundings.get((gemm, tensor)):
                if tensor == "weight" and (gemm, tensor) not in rules.errors:  # which needs no data
                    with torch.no_grad():
                        rules.measure(gemm, tensor, layer.wide_weight())
                error = float(rules.errors[gemm, tensor]) if (gemm, tensor) in rules.errors else None
                yield Choice(rules.section, name, gemm, tensor, how.feature, how.quant_format, error)


def _cells(choice: Choice) -> tuple[str, str, str, str, str, str, str]:
    error = "" if choice.tensor is None else "not seen yet" if choice.error is None else f"{choice.error:.2e}"
    return *choice[:3], choice.tensor or "", choice.feature, choice.quant_format or "wide", error
