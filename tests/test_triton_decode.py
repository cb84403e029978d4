"""A decode step never waits for the device, which is what lets a CUDA graph capture it.

Reading a value from a meta tensor raises, as does any op whose shape depends on one.
"""

from unittest.mock import patch

import pytest
import torch
from gpu_workloads import DYNAMIC, blank, launches
from pretend_gpu import pretend_gpu

import unifops
from unifops.cuda.launch import H200
from unifops_torch import cuda

ROWS = 4
PADDINGS = {
    "none": (ROWS, 1, {}),
    "lengths": (ROWS, 1, {"lengths": blank(ROWS, dtype=torch.int32)}),
    "mask": (ROWS, 1, {"mask": blank(ROWS, 1, dtype=torch.bool)}),
    "cu_seqlens": (1, ROWS, {"cu_seqlens": blank(ROWS + 1, dtype=torch.int32)}),
}


def decode_step(batch, time, padding, states):
    history, state, cache = states
    x, heads = blank(batch, time, 512), blank(batch, time, 4, 128)
    codes, scales = unifops.fp8_quantize(blank(512, 512), block=(128, 128))
    x = unifops.fp8_linear(unifops.rms_norm(x, blank(512)), codes, scales, block=(128, 128))
    x = unifops.linear(x, unifops.fp8_dequantize(codes, scales, block=(128, 128), dtype="bfloat16"))
    x = unifops.fp8_fake_quantize(x, block=(None, None))
    _, history = unifops.causal_conv1d(x, blank(512, 4), state=history, donate=True, **padding)
    gates = {"beta": heads[..., 0], "log_decay": heads[..., 1]}
    _, state = unifops.gated_delta(heads, heads, heads, **gates, state=state, donate=True, **padding)
    _, cache = unifops.rope_attention(heads, heads, heads, DYNAMIC, cache=cache, grow=False, donate=True, **padding)
    keys, real = blank(batch, 999, 4, 128), blank(batch, 999, dtype=torch.bool)
    rotated = unifops.apply_rope(heads, DYNAMIC, blank(batch, time, dtype=torch.int64))
    unifops.attention(rotated, keys, keys, key_mask=real)
    return history, state, cache


@pytest.mark.parametrize("form", PADDINGS)
def test_a_step_reads_nothing_back_uploads_nothing_and_updates_in_place(form):
    cache = unifops.KVCache.empty(ROWS, 4, 1024, 128, like=blank())._replace(offsets=blank(ROWS, dtype=torch.int64))
    before, after = (blank(ROWS, 3, 512), blank(ROWS, 4, 128, 128, dtype=torch.float32), cache), []
    launches(lambda: decode_step(*PADDINGS[form], before), H200)  # the warm-up, which uploads RoPE's frequencies
    with patch.object(cuda, "upload", side_effect=AssertionError), unifops.explain() as report:
        launches(lambda: after.extend(decode_step(*PADDINGS[form], before)), H200)
    assert {(call.op, call.ran) for call in report.calls} == {(op, "triton") for op in unifops.OPS}
    assert all(new is old for new, old in zip((*after[:2], *after[2][:2]), (*before[:2], *cache[:2]), strict=True))


def test_the_default_reads_nothing_back_either():
    cache = unifops.KVCache.empty(ROWS, 4, 1024, 128, like=blank())
    with unifops.use("sdpa", fallback=True), unifops.explain() as report:
        decode_step(*PADDINGS["mask"], (None, None, cache))
    assert {call.ran for call in report.calls} == {"sdpa", "reference"}


def test_explain_says_why_the_kernels_are_not_the_default():
    q = torch.ones(1, 2, 1, 8)
    with pretend_gpu() as report:
        unifops.attention(q, q, q)
    assert str(report).splitlines() == [
        "attention on torch, cuda, float32",
        "  cpu        declined: runs on cpu, not cuda",
        '  triton     held back: has not yet passed conformance on a real GPU, so it runs only under use("triton")',
        "  sdpa       ran",
        "  reference  not needed: sdpa is preferred",
    ]


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setattr(unifops.cuda, "_INSTALLED", False)
    with pytest.raises(unifops.DeclinedError, match="triton is not installed"), pretend_gpu(), unifops.use("triton"):
        unifops.rms_norm(torch.ones(2), torch.ones(2))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_donated_cache_is_seldom_copied_though_its_lengths_are_on_the_device(mode):
    q, rope = torch.randn(2, 200, 2, 8, generator=torch.manual_seed(0)), unifops.Rope(8)
    expected, _ = unifops.rope_attention(q, q, q, rope)
    cache, storages, outs = None, [], []
    with mode(), pretend_gpu():
        for time in range(200):
            guess = q[:, [time, 0]]  # as in speculation, the second token is taken back
            out, cache = unifops.rope_attention(guess, guess, guess, rope, cache=cache, donate=True)
            cache = cache._replace(lengths=cache.lengths - 1)
            storages.append(cache.keys.untyped_storage())
            outs.append(out[:, :1])
    torch.testing.assert_close(torch.cat(outs, 1), expected)
    assert len({each.data_ptr() for each in storages}) < 10
    assert storages[-1].nbytes() < 2 * cache.keys.nbytes


def test_a_cache_that_is_pointed_at_other_memory_is_read_from_there():
    q = torch.ones(1, 1, 1, 8)
    with pretend_gpu():
        _, cache = unifops.rope_attention(q, q, q, None)
        _, cache = unifops.rope_attention(q, q, q, None, cache=cache, donate=True)
        cache.values.data = cache.values * 4
        out, _ = unifops.rope_attention(q, q, q, None, cache=cache, donate=True)
    torch.testing.assert_close(out, 3 * q)
