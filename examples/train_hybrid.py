"""Trains a small Qwen3.5 to continue arithmetic sequences, as transformers has it and patched, from the same weights.

The two loss curves agree to rounding, and the patched steps are quicker.
"""

import copy
import statistics
import time

import torch
import transformers

import unifops

VOCABULARY = 64
CONFIG = transformers.Qwen3_5TextConfig(
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)


def batches(steps, rows, length):
    """Each row counts up by a stride of its own, and is padded on the right."""
    random, positions = torch.Generator().manual_seed(0), torch.arange(length)
    for _ in range(steps):
        start, stride, real = (
            torch.randint(low, high, (rows, 1), generator=random)
            for low, high in ((0, VOCABULARY), (1, 4), (length // 2, length + 1))
        )
        ids, mask = (start + stride * positions) % VOCABULARY, positions < real
        yield {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def train(model, data):
    """Each step's loss, and the median seconds of a step."""
    optimizer, losses, seconds = torch.optim.AdamW(model.train().parameters(), lr=2e-3), [], []
    for batch in data:
        start = time.perf_counter()
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)


def main(steps=30, rows=4, length=256):
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(CONFIG)
    patched = unifops.patch(copy.deepcopy(stock))
    (theirs, slow), (ours, fast) = (train(model, batches(steps, rows, length)) for model in (stock, patched))
    print("step   stock  patched")
    for step in range(0, steps, 3):
        print(f"{step:4} {theirs[step]:7.4f} {ours[step]:8.4f}")
    print(f"ms/step {slow * 1e3:4.0f} {fast * 1e3:8.0f}")
    return theirs, ours


if __name__ == "__main__":
    main()
