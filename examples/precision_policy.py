"""Takes one training step of a small Llama under a precision policy, and shows what each rounding costs."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import unifops_torch

POLICY = Path(__file__).with_suffix(".yaml")


def main():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))
    tokens = torch.randint(256, (2, 32))

    applied = unifops_torch.apply_policy(model, POLICY)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    print(applied)
    applied.remove()

    print(f"loss {loss.item():.5f} under the policy, and {model(tokens, labels=tokens).loss.item():.5f} without it")


if __name__ == "__main__":
    main()
