"""Qwen3.5's linear attention layer, rebuilt on `causal_conv1d` and `gated_delta`.

transformers supplies the projections and the norm, with random weights: `pip install '.[torch]' transformers`.
"""

import torch
from torch.nn import functional
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import unifops

CONFIG = Qwen3_5TextConfig(hidden_size=256, linear_num_key_heads=2, linear_num_value_heads=4, num_hidden_layers=1)


def forward(layer, x, states=(None, None), mask=None):
    """The layer's output, and the conv and delta states to carry into the next call."""
    conv_state, delta_state = states
    mixed, conv_state = unifops.causal_conv1d(
        layer.in_proj_qkv(x), layer.conv1d.weight[:, 0], state=conv_state, activation="silu", mask=mask
    )
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    out, delta_state = unifops.gated_delta(
        q.unflatten(-1, (-1, layer.head_k_dim)),
        k.unflatten(-1, (-1, layer.head_k_dim)),
        v.unflatten(-1, (-1, layer.head_v_dim)),
        beta=layer.in_proj_b(x).sigmoid(),
        log_decay=-layer.A_log.float().exp() * functional.softplus(layer.in_proj_a(x).float() + layer.dt_bias),
        state=delta_state,
        qk_l2norm=True,
        mask=mask,
    )
    gated = layer.norm(out, layer.in_proj_z(x).view_as(out))
    return layer.out_proj(gated.flatten(-2)), (conv_state, delta_state)


if __name__ == "__main__":
    layer, x = Qwen3_5GatedDeltaNet(CONFIG, layer_idx=0), torch.randn(2, 101, CONFIG.hidden_size)
    with torch.inference_mode(), unifops.explain() as report:
        prefill, states = forward(layer, x[:, :100])
        step, states = forward(layer, x[:, 100:], states)
        difference = (torch.cat((prefill, step), dim=1) - layer(x)).abs().max()
    print(f"largest difference from transformers: {difference:.1e}\n{report}")
