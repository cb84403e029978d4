"""The public ops beside transformers, flash-linear-attention and mlx-lm, whose results are the expected ones."""

import dataclasses
import runpy
from importlib.metadata import distribution
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx_lm.models import base, gated_delta, kimi_linear, rope_utils
from mlx_lm.models.cache import BatchKVCache
from torch.nn import functional
from transformers import AutoConfig, AutoModel, DynamicCache, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next

import unifops
from unifops_conformance.tolerances import TOLERANCES

TRAINED = {"original_max_position_embeddings": 32}
SCALINGS = {
    "default": {},
    "linear": {"factor": 2.5},
    "dynamic": {"factor": 3.0, "max_position_embeddings": 32},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED},
    "yarn": {"factor": 4.0, "beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, **TRAINED},
    "longrope": {"factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [2.0 + i for i in range(8)], **TRAINED},
    "proportional": {"factor": 2.0, "partial_rotary_factor": 0.5},
}


@pytest.fixture(autouse=True, params=["cpu", "reference"])
def implementation(request):
    torch.manual_seed(0)
    mx.random.seed(0)
    mx.disable_compile()  # mlx-lm would run a C++ compiler for each of its small functions
    with unifops.use(request.param), torch.no_grad():
        yield
    mx.enable_compile()


def assert_close(op, actual, expected, position=0):
    """Within the op's conformance bound, about 1e-5 or less: a float32 peer gets no allowance for its own sums.

    It gets one for its angles, which are float32 too: four roundings of up to ``position`` radians.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bound = dataclasses.replace(TOLERANCES[op], floor=4 * position * 2.0**-24).bound(expected, expected.dtype)
    assert (np.abs(actual - expected) / bound).max() <= 1


def fla(module, name):
    """A naive form, run from the installed file: it needs only torch, but the packages around it import triton."""
    return runpy.run_path(distribution("fla-core").locate_file(f"fla/{module}/naive.py"))[name]


def delta_inputs(time, key_heads, per_channel):
    """Heads are not square, gates are weak enough to remember across chunks, and beta reaches 2."""
    (q, k), v = torch.randn(2, 2, time, key_heads, 24), torch.randn(2, time, 4, 20)
    log_decay = -torch.rand((2, time, 4, 24) if per_channel else (2, time, 4)) / 8
    return q, k, v, log_decay, 2 * torch.rand(2, time, 4), torch.randn(2, 4, 24, 20)


# transformers


@pytest.mark.parametrize("dilation", [1, 3])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_transformers_conv(activation, dilation):
    x, weight, bias = torch.randn(2, 19, 37), torch.randn(37, 4), torch.randn(37)
    out, _ = unifops.causal_conv1d(x, weight, bias, activation=activation, dilation=dilation)
    assert_close("causal_conv1d", out, modeling_qwen3_5.causal_conv1d_fn(x.mT, weight, bias, activation, dilation).mT)


def test_transformers_conv_update():
    weight, bias, theirs = torch.randn(37, 4), torch.randn(37), torch.randn(2, 37, 4)
    state = theirs[..., 1:].mT.clone()  # it keeps one input more than it needs, and updates in place
    for x in torch.randn(2, 9, 37).split([1, 2, 6], dim=1):
        out, state = unifops.causal_conv1d(x, weight, bias, state=state, activation="silu")
        assert_close("causal_conv1d", out, modeling_qwen3_5.causal_conv1d_update(x.mT, theirs, weight, bias, "silu").mT)
        assert torch.equal(state, theirs[..., 1:].mT)


@pytest.mark.parametrize(
    ("chunked", "recurrent", "key_heads", "per_channel"),
    [
        (modeling_qwen3_5.torch_chunk_gated_delta_rule, modeling_qwen3_5.torch_recurrent_gated_delta_rule, 2, False),
        (
            modeling_qwen3_next.torch_chunk_gated_delta_rule,
            modeling_qwen3_next.torch_recurrent_gated_delta_rule,
            2,
            False,
        ),
        (modeling_kimi_linear.chunk_kimi_delta_attention, modeling_kimi_linear.recurrent_kimi_delta_attention, 4, True),
    ],
    ids=["qwen3_5", "qwen3_next", "kimi_linear"],
)
def test_transformers_delta_prefill_then_decode(chunked, recurrent, key_heads, per_channel):
    state = theirs = None
    for peer, time in ((chunked, 70), (chunked, 70), (recurrent, 1), (recurrent, 3)):
        q, k, v, log_decay, beta, _ = delta_inputs(time, key_heads, per_channel)
        q[0], k[0] = q[0] / 1000, k[0] / 1000  # small enough for the norm's epsilon to count
        out, state = unifops.gated_delta(q, k, v, beta=beta, log_decay=log_decay, state=state, qk_l2norm=True)
        options = {"initial_state": theirs, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        expected, theirs = peer(q, k, v, g=log_decay, beta=beta, **options)
        assert_close("gated_delta", out, expected)
        assert_close("gated_delta", state, theirs)


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **SCALINGS["llama3"]}}, {}),
        ("glm", {}, {}),  # rotates half of each head, in adjacent pairs
        (
            "gemma2",
            {"sliding_window": 5, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 4},
            {"window": 5, "softcap": 1.5, "scale": 0.5},
        ),
        ("gpt_oss", {"sliding_window": 5, "num_local_experts": 4}, {"window": 5}),  # has sinks and YaRN
    ],
    ids=["llama", "glm", "gemma2", "gpt_oss"],
)
def test_transformers_attention_prefill_then_decode(model_type, settings, options):
    """A whole model runs, so that the rotation, the masks and the cache are all its own."""
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    config = AutoConfig.for_model(model_type, initializer_range=0.2, **sizes, **tokens, **settings)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    layer, seen = model.layers[0].self_attn, []
    for projection in (layer.q_proj, layer.k_proj, layer.v_proj):
        projection.register_forward_hook(lambda _, inputs, output: seen.append(output))
    layer.o_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))

    rope, cache, theirs = unifops.Rope.from_config(config), None, DynamicCache(config=config)
    real, sinks = torch.arange(24) >= torch.tensor([[0], [7]]), getattr(layer, "sinks", None)
    for start, end in ((0, 20), (20, 21), (21, 24)):
        model(inputs_embeds=torch.randn(2, end - start, 32), attention_mask=real[:, :end], cache=theirs)
        (q, k, v, expected), mask = (x.unflatten(2, (-1, 16)) for x in seen[-4:]), real[:, start:end]
        out, cache = unifops.rope_attention(q, k, v, rope, cache=cache, mask=mask, sinks=sinks, **options)
        assert_close("rope_attention", out[mask], expected[mask], position=end)


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
@pytest.mark.parametrize("block", [(128, 128), (1, 32)], ids=str)
def test_transformers_fp8(block, scale_format):
    weight, x = torch.randn(256, 384) * torch.logspace(-3, 0, 384), torch.randn(3, 384)
    weight[:128, :128] = 0
    quantizer = SimpleNamespace(
        quantization_config=FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_format)
    )
    stored = Fp8Quantize(quantizer).convert({"weight": weight})
    their_codes, their_scales = stored["weight"], stored["weight_scale_inv"]

    codes, scales = unifops.fp8_quantize(weight, block=block, pow2=scale_format == "ue8m0")
    # It multiplies by a reciprocal where we divide. Unless that is a power of two, the scales are four roundings
    # apart, and a rare value that lies so near a tie may take the next code.
    exact = scale_format == "ue8m0"
    torch.testing.assert_close(scales, their_scales.float(), rtol=0 if exact else 4 * 2.0**-24, atol=0)
    steps = (codes.view(torch.uint8).int() - their_codes.view(torch.uint8).int()).abs()
    assert steps.max() <= 1
    assert steps.sum() <= (0 if exact else 3)

    restored = Fp8Dequantize(quantizer).convert(stored)["weight"]  # in bfloat16 if the scales are UE8M0
    assert torch.equal(unifops.fp8_dequantize(their_codes, their_scales, block=block, dtype=restored.dtype), restored)
    assert_close("fp8_linear", unifops.fp8_linear(x, their_codes, their_scales, block=block), x @ restored.float().T)


# flash-linear-attention


@pytest.mark.parametrize(("batch", "offsets"), [(3, None), (1, [0, 2, 2, 19])], ids=["batched", "packed"])
def test_fla_conv(batch, offsets):
    x, weight, history = torch.randn(batch, 19, 37), torch.randn(37, 4), torch.randn(3, 37, 4)
    options = {"activation": "silu", "cu_seqlens": offsets and torch.tensor(offsets)}
    out, state = unifops.causal_conv1d(x, weight, state=history[..., 1:].mT, **options)
    # Its only naive conv projects taps from each token. With zero matrices, the taps are the projection's bias.
    projection = torch.zeros(16, 37), torch.zeros(37 * 4, 16), weight.flatten()
    peer = fla("modules/dynamic_conv", "naive_dynamic_conv1d")
    expected, history = peer(x, None, *projection, initial_state=history, output_final_state=True, **options)
    assert_close("causal_conv1d", out, expected)
    assert torch.equal(state, history[..., 1:].mT)


@pytest.mark.parametrize("scale", [None, 0.7])
@pytest.mark.parametrize("form", ["recurrent", "chunk"])
@pytest.mark.parametrize(("rule", "key_heads"), [("gated_delta_rule", 4), ("kda", 2)])  # only its KDA groups heads
def test_fla_delta(rule, key_heads, form, scale):
    q, k, v, log_decay, beta, state = delta_inputs(128, key_heads, per_channel=rule == "kda")
    q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
    peer = fla(f"ops/{rule}", f"naive_{form}_{rule}")
    expected = peer(q, k, v, g=log_decay, beta=beta, scale=scale, initial_state=state, output_final_state=True)
    out, state = unifops.gated_delta(q, k, v, beta=beta, log_decay=log_decay, scale=scale, state=state)
    assert_close("gated_delta", out, expected[0])
    assert_close("gated_delta", state, expected[1])


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 5)])
def test_fla_attention(causal, window):
    q, k, v, sinks = torch.randn(2, 70, 4, 24), torch.randn(2, 70, 2, 24), torch.randn(2, 70, 2, 20), torch.randn(4)
    expected, _ = fla("ops/attn", "naive_parallel_attn")(q, k, v, causal=causal, window_size=window, sink_bias=sinks)
    assert_close("attention", unifops.attention(q, k, v, causal=causal, window=window, sinks=sinks), expected)


@pytest.mark.parametrize("window", [None, 5])
def test_fla_packed_attention(window):
    q, k, v = torch.randn(1, 40, 4, 24), torch.randn(1, 40, 2, 24), torch.randn(1, 40, 2, 20)
    offsets = torch.tensor([0, 3, 4, 40])
    last = offsets[1:] - 1  # it takes one query for each sequence
    out, _ = unifops.rope_attention(q, k, v, None, cu_seqlens=offsets, window=window)
    expected = fla("ops/attn", "naive_attn_decoding")(q[:, last], k, v, cu_seqlens=offsets, window_size=window)
    assert_close("rope_attention", out[:, last], expected)


# mlx-lm, which does not zero its output at padding


def zeroed(x, mask):
    return mx.where(mask.reshape(*mask.shape, *[1] * (x.ndim - 2)), x, 0)


def test_mlx_lm_conv():
    peer, state, theirs = kimi_linear.ShortConv1d(37, 4), None, None
    for lengths in mx.array([[9, 2, 0], [1, 9, 5]]):
        x, mask = mx.random.normal((3, 9, 37)), mx.arange(9) < lengths[:, None]
        out, state = unifops.causal_conv1d(x, peer.conv.weight[..., 0], state=state, activation="silu", lengths=lengths)
        expected, theirs = peer(x, theirs, mask, lengths)
        assert_close("causal_conv1d", out, zeroed(expected, mask))
        assert mx.array_equal(state, theirs)


@pytest.mark.parametrize("per_channel", [False, True], ids=["per_head", "per_channel"])
def test_mlx_lm_delta(per_channel):
    q, k, v, log_decay, beta, state = (mx.array(x.numpy()) for x in delta_inputs(70, 2, per_channel))
    decay, mask = mx.exp(log_decay), mx.random.uniform(shape=(2, 70)) < 0.8
    normalized = gated_delta.normalize_qk(q, k, inv_scale=24**-0.5, eps=1e-6)
    expected, theirs = gated_delta.gated_delta_ops(*normalized, v, decay, beta, state.swapaxes(2, 3), mask)
    out, state = unifops.gated_delta(q, k, v, beta=beta, decay=decay, state=state, qk_l2norm=True, mask=mask)
    assert_close("gated_delta", out, zeroed(expected, mask))
    assert_close("gated_delta", state, theirs.swapaxes(2, 3))


@pytest.mark.parametrize("rope_type", SCALINGS)
def test_mlx_lm_rope(rope_type):
    scaling, x = {"rope_type": rope_type, **SCALINGS[rope_type]}, mx.random.normal((2, 9, 3, 20))
    longest = 128 if rope_type == "longrope" else 32  # from which it derives longrope's factor
    for interleaved in [False] if rope_type == "longrope" else [False, True]:  # its longrope has only halves
        peer = rope_utils.initialize_rope(16, 500.0, interleaved, scaling, longest)
        # Past the trained length, because below it mlx-lm ignores short_factor, unlike transformers.
        out = unifops.apply_rope(x, unifops.Rope(16, 500.0, interleaved, scaling), mx.arange(40, 49))
        assert_close("apply_rope", out, peer(x.swapaxes(1, 2), offset=40).swapaxes(1, 2), position=49)


@pytest.mark.parametrize("window", [None, 5])
def test_mlx_lm_attention_prefill_then_decode(window):
    rope, rotate = unifops.Rope(16), rope_utils.initialize_rope(16, 10000.0, traditional=False)
    cache, theirs, sinks = None, BatchKVCache(left_padding=[0, 7]), mx.random.normal((4,))
    for time in (20, 1, 3):
        q, k, v = (mx.random.normal((2, heads, time, dim)) for heads, dim in ((4, 24), (2, 24), (2, 20)))
        mask = theirs.offset[:, None] + mx.arange(time) >= 0
        inputs = (x.swapaxes(1, 2) for x in (q, k, v))
        out, cache = unifops.rope_attention(*inputs, rope, cache=cache, mask=mask, window=window, sinks=sinks)

        visible = theirs.make_mask(time, window_size=window)
        q, k = rotate(q, offset=theirs.offset), rotate(k, offset=theirs.offset)
        k, v = theirs.update_and_fetch(k, v)
        expected = base.scaled_dot_product_attention(q, k, v, theirs, 24**-0.5, visible, sinks)
        assert_close("rope_attention", out, zeroed(expected.swapaxes(1, 2), mask), position=24)
        assert cache.lengths.tolist() == theirs.offset.tolist()
