"""Chooses the tensors that become FP8.

A checkpoint does not say what kind of layer a tensor belongs to. Only names known to be plain linear layers are chosen,
so an unfamiliar one costs space and never accuracy.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from unifops.checkpoints.folder import Checkpoint, config_parts
from unifops.checkpoints.shards import Stored
from unifops.plugin import FLOATS

# GPT-2's c_attn, c_fc and c_proj are absent, being transposed, and so is Mamba's dt_proj, which its parent multiplies.
_LINEAR = re.compile(
    r"""(.*\.)?\d+\.(.*\.)?(
        (q|k|v|o|qkv|out|q_a|q_b|kv_b|gate|up|gate_up|down)_proj | kv_a_proj_with_mqa | in_proj(_qkv|_qkvz|_z)?
        | w[123] | fc[12] | query_key_value | dense(_h_to_4h|_4h_to_h)?
    )\.weight""",
    re.VERBOSE,
)
_SENSITIVE = re.compile(r"embed|norm|router|head|(^|[._])gate\.|vision|visual|audio|projector|mtp")
_LAYER = re.compile(r"\blayers\.(\d+)\.")
_EXPERTS = re.compile(r".*\.experts(?=\.)")

# transformers splits these on loading, and then drops their scales without an error.
_MISREAD = {"gte": "qkv_proj", "lara_mini": "in_proj", "param2moe": "query_key_value", "sarvam_moe": "query_key_value"}

# It does the same to experts that are fused in 3-D tensors. These models also load them one by one, by these names.
_EXPERT_NAMES = {
    **dict.fromkeys(("lfm2_moe", "minimax", "minimax_m2", "mixtral", "phimoe"), ("w1", "w3", "w2")),
    **dict.fromkeys(
        (
            *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe", "olmoe"),
            *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"),
        ),
        ("gate_proj", "up_proj", "down_proj"),
    ),
}

# Wide modules that have no tensor of their name, being tied heads, split or renamed. On a GPU they must be listed too.
_UNSEEN = {
    **dict.fromkeys(("bert", "big_bird", "ernie", "megatron-bert", "roformer"), ("predictions.decoder",)),
    **dict.fromkeys(("biogpt", "trocr"), ("output_projection",)),
    **dict.fromkeys(("gpt_neox", "gpt_neox_japanese"), ("embed_out",)),
    **dict.fromkeys(("granitemoe", "granitemoehybrid", "granitemoeshared"), ("experts",)),
    **dict.fromkeys(("gte", "param2moe", "sarvam_moe"), ("q_proj", "k_proj", "v_proj")),
    "lara_mini": ("in_proj_z", "in_proj_b", "in_proj_a"),
}

UNKNOWN, UNDIVIDED, KEPT = "not a language model's plain linear layer", "the block does not divide them", "--keep"


class Selection(NamedTuple):
    """`chosen` has the matrices to narrow in each tensor. `wide` has the reason for each matrix that is left."""

    chosen: dict[str, list[Stored]]
    wide: dict[str, str]


def select(checkpoint: Checkpoint, block: int, keep: Sequence[str]) -> Selection:
    chosen, wide = {}, {}
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) < 2:
            continue
        matrices = _linear_layers(checkpoint, tensor)
        if any(matches(name, pattern) for pattern in keep):
            wide[name] = KEPT
        elif not matrices:
            wide[name] = UNKNOWN
        elif any(size % block for matrix in matrices for size in matrix.shape):
            wide[name] = UNDIVIDED
        else:
            chosen[name] = matrices
    # transformers stacks a layer's experts, so they are all FP8 or none is.
    held_back = {module_of(name): reason for name, reason in wide.items()}
    wide |= {name: held_back[module_of(name)] for name in chosen if module_of(name) in held_back}
    return Selection({name: matrices for name, matrices in chosen.items() if name not in wide}, wide)


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern`, with shell wildcards, spells out a run of the parts between the name's dots."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def module_of(name: str) -> str:
    """What transformers converts or skips as a whole."""
    return experts[0] if (experts := _EXPERTS.match(name)) else name.removesuffix(".weight")


def wide_modules(checkpoint: Checkpoint, wide: Iterable[str]) -> list[str]:
    return [*map(module_of, wide), *_UNSEEN.get(_model_type(checkpoint), ())]


def _model_type(checkpoint: Checkpoint) -> str:
    return str(config_parts(checkpoint.config)[-1].get("model_type"))


def _linear_layers(checkpoint: Checkpoint, tensor: Stored) -> list[Stored]:
    name, model_type = tensor.name, _model_type(checkpoint)
    if tensor.dtype not in FLOATS or not all(tensor.shape) or _SENSITIVE.search(name) or _drafts(checkpoint, name):
        return []
    if len(tensor.shape) == 2:
        return [tensor] if _LINEAR.fullmatch(name) and name.split(".")[-2] != _MISREAD.get(model_type) else []
    if len(tensor.shape) > 3 or model_type not in _EXPERT_NAMES:
        return []
    (count, rows, _), (gate, up, down), experts = tensor.shape, _EXPERT_NAMES[model_type], module_of(name)
    parts = {
        f"{experts}.gate_up_proj": {gate: slice(rows // 2), up: slice(rows // 2, rows)},
        f"{experts}.down_proj": {down: slice(rows)},
    }
    return [
        replace(tensor[expert][part], name=f"{experts}.{expert}.{layer}.weight")
        for layer, part in parts.get(name, {}).items()
        for expert in range(count)
    ]


def _drafts(checkpoint: Checkpoint, name: str) -> bool:
    """DeepSeek's multi-token prediction layers follow the last real one, and are loaded apart from the model."""
    layer, count = _LAYER.search(name), checkpoint.setting("num_hidden_layers")
    predicts = checkpoint.setting("num_nextn_predict_layers")
    return bool(predicts and layer and isinstance(count, int) and int(layer[1]) >= count)
