"""The oracle judges everything else, so here it is held to implementations that other people wrote."""

import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig, Qwen2VLTextConfig, Qwen3_5TextConfig
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.gptj import modeling_gptj
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.llama import modeling_llama
from transformers.models.qwen2_vl import modeling_qwen2_vl
from transformers.models.qwen3_5 import modeling_qwen3_5

from unifops_conformance import oracle
from unifops_conformance.cases.rope import MROPES, ROPES


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(size=shape)


def assert_close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=0, atol=tolerance)


def heads_first(x):
    return torch.tensor(x).transpose(1, 2)


def test_imports_nothing_that_it_judges():
    for path in Path(oracle.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert "unifops" not in ast.unparse(node), path
                assert getattr(node, "level", 0) <= 1, path


@pytest.mark.parametrize(("width", "dilation"), [(1, 1), (4, 1), (3, 2)])
def test_conv_agrees_with_torch(normal, width, dilation):
    x, weight, bias, state = normal(2, 7, 5), normal(5, width), normal(5), normal(2, (width - 1) * dilation, 5)
    out, next_state = oracle.causal_conv1d(x, weight, bias, state=state, activation="silu", dilation=dilation)
    history = np.concatenate([state, x], axis=1)
    expected = functional.conv1d(
        heads_first(history), torch.tensor(weight)[:, None], torch.tensor(bias), dilation=dilation, groups=5
    )
    assert_close(out, functional.silu(expected).transpose(1, 2))
    assert_close(next_state, history[:, 7:])


@pytest.mark.parametrize(
    ("peer", "key_heads", "gate_shape"),
    [
        (modeling_qwen3_5.torch_recurrent_gated_delta_rule, 2, (2, 70, 4)),
        (modeling_qwen3_5.torch_chunk_gated_delta_rule, 2, (2, 70, 4)),
        (modeling_kimi_linear.recurrent_kimi_delta_attention, 4, (2, 70, 4, 6)),
    ],
    ids=["recurrent", "chunked", "per_channel"],
)
def test_delta_agrees_with_transformers(normal, peer, key_heads, gate_shape):
    q, k, v, state = normal(2, 70, key_heads, 6), normal(2, 70, key_heads, 6), normal(2, 70, 4, 5), normal(2, 4, 6, 5)
    log_decay, beta = -np.abs(normal(*gate_shape)) / 4, np.tanh(normal(2, 70, 4)) ** 2
    expected = peer(
        *(torch.tensor(x).float() for x in (q, k, v, log_decay, beta)),
        initial_state=torch.tensor(state).float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    for gate in ({"log_decay": log_decay}, {"decay": np.exp(log_decay)}):
        out, next_state = oracle.gated_delta(q, k, v, beta=beta, state=state, qk_l2norm=True, **gate)
        assert_close(out, expected[0], 1e-5)
        assert_close(next_state, expected[1], 1e-5)


@pytest.mark.parametrize(
    ("padding", "x", "out"),
    [
        ({"lengths": [2, 0]}, [[1, 2, 9], [9, 9, 9]], [[1, 3, 0], [0, 0, 0]]),
        ({"mask": [[1, 0, 1], [0, 0, 0]]}, [[1, 9, 2], [9, 9, 9]], [[1, 0, 3], [0, 0, 0]]),
        ({"cu_seqlens": [0, 2, 2]}, [[1, 2, 9]], [[1, 3, 0]]),
    ],
)
def test_padding_is_deleted(padding, x, out):
    state = np.array([[0.0, 0.0], [5.0, 6.0]])[..., None]
    actual = oracle.causal_conv1d(np.array(x, float)[..., None], np.ones((1, 3)), state=state, **padding)
    assert actual[0][..., 0].tolist() == out
    assert actual[1][..., 0].tolist() == [[1, 2], [5, 6]]


def rotated_by_transformers(embedding, config_class, rope, x, positions):
    parameters = {"rope_type": "default", "rope_theta": rope.base, "partial_rotary_factor": 1.0, **(rope.scaling or {})}
    longest = parameters.pop("max_position_embeddings", 256)
    config = config_class(
        hidden_size=32, num_attention_heads=2, head_dim=16, max_position_embeddings=longest, rope_parameters=parameters
    )
    x = torch.tensor(x)
    cos, sin = (part[:, :, None] for part in embedding(config)(x, torch.tensor(positions)))
    if not rope.interleaved:
        return x * cos + modeling_llama.rotate_half(x) * sin
    cos, sin = (part[..., :8].repeat_interleave(2, dim=-1) for part in (cos, sin))
    return x * cos + modeling_gptj.rotate_every_two(x) * sin


@pytest.mark.parametrize("time", [20, 64, 65, 150])
@pytest.mark.parametrize("rope", ROPES.values(), ids=ROPES)
def test_rope_agrees_with_transformers(normal, rope, time):
    x = normal(1, time, 2, 16)
    expected = rotated_by_transformers(modeling_llama.LlamaRotaryEmbedding, LlamaConfig, rope, x, np.arange(time)[None])
    assert_close(oracle.apply_rope(x, rope), expected, 1e-4)  # its angles are float32


@pytest.mark.parametrize("rope", MROPES.values(), ids=MROPES)
def test_mrope_agrees_with_transformers(normal, rope):
    x, positions = normal(2, 9, 2, 16), np.random.default_rng(0).integers(150, size=(3, 2, 9))
    model = (modeling_qwen2_vl.Qwen2VLRotaryEmbedding, Qwen2VLTextConfig)
    if rope.scaling.get("mrope_interleaved"):
        model = (modeling_qwen3_5.Qwen3_5TextRotaryEmbedding, Qwen3_5TextConfig)
    assert_close(oracle.apply_rope(x, rope, positions), rotated_by_transformers(*model, rope, x, positions), 1e-4)


def test_table_and_partial_rotation_agree_with_transformers(normal):
    x, cos, sin = normal(2, 5, 3, 11), normal(2, 5, 4), normal(2, 5, 4)
    doubled = (torch.tensor(np.tile(part, 2)) for part in (cos, sin))
    expected, _ = modeling_qwen3_5.apply_rotary_pos_emb(torch.tensor(x), torch.tensor(x), *doubled, unsqueeze_dim=2)
    assert_close(oracle.apply_rope(x, oracle.RopeTable(cos, sin)), expected)


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"causal": False}, torch.ones(5, 8)),
        ({}, torch.ones(5, 8).tril(3)),
        ({"window": 2}, torch.ones(5, 8).tril(3).triu(2)),
    ],
)
def test_attention_agrees_with_sdpa(normal, options, visible):
    q, k, v, bias = normal(2, 5, 4, 6), normal(2, 8, 2, 6), normal(2, 8, 2, 3), normal(2, 1, 5, 8)
    for attn_mask, additive in ((None, 0 * bias), (bias, bias), (bias > 0, np.where(bias > 0, 0, -np.inf))):
        expected = functional.scaled_dot_product_attention(
            *map(heads_first, (q, k, v)), torch.tensor(additive) + visible.log(), enable_gqa=True
        )
        assert_close(oracle.attention(q, k, v, attn_mask=attn_mask, **options), expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("peer", "options"),
    [(modeling_gemma2, {"softcap": 1.5}), (modeling_gpt_oss, {"sinks": np.array([-1.0, 0.0, 1.0, 3.0])})],
    ids=["softcap", "sinks"],
)
def test_scoring_agrees_with_transformers(normal, peer, options):
    q, k, v, bias = normal(2, 5, 4, 6), normal(2, 8, 2, 6), normal(2, 8, 2, 3), normal(2, 1, 5, 8)
    layer = torch.nn.Module()
    layer.num_key_value_groups, layer.sinks = 2, torch.tensor(options.get("sinks", 0))
    expected, _ = peer.eager_attention_forward(
        layer, *map(heads_first, (q, k, v)), torch.tensor(bias), scaling=0.7, softcap=options.get("softcap")
    )
    assert_close(oracle.attention(q, k, v, attn_mask=bias, causal=False, scale=0.7, **options), expected, 1e-6)


