"""Finds the modules of a transformers model that a checkpoint's FP8 weights can take over."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from unifops_torch.fp8_layers import Block, FP8Linear, FusedExperts, SeparateExperts, Weight

_ONE_EXPERT = re.compile(r".*\.(\d+)\.(\w+)\.weight")


class Site(NamedTuple):
    """A module, the parameters that stay FP8, their blocks, and what makes its successor from the rest of it."""

    path: str
    parameters: list[str]
    blocks: list[Block]
    successor: Callable[[Any], nn.Module]


class Source(NamedTuple):
    """A tensor of the checkpoint, and what transformers would do to it. `part` is its rank in a concatenation."""

    name: str
    steps: set[type]
    part: int


def find_sites(model: Any, sources: Mapping[str, list[Source]], weights: Mapping[str, Weight]) -> Iterator[Site]:
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    for path, module in model.named_modules():
        if not (names := _replaceable(module)):
            continue
        found = {name: sources[f"{path}.{name}"] for name in names}
        stored = [source.name for each in found.values() for source in each]
        if all(found.values()) and all(name in weights for name in stored) and f"{path}.weight" not in tied:
            successor = _successor(module, found, weights)
            if successor:
                yield Site(path, names, [weights[name][2] for name in stored], successor)


def trace(model: Any, names: Iterable[str]) -> dict[str, list[Source]]:
    """The sources of each parameter, by transformers' own renamings."""
    transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    treatments = {
        pattern: ({*map(type, each.operations)}, part)
        for each in converters
        for part, pattern in enumerate(each.source_patterns)
    }
    sources: dict[str, list[Source]] = {name: [] for name in parameters}
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        if target not in parameters and name in parameters:
            target, pattern = name, None
        if target in parameters:
            sources[target].append(Source(name, *treatments.get(pattern, (set(), 0))))
    return sources


def _replaceable(module: Any) -> list[str]:
    """The weights of a module whose maths we know, in the order of their use."""
    if type(module) is nn.Linear or type(module).__name__ == "FalconLinear":  # other subclasses change the maths
        return ["weight"]
    if getattr(module, "is_concatenated", False) and not (module.is_transposed or module.has_post_expert_norm):
        names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
        return names if {*names} == module.state_dict().keys() else []
    return []


def _successor(
    module: nn.Module, found: Mapping[str, list[Source]], weights: Mapping[str, Weight]
) -> Callable[[Any], nn.Module] | None:
    """None unless the stored weights fill the module exactly, as they are or by stacking."""
    shapes = {name: module.get_parameter(name).shape for name in found}
    if all(len(each) == 1 and not each[0].steps for each in found.values()):
        whole = {name: weights[source.name] for name, (source,) in found.items()}
        if any(whole[name][0].shape != shapes[name] for name in found):
            return None
        if "weight" in whole:
            return lambda linear: FP8Linear(*whole["weight"], linear.bias)
        return partial(FusedExperts, weights=whole)

    stacks: dict[str, list[Weight]] = {}
    for name, sources in found.items():
        parts: dict[str, dict[int, Weight]] = defaultdict(dict)
        for source in sorted(sources, key=lambda source: source.part):
            expert = _ONE_EXPERT.fullmatch(source.name)
            if not expert or source.steps - {Concatenate} != {MergeModulelist}:
                return None
            parts[expert[2]][int(expert[1])] = weights[source.name]
        count, rows, columns = shapes[name]
        expected = dict.fromkeys(range(count), (rows // len(parts), columns))
        for part, stack in parts.items():
            if {index: codes.shape for index, (codes, _, _) in stack.items()} != expected:
                return None
            stacks[part] = [stack[index] for index in range(count)]
    return partial(SeparateExperts, weights=stacks)
