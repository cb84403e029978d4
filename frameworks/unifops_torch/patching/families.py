"""Which of transformers' classes get which graft."""

from typing import NamedTuple

from unifops.grafts import Graft
from unifops_torch.patching import attention, recurrent
from unifops_torch.patching.tokenwise import CentredNorm, Linear, Norm


class Family(NamedTuple):
    """`prefixes` has each model type's prefix for class names, and the other fields what follows that prefix."""

    prefixes: dict[str, str]
    mixers: dict[str, type[Graft]]
    decoder: str = "Model"
    norm: type[Graft] = Norm


FAMILIES = {
    "Qwen3.5": Family(
        {"qwen3_5": "Qwen3_5", "qwen3_5_moe": "Qwen3_5Moe"},
        {"GatedDeltaNet": recurrent.DeltaNet, "Attention": attention.Gated},
        decoder="TextModel",
        norm=CentredNorm,
    ),
    "Qwen3-Next": Family(
        {"qwen3_next": "Qwen3Next"},
        {"GatedDeltaNet": recurrent.FusedDeltaNet, "Attention": attention.Gated},
        norm=CentredNorm,
    ),
    "Kimi Linear": Family(
        {"kimi_linear": "KimiLinear"}, {"DeltaAttention": recurrent.ChannelDeltaNet, "Attention": attention.Latent}
    ),
    "LFM2": Family(
        {"lfm2": "Lfm2", "lfm2_moe": "Lfm2Moe"}, {"ShortConv": recurrent.ShortConv, "Attention": attention.Lfm2}
    ),
    "Llama": Family({"llama": "Llama"}, {"Attention": attention.Rotary}),
    "Qwen3": Family({"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe"}, {"Attention": attention.Normed}),
    "gpt-oss": Family({"gpt_oss": "GptOss"}, {"Attention": attention.WithSinks}),
}

_STEMS = {
    f"transformers.models.{model_type}.modeling_{model_type}.{prefix}": family
    for family in FAMILIES.values()
    for model_type, prefix in family.prefixes.items()
}
DECODERS = {stem + family.decoder for stem, family in _STEMS.items()}
MIXERS = {stem + name: graft for stem, family in _STEMS.items() for name, graft in family.mixers.items()}
TOKENWISE: dict[str, type[Graft]] = {
    "torch.nn.modules.linear.Linear": Linear,
    **{stem + "RMSNorm": family.norm for stem, family in _STEMS.items()},
    **{stem + "RMSNormGated": Norm for stem in _STEMS},
}
