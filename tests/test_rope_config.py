"""`Rope.from_config` against the rotation that each model really applies."""

import copy
import importlib
import pickle

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import unifops

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 48, "long_factor": [4.0] * 48}
MODELS = [
    ("llama", {}, None),
    ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5e5}}, None),
    ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}, None),
    ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16}, None),
    ("qwen3", {}, None),
    ("qwen3_next", {}, None),
    ("qwen3_5", {}, None),
    ("gpt_oss", {}, None),
    ("gpt_neox", {}, None),
    ("lfm2", {}, None),
    ("glm4", {}, None),
    ("cohere", {}, None),
    ("gemma3", {}, "sliding_attention"),
    ("gemma3", {}, "full_attention"),
]


@pytest.mark.parametrize(("model", "settings", "layer_type"), MODELS)
def test_agrees_with_the_model(model, settings, layer_type):
    config = AutoConfig.for_model(model, **copy.deepcopy(settings))
    text = config.get_text_config()
    code = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    (embedding,) = (
        each for name, each in vars(code).items() if name.endswith("RotaryEmbedding") and "Vision" not in name
    )
    torch.manual_seed(0)
    x = torch.randn(1, 40, 2, getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)
    positions = torch.arange(40)[None].expand(3, 1, -1) if model == "qwen3_5" else torch.arange(40)[None]
    angles = embedding(text)(x, positions, *[layer_type] * bool(layer_type))
    expected, _ = code.apply_rotary_pos_emb(x.transpose(1, 2), x.transpose(1, 2), *angles)
    for form in (config, config.to_dict()):
        actual = unifops.apply_rope(x, unifops.Rope.from_config(form, layer_type))
        torch.testing.assert_close(actual, expected.transpose(1, 2), rtol=0, atol=2e-5)  # theirs has float32 angles


def test_a_config_with_several_embeddings_needs_a_layer_type():
    with pytest.raises(ValueError, match=r"layer_type must be .*'full_attention'"):
        unifops.Rope.from_config(AutoConfig.for_model("gemma3"))


def test_a_rope_is_a_value():
    scaling = {"rope_type": "linear", "factor": 2}
    rope = unifops.Rope(8, scaling=scaling)
    scaling["factor"] = 3
    assert rope != unifops.Rope(8, scaling=scaling)
    assert {rope: 1}[pickle.loads(pickle.dumps(rope))] == 1


def test_a_scaling_may_hold_arrays():
    def rope():
        factors = {"short_factor": np.ones(2), "long_factor": np.full(2, 2.0), "original_max_position_embeddings": 8}
        return unifops.Rope(4, scaling={"rope_type": "longrope", "factor": 2, **factors})

    assert rope() == rope()


def test_a_rotation_that_a_config_does_not_describe_is_refused():
    with pytest.raises(ValueError, match="model_type must be"):
        unifops.Rope.from_config(AutoConfig.for_model("nanochat"))
