"""A Qwen3 decoder, written once on unifops, exported to ONNX a layer at a time and merged.

transformers supplies random weights to check against: `pip install '.[onnx,torch]' transformers`.
"""

import tempfile
from functools import partial
from pathlib import Path

import ndonnx as ndx
import numpy as np
import onnxruntime
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

import unifops
import unifops_onnx

CONFIG = Qwen3Config(
    vocab_size=200,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    initializer_range=0.1,
)


def norm(x, weight):
    return x / ndx.sqrt(ndx.mean(x * x, axis=-1, keepdims=True) + CONFIG.rms_norm_eps) * weight


def layer(weights, hidden, cos, sin, mask, past):
    def project(x, name):
        return x @ weights[f"{name}_proj.weight"].mT

    def heads(x, name, count):
        return unifops_onnx.reshape(project(x, f"self_attn.{name}"), (None, None, count, CONFIG.head_dim))

    x = norm(hidden, weights["input_layernorm.weight"])
    q = norm(heads(x, "q", CONFIG.num_attention_heads), weights["self_attn.q_norm.weight"])
    k = norm(heads(x, "k", CONFIG.num_key_value_heads), weights["self_attn.k_norm.weight"])
    v = heads(x, "v", CONFIG.num_key_value_heads)
    out, present = unifops.rope_attention(q, k, v, unifops.RopeTable(cos, sin), cache=past, mask=mask)
    out = unifops_onnx.reshape(out, (None, None, CONFIG.num_attention_heads * CONFIG.head_dim))
    hidden = hidden + project(out, "self_attn.o")

    x = norm(hidden, weights["post_attention_layernorm.weight"])
    gate = project(x, "mlp.gate")
    return {
        "output": hidden + project(gate / (1 + ndx.exp(-gate)) * project(x, "mlp.up"), "mlp.down"),
        "present": present,
    }


def head(weights, hidden):
    return {"logits": norm(hidden, weights["norm"]) @ weights["lm_head"].mT}


def export(model, folder, fused=False):
    """The layers' files, the head's, and the merged one."""
    per_token = partial(ndx.argument, dtype=ndx.float32)
    inputs = {
        "hidden": per_token(shape=("batch", "time", CONFIG.hidden_size)),
        "cos": per_token(shape=("batch", "time", CONFIG.head_dim // 2)),
        "sin": per_token(shape=("batch", "time", CONFIG.head_dim // 2)),
        "mask": ndx.argument(shape=("batch", "time"), dtype=ndx.bool),
        "past": unifops_onnx.cache_argument(CONFIG.num_key_value_heads, CONFIG.head_dim),
    }
    layers = [
        unifops_onnx.export(layer, inputs, folder / f"layer{number}.onnx", weights=each.state_dict(), fused=fused)
        for number, each in enumerate(model.model.layers)
    ]
    weights = {"norm": model.model.norm.weight.detach(), "lm_head": model.lm_head.weight.detach()}
    last = unifops_onnx.export(head, {"hidden": inputs["hidden"]}, folder / "head.onnx", weights=weights)
    return layers, last, unifops_onnx.merge(layers, last, folder / "model.onnx")


class Graph:
    """A model file, which keeps its own cache from call to call."""

    def __init__(self, path):
        self.session, self.past = onnxruntime.InferenceSession(path), {}

    def __call__(self, hidden, **shared):
        feeds = {"hidden": hidden, **shared, **self.past}
        for missing in (each for each in self.session.get_inputs() if each.name not in feeds):
            shape = [{"batch": len(hidden), "past": 0}.get(size, size) for size in missing.shape]
            feeds[missing.name] = np.zeros(shape, np.int64 if missing.name.endswith("lengths") else np.float32)
        out, *present = self.session.run(None, feeds)
        names = (each.name.replace("present", "past") for each in self.session.get_outputs()[1:])
        self.past = dict(zip(names, present, strict=True))
        return out


@torch.no_grad()
def compare(folder, fused=False):
    """Logits at the real tokens of 8 prefill and 4 decode steps: chained by hand, merged, and from transformers."""
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(CONFIG)
    ids, mask = torch.randint(CONFIG.vocab_size, (2, 12)), torch.arange(12) >= torch.tensor([[0], [3]])
    positions, embedded = (mask.cumsum(1) - 1).clamp(0), model.model.embed_tokens(ids)
    cos, sin = (each[..., : CONFIG.head_dim // 2] for each in model.model.rotary_emb(embedded, positions))

    layers, last, merged = export(model, folder, fused)
    layers, last, merged, by_hand, whole = [*map(Graph, layers)], Graph(last), Graph(merged), [], []
    for step in (slice(0, 8), *(slice(t, t + 1) for t in range(8, 12))):
        hidden, shared = embedded[:, step].numpy(), {"cos": cos, "sin": sin, "mask": mask}
        shared = {name: each[:, step].numpy() for name, each in shared.items()}
        whole.append(merged(hidden, **shared))
        for each in layers:
            hidden = each(hidden, **shared)
        by_hand.append(last(hidden))
    expected = model(ids, attention_mask=mask, position_ids=positions).logits.numpy()
    return [each[mask.numpy()] for each in (np.concatenate(by_hand, 1), np.concatenate(whole, 1), expected)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        by_hand, merged, expected = compare(Path(temporary))
    print(f"largest difference from transformers: {abs(by_hand - expected).max():.1e} chained by hand, ", end="")
    print(f"{abs(merged - expected).max():.1e} merged")
