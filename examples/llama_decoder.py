"""Greedy decoding of a padded batch of prompts, with a Llama's attention and cache on `rope_attention`.

transformers supplies the weights, the tokenizer and the other layers: `pip install '.[torch]' transformers`.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import unifops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village by the sea,"]


class Decoder:
    def __init__(self, model):
        self.model = model
        self.rope = unifops.Rope.from_config(model.config)
        self.caches = [None] * len(model.model.layers)

    def __call__(self, ids, mask=None):
        """The logits after each row's last real token. The padding may be on either side."""
        x = self.model.model.embed_tokens(ids)
        for index, layer in enumerate(self.model.model.layers):
            x = x + self.attend(index, layer.self_attn, layer.input_layernorm(x), mask)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        last = -1 if mask is None else mask.cumsum(dim=1).argmax(dim=1)
        return self.model.lm_head(self.model.model.norm(x[torch.arange(len(x)), last]))

    def attend(self, index, layer, x, mask):
        q, k, v = (each(x).unflatten(-1, (-1, layer.head_dim)) for each in (layer.q_proj, layer.k_proj, layer.v_proj))
        cache = self.caches[index]
        out, self.caches[index] = unifops.rope_attention(q, k, v, self.rope, cache=cache, mask=mask, donate=True)
        return layer.o_proj(out.flatten(-2))


@torch.inference_mode()
def generate(model, ids, mask, count):
    decoder = Decoder(model)
    tokens = [decoder(ids, mask).argmax(dim=-1, keepdim=True)]
    while len(tokens) < count:
        tokens.append(decoder(tokens[-1]).argmax(dim=-1, keepdim=True))
    return torch.cat(tokens, dim=1)


def load():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), AutoTokenizer.from_pretrained(MODEL)


if __name__ == "__main__":
    model, tokenizer = load()
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    with unifops.explain() as report:
        tokens = generate(model, batch.input_ids, batch.attention_mask, 24)
    for prompt, continuation in zip(PROMPTS, tokenizer.batch_decode(tokens), strict=True):
        print(repr(prompt + continuation))
    print(report)
