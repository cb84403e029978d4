import re
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

import llama_decoder
import padded_batch
import qwen3_5_layer
import unifops

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [file.read_text() for folder in ("examples", "conformance") for file in (ROOT / folder).rglob("*.py")]


def what_ran(report):
    return {(decision.op, decision.ran) for decision in report.calls}


def test_the_main_job_runs_on_the_kernels(capsys):
    padded_batch.main()
    assert len(re.findall(r"^\w+ +cpu ", capsys.readouterr().out, re.MULTILINE)) == 4


def test_smollm2_generates_what_transformers_does():
    model, tokenizer = llama_decoder.load()
    left, right = (
        tokenizer(llama_decoder.PROMPTS, padding=True, padding_side=side, return_tensors="pt")
        for side in ("left", "right")
    )
    assert not left.attention_mask.all()
    expected = model.generate(**left, max_new_tokens=24, do_sample=False, eos_token_id=None)[:, -24:]
    with unifops.explain() as report:
        assert torch.equal(llama_decoder.generate(model, left.input_ids, left.attention_mask, 24), expected)
    assert what_ran(report) == {("rope_attention", "cpu")}
    assert torch.equal(llama_decoder.generate(model, right.input_ids, right.attention_mask, 24), expected)


@torch.no_grad()
def test_the_qwen3_5_layer_matches_transformers():
    torch.manual_seed(0)
    config = qwen3_5_layer.CONFIG
    layer, cache, states = Qwen3_5GatedDeltaNet(config, layer_idx=0), DynamicCache(config=config), (None, None)
    layer.A_log.uniform_(-5, 0)  # slow decays, so that the state matters
    mask = torch.arange(100) >= torch.tensor([[0], [37]])
    with unifops.explain() as report:
        for time, real in ((100, mask), (1, None), (1, None), (1, None)):
            x = torch.randn(2, time, config.hidden_size)
            out, states = qwen3_5_layer.forward(layer, x, states, real)
            torch.testing.assert_close(out, layer(x, cache=cache, attention_mask=real))
    assert what_ran(report) == {("causal_conv1d", "cpu"), ("gated_delta", "cpu")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page):
    text = page.read_text()
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), {})
    for excerpt in re.findall(r"^```py\n(.*?)^```", text, re.MULTILINE | re.DOTALL):  # from a file that is run
        assert any(excerpt in source for source in SOURCES), excerpt
    for target in re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists()