def test_cached_attention_is_rope_then_attention(normal):
    q, k, v, rope = normal(2, 9, 4, 6), normal(2, 9, 2, 6), normal(2, 9, 2, 3), oracle.Rope(4)
    cache = oracle.append_to_cache(k[:, :6], v[:, :6], rope)
    cache = oracle.append_to_cache(k[:, 6:], v[:, 6:], rope, cache=cache)
    whole = oracle.attention(oracle.apply_rope(q, rope), oracle.apply_rope(k, rope), v)
    assert_close(oracle.attend_to_cache(q[:, 6:], rope, cache), whole[:, 6:])


@pytest.mark.parametrize("spec", oracle.FORMATS.values(), ids=oracle.FORMATS)
def test_fp8_bytes_agree_with_ml_dtypes(spec):
    np.testing.assert_array_equal(spec.values, np.arange(256, dtype=np.uint8).view(spec.dtype).astype(np.float32))
    assert spec.largest == ml_dtypes.finfo(spec.dtype).max
    # The float16 values include every code and every tie; their float32 neighbours fall just either side.
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x[np.isfinite(x)].astype(np.float32)
    x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf)])
    expected = x.clip(-spec.largest, spec.largest).astype(spec.dtype)
    np.testing.assert_array_equal(spec.encode(x), expected.view(np.uint8))


@pytest.mark.parametrize("pow2", [False, True])
def test_fp8_blocks_agree_with_torch(normal, pow2):
    x = normal(2, 7, 11).astype(np.float32)
    codes, scales = oracle.fp8_quantize(x, block=(3, 4), pow2=pow2)
    expected = functional.max_pool2d(torch.tensor(x).abs(), (3, 4), ceil_mode=True) / 448
    if pow2:
        expected = expected.log2().ceil().exp2()
    spread = expected.repeat_interleave(3, 1).repeat_interleave(4, 2)[:, :7, :11]
    rounded = (torch.tensor(x) / spread).to(torch.float8_e4m3fn).float() * spread
    assert_close(scales, expected, 0)
    assert_close(oracle.fp8_fake_quantize(x, block=(3, 4), pow2=pow2), rounded, 0)
    inputs, bias = normal(3, 11), normal(7)
    linear = functional.linear(torch.tensor(inputs), rounded[0].double(), torch.tensor(bias))
    assert_close(oracle.fp8_linear(inputs, codes[0], scales[0], bias, block=(3, 4)), linear)


def test_ue8m0_agrees_with_ml_dtypes():
    fields = np.arange(256, dtype=np.uint8)
    scales = fields.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(oracle.unpack_ue8m0(fields.view("<i4"), 256), scales)
    assert oracle.pack_ue8m0(scales[1:255]).astype("<i4").view(np.uint8).tolist() == [*range(1, 255), 0, 0]
