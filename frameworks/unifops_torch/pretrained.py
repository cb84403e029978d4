"""Loads a transformers model around FP8 weights that are never widened.

transformers loads everything else from a state dict, in which each FP8 weight is a stand-in without memory. The modules
that hold stand-ins are then replaced. So its dequantizer never runs, and none of its globals change.
"""

import copy
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.utils import cached_file

import unifops
from unifops.checkpoints.folder import CONFIG, INDEX, WEIGHTS, Checkpoint, read_index
from unifops.checkpoints.scales import describe, read_weights
from unifops_torch.fp8_layers import Weight
from unifops_torch.fp8_sites import Site, find_sites

_GENERATION_CONFIG = "generation_config.json"
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_REFUSED_OPTIONS = "config", "distributed_config", "gguf_file", "key_mapping", "quantization_config", "variant"


def from_pretrained(
    name: str | os.PathLike[str], *, auto_class: Any = None, dtype: Any = None, device_map: Any = None, **options: Any
) -> Any:
    """Load an FP8 checkpoint as a transformers model whose linear layers and experts run on `fp8_linear`.

    Args:
        name: A folder, or a model's name on the hub.
        auto_class: Such as `AutoModelForCausalLM`. By default the model has the class that its config names.
        dtype: Of the activations and the wide weights. By default the config's, or else bfloat16.
        device_map: One device. The default, and "auto", is the CPU.
        options: As for transformers' `from_pretrained`: `revision`, `attn_implementation` and so on.
    """
    if refused := [option for option in _REFUSED_OPTIONS if options.pop(option, None) is not None]:
        raise TypeError(f"from_pretrained: {refused[0]} is not supported")
    device = _one_device(device_map)
    hub = {option: options.pop(option) for option in _HUB_OPTIONS if option in options}
    checkpoint = Checkpoint(_fetch(name, hub))
    scaled, others = read_weights(checkpoint)

    stated = dtype, options.pop("torch_dtype", None), checkpoint.setting("dtype"), checkpoint.setting("torch_dtype")
    dtype = next((each for each in stated if each not in (None, "auto")), torch.bfloat16)
    trust = options.pop("trust_remote_code", None)
    config, options = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, trust_remote_code=trust, **hub, **options
    )
    options = {option: value for option, value in options.items() if option not in {*_HUB_OPTIONS, "name_or_path"}}
    skeleton = _build_skeleton(config, auto_class, trust, hub)
    if (checkpoint.folder / _GENERATION_CONFIG).exists() and options.get("generation_config") is None:
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(checkpoint.folder)

    mapped = {key: each for file in checkpoint.shards for key, each in load_file(checkpoint.folder / file).items()}
    weights = {
        key: (mapped[key], mapped[scales.name].reshape(scales.shape), block)
        for key, (_, scales, block) in scaled.items()
    }
    sites = list(find_sites(skeleton, weights, others))
    state = {key: mapped[key] for key in others} | _stand_ins(skeleton, sites, weights, dtype)
    loaded = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, dtype=dtype, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    _take_over(model, sites)

    # For `save_pretrained`.
    wide = [path for path, module in model.named_modules() if _holds_a_matrix(module)]
    blocks = [block for _, _, block in weights.values() if None not in block]
    model.config.quantization_config = describe(blocks[0] if blocks else (None, None), wide)
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    model.to(device)
    return loaded


def _one_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    try:
        return torch.device("cpu" if device_map in (None, "auto") else device_map)
    except (RuntimeError, TypeError):
        raise ValueError(f"from_pretrained: device_map must be one device, got {device_map!r}") from None


def _fetch(name: str | os.PathLike[str], hub: dict[str, Any]) -> Path:
    """The model's folder, into which a model on the hub is first downloaded."""
    if Path(name).exists() or Path(name).is_absolute():
        return Path(name, hub.get("subfolder") or "")

    def download(file: str, required: bool = False) -> Any:
        return cached_file(os.fspath(name), file, _raise_exceptions_for_missing_entries=required, **hub)

    folder = Path(download(CONFIG, required=True)).parent
    download(_GENERATION_CONFIG)
    if not download(WEIGHTS) and download(INDEX):
        for file in sorted({*read_index(folder).values()}):
            download(file, required=True)
    return folder


def _build_skeleton(config: Any, auto_class: Any, trust: bool | None, hub: dict[str, Any]) -> Any:
    """The model without its weights."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if auto_class is None and getattr(named, "config_class", None) is type(config):
            return named._from_config(config)  # type: ignore[union-attr]
        return (auto_class or transformers.AutoModelForCausalLM).from_config(config, trust_remote_code=trust)


def _stand_ins(skeleton: Any, sites: list[Site], weights: dict[str, Weight], dtype: Any) -> dict[str, torch.Tensor]:
    """What transformers loads in place of the FP8 weights: one NaN if a site takes them over, or else their values."""
    nothing = torch.tensor(torch.nan, dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    state, homeless = {}, dict(weights)
    for site in sites:
        # A linear layer keeps its stored name, so that `save_pretrained` learns which renamings to undo.
        for parameter in (f"{site.path}.{name}" for name in site.parameters):
            key = site.sources[0] if len(site.sources) == 1 else parameter
            state[key] = nothing.expand(skeleton.get_parameter(parameter).shape)
        for source in site.sources:
            del homeless[source]
    for key, (codes, scales, block) in homeless.items():
        state[key] = unifops.fp8_dequantize(codes, scales, block=block, dtype=nothing.dtype)
    return state


def _take_over(model: Any, sites: list[Site]) -> None:
    for site in sites:
        module = model.get_submodule(site.path)
        for name in site.parameters:
            delattr(module, name)
        model.set_submodule(site.path, site.successor(module).eval())


def _holds_a_matrix(module: torch.nn.Module) -> bool:
    return any(
        each.ndim > 1 and name.endswith(("weight", "_proj")) for name, each in module.named_parameters("", False)
    )
