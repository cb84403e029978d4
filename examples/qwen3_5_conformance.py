"""Holds transformers' Qwen3.5 layer to the laws, beside the same weights on unifops. Right padding corrupts its cache.

unifops conform --subject examples/qwen3_5_conformance.py:SUBJECTS
"""

import torch
from transformers import DynamicCache
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from qwen3_5_layer import CONFIG, forward
from unifops_conformance import Layer

torch.manual_seed(0)
layer = Qwen3_5GatedDeltaNet(CONFIG, layer_idx=0).requires_grad_(False)


def transformers_layer(x, cache, mask):
    cache = cache or DynamicCache(config=CONFIG)
    return layer(x, cache=cache, attention_mask=mask), cache


def unifops_layer(x, cache, mask):
    return forward(layer, x, cache or (None, None), mask)


SUBJECTS = [Layer(each, width=CONFIG.hidden_size, framework="torch") for each in (transformers_layer, unifops_layer)]
