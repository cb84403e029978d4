"""Reads a rotary embedding from a transformers config, in today's layout or that of older `config.json` files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unifops.checks import Checker, either
from unifops.rotary.spectrum import interleaved_axes, scaling_type

# What these model types do is written in their code, not in their configs.
_ADJACENT_PAIRS = {
    *("codegen", "gptj", "cohere", "cohere2", "cohere2_moe", "ernie4_5", "ernie4_5_moe", "helium", "llama4"),
    *("glm", "glm4", "glm4v", "glm_ocr", "glm4_moe_lite", "glm_moe_dsa", "longcat_flash", "mistral4", "youtu"),
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "mistral_large4", "dots3_note", "axk2", "ergo"),
    *("bailing_hybrid", "hy_v4", "hy_v4_vl", "moonshine", "moonshine_streaming"),
    *("blt_global_transformer", "blt_local_decoder", "blt_local_encoder", "blt_patcher"),
}
_INEXPRESSIBLE = {"nanochat", "ernie4_5_vl_moe", "minimax_m3_vl"}
_INTERLEAVED_SECTIONS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), (11, 11, 10)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_omni_moe"), (24, 20, 20)),
}

_OUTER_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "max_position_embeddings": ("max_position_embeddings",),
}


def read_config(config: Any, layer_type: str | None) -> tuple[int, float, bool, dict[str, Any]]:
    """The `dim`, `base`, `interleaved` and `scaling` of a `Rope`."""
    check = Checker("Rope.from_config")
    config = _field(config, "text_config") or config
    model = str(_field(config, "model_type")).removesuffix("_text")
    if model in _INEXPRESSIBLE:
        raise check.wrong_value("model_type", "one whose config describes its rotation (a RopeTable suits any)", model)
    scaling = _parameters(check, config, layer_type)
    if layer_type is not None and getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[layer_type]
    for key, names in _OUTER_NAMES.items():
        if scaling.get(key) is None and (value := _field(config, *names)) is not None:
            scaling[key] = value
    if pretrained := _field(config, "original_max_position_embeddings"):
        scaling["original_max_position_embeddings"] = pretrained

    if dim := _field(config, "qk_rope_head_dim", "rotary_dim"):
        scaling.pop("partial_rotary_factor", None)
    else:
        dim = _head_dim(check, config, layer_type)
        if scaling_type(scaling) != "proportional":
            dim = int(dim * scaling.get("partial_rotary_factor", 1))

    if model in _INTERLEAVED_SECTIONS:
        scaling["mrope_interleaved"] = True
        scaling.setdefault("mrope_section", _INTERLEAVED_SECTIONS[model])
    if scaling.get("mrope_interleaved") and len(scaling.get("mrope_section") or ()) == 3:
        # transformers cuts interleaved sections to fit the head.
        axes = interleaved_axes(scaling["mrope_section"], dim // 2)
        scaling["mrope_section"] = np.bincount(axes, minlength=3).tolist()

    adjacent = _field(config, "rope_interleave")
    return (
        dim,
        scaling.get("rope_theta") or 10000.0,
        model in _ADJACENT_PAIRS if adjacent is None else adjacent,
        scaling,
    )


def _field(config: Any, *names: str) -> Any:
    values = (config.get(name) if isinstance(config, Mapping) else getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def _parameters(check: Checker, config: Any, layer_type: str | None) -> dict[str, Any]:
    parameters = _field(config, "rope_parameters", "rope_scaling") or {}
    if not isinstance(parameters, Mapping):
        raise check.wrong_type("rope_parameters", "a dict", type(parameters).__name__)
    by_layer = {name: each for name, each in parameters.items() if isinstance(each, Mapping)}
    if not by_layer and (local := _field(config, "rope_local_base_freq")):  # Gemma 3's config.json
        by_layer = {"full_attention": parameters, "sliding_attention": {"rope_theta": local}}
    if not by_layer:
        return dict(parameters)
    if layer_type not in by_layer:
        raise check.wrong_value("layer_type", either([repr(name) for name in by_layer]), repr(layer_type))
    return dict(by_layer[layer_type])


def _head_dim(check: Checker, config: Any, layer_type: str | None) -> int:
    names = ("global_head_dim", "head_dim") if layer_type == "full_attention" else ("head_dim",)
    width, heads = _field(config, "hidden_size"), _field(config, "num_attention_heads")
    dim = _field(config, *names) or (width and heads and width // heads)
    if not dim:
        expected = "a config or dict with head_dim, or with hidden_size and num_attention_heads"
        raise check.wrong_value("config", expected, f"a {type(config).__name__} without them")
    return check.integer("head_dim", dim, 1)
