"""Loads a transformers model around FP8 weights that are never widened.

transformers loads everything else from a state dict, in which each FP8 weight is a stand-in without memory. The modules
that hold stand-ins are then replaced. So its dequantizer never runs, and none of its globals change.
"""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

import unifops
from unifops.checkpoints.folder import CONFIG, INDEX, WEIGHTS, Checkpoint, read_index
from unifops.checkpoints.scales import describe, read_weights
from unifops.checkpoints.selection import module_of
from unifops.plugin import FLOATS
from unifops_torch.fp8_sites import Site, find_sites, trace
from unifops_torch.host import TORCH_DTYPES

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
    name, device, trust = os.fspath(name), _one_device(device_map), options.pop("trust_remote_code", None)
    hub = {option: options.pop(option) for option in _HUB_OPTIONS if option in options}
    checkpoint = Checkpoint(_fetch(name, hub))
    stated = dtype, options.pop("torch_dtype", None), checkpoint.setting("dtype"), checkpoint.setting("torch_dtype")
    dtype = _float_dtype(next((each for each in stated if each not in (None, "auto")), "bfloat16"))
    config, unused = transformers.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, trust_remote_code=trust, **hub, **options
    )
    options = {option: value for option, value in options.items() if option in unused}
    if (checkpoint.folder / _GENERATION_CONFIG).exists() and options.get("generation_config") is None:
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(checkpoint.folder)

    skeleton = _build_skeleton(config, auto_class, trust, hub)
    state, sites = _read_state(checkpoint, skeleton, dtype)
    loaded = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, dtype=dtype, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    _take_over(model, sites)
    model.name_or_path = model.config.name_or_path = name
    model.to(device)
    return loaded


def _one_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    try:
        return torch.device("cpu" if device_map in (None, "auto") else device_map)
    except (RuntimeError, TypeError):
        raise ValueError(f"from_pretrained: device_map must be one device, got {device_map!r}") from None


def _float_dtype(given: Any) -> torch.dtype:
    if (name := str(given).removeprefix("torch.")) not in FLOATS:
        raise ValueError(f"from_pretrained: dtype is that of the activations, one of {', '.join(FLOATS)}; got {given}")
    return TORCH_DTYPES[name]


def _fetch(name: str, hub: dict[str, Any]) -> Path:
    """The model's folder, into which a model on the hub is first downloaded."""
    if Path(name).exists() or Path(name).is_absolute() or name.startswith("."):
        return Path(name, hub.get("subfolder") or "")

    def download(file: str, required: bool = False) -> Any:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=required, **hub)

    folder = Path(download(CONFIG, required=True)).parent
    download(_GENERATION_CONFIG)
    if not download(WEIGHTS) and download(INDEX):
        for file in sorted({*read_index(folder).values()}):
            download(file, required=True)
    return folder


def _build_skeleton(config: Any, auto_class: Any, trust: bool | None, hub: dict[str, Any]) -> Any:
    """The model without its weights."""
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    named: Any = None if auto_class else getattr(transformers, (config.architectures or [""])[0], None)
    auto_class = auto_class or transformers.AutoModelForCausalLM
    if trust and (reference := getattr(config, "auto_map", {}).get(auto_class.__name__)):
        named = get_class_from_dynamic_module(reference, config.name_or_path, **hub)  # `from_config` has no revision
    elif getattr(named, "config_class", None) is not type(config):
        named = None
    with torch.device("meta"):
        return named._from_config(config) if named else auto_class.from_config(config, trust_remote_code=False)


def _read_state(checkpoint: Checkpoint, skeleton: Any, dtype: torch.dtype) -> tuple[dict[str, Any], list[Site]]:
    """What transformers is to load, and the sites that it is to leave to us. The files are mapped, not copied."""
    scaled, others = read_weights(checkpoint)
    mapped = {name: each for file in checkpoint.shards for name, each in load_file(checkpoint.folder / file).items()}
    weights = {
        name: (mapped[name], mapped[scales.name].reshape(scales.shape), block)
        for name, (_, scales, block) in scaled.items()
    }
    state = {name: mapped[name] for name in (*others, *weights)}
    sources = trace(skeleton, state)
    sites = list(find_sites(skeleton, sources, weights))
    for parameter in (f"{site.path}.{name}" for site in sites for name in site.parameters):
        stored = [source.name for source in sources.pop(parameter)]
        for name in stored:
            del state[name]
        # A linear layer's goes by its stored name, so that `save_pretrained` learns which renamings to undo.
        stand_in = torch.tensor(torch.nan, dtype=dtype).expand(skeleton.get_parameter(parameter).shape)
        state[stored[0] if parameter.endswith(".weight") else parameter] = stand_in
    if widened := [source.name for each in sources.values() for source in each if source.name in weights]:
        cause = f"{len(widened)} FP8 weights, such as {widened[0]}, are not plain linear layers or experts"
        warnings.warn(f"from_pretrained: {cause}, and were widened to {dtype}", stacklevel=3)
    for name in widened:
        codes, scales, block = weights[name]
        state[name] = unifops.fp8_dequantize(codes, scales, block=block, dtype=dtype)
    return state, sites


def _take_over(model: Any, sites: list[Site]) -> None:
    for site in sites:
        module = model.get_submodule(site.path)
        for name in site.parameters:
            delattr(module, name)
        model.set_submodule(site.path, site.successor(module).eval())
    # For `save_pretrained`. Scales per tensor or per row need no block size.
    block = next((block for site in sites for block in site.blocks if None not in block), (None, None))
    wide = [module_of(name) for name, each in model.named_parameters() if each.ndim > 1]
    model.config.quantization_config = describe(block, wide)
