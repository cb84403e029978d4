"""Tiny random models of real classes, and FP8 arithmetic in plain torch to judge their checkpoints by."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from unifops.cli import main

BLOCK = 16
IDS = torch.arange(3, 27).reshape(2, 12)

_TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# As many experts as a block has rows, so that only its name saves a router.
_MOE = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_SHARED = {"shared_expert_intermediate_size": 48}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_ROUTED = {"n_routed_experts": 16, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}

MODELS = {
    "llama": _TEXT | {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | _MOE,
    "qwen3_next": _TEXT | _MOE | _SHARED | _HYBRID,
    "qwen3_5": {"text_config": _TEXT | _HYBRID, "vision_config": _VISION},
    "qwen3_5_moe": {"text_config": _TEXT | _MOE | _SHARED | _HYBRID, "vision_config": _VISION},
    "deepseek_v3": _TEXT | _MOE | _LATENT | _ROUTED,
    "mixtral": _TEXT | {"num_local_experts": 16},
    "gpt_oss": _TEXT | {"num_local_experts": 16, "intermediate_size": 32},
    "granitemoe": _TEXT | {"num_local_experts": 16},
    "gpt2": {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 32},
}


def build(model_type, **changes):
    torch.manual_seed(0)
    settings = MODELS[model_type] | changes
    auto = (
        transformers.AutoModelForImageTextToText if "vision_config" in settings else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or ".gate." in name:  # these start as zeros
            parameter.data.normal_(std=0.2)
    return model


def convert(source, target, *options):
    return main(["convert", str(source), str(target), *map(str, options)])


def narrow(source, target, *options):
    assert convert(source, target, "--to=fp8", f"--block={BLOCK}", *options) == 0
    return target


def tensors_in(folder):
    return {name: each.clone() for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def write_model(folder, config, *shards):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = [f"part-{index}.safetensors" for index in range(len(shards))] if shards[1:] else ["model.safetensors"]
    for name, shard in zip(names, shards, strict=True):
        save_file(shard, folder / name, {"format": "pt"})
    if shards[1:]:
        places = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def quantize(weight, rows=BLOCK, columns=BLOCK, pow2=False):
    """The codes, the scales, and the values that they stand for."""
    height, width = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight.float().abs(), (0, -width % columns, 0, -height % rows))
    scales = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).amax(dim=(-1, -3)) / 448
    scales = scales.log2().ceil().exp2() if pow2 else scales
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :height, :width]
    codes = (weight.float() / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


@torch.no_grad()
def logits(model):
    return model(IDS).logits
