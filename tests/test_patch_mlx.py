"""`patch` on tiny random models of mlx-lm's own classes."""

import copy

import mlx.core as mx
import pytest
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models import qwen3_5, qwen3_next

import unifops

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "rms_norm_eps": 1e-6}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "full_attention_interval": 2}
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
SIZES |= {"linear_conv_kernel_dim": 4, "rope_theta": 1e4, "partial_rotary_factor": 0.25, "max_position_embeddings": 99}
SIZES |= {"num_experts": 0, "num_experts_per_tok": 0, "decoder_sparse_step": 1, "mlp_only_layers": []}
SIZES |= {"shared_expert_intermediate_size": 0, "moe_intermediate_size": 0}
IDS = mx.random.randint(0, 97, (2, 9), key=mx.random.key(0))


@pytest.fixture(params=[qwen3_5, qwen3_next], ids=["qwen3_5", "qwen3_next"])
def pair(request):
    mx.random.seed(0)
    config = SIZES | {"model_type": "tiny", "tie_word_embeddings": request.param is qwen3_5}
    stock = request.param.Model(request.param.ModelArgs.from_dict(config))
    stock.layers[0].linear_attn.A_log = mx.random.uniform(-5, -1, (4,))  # slow decays, so that the state matters
    return stock, unifops.patch(copy.deepcopy(stock))


def close(one, other):
    return mx.allclose(one, other, atol=1e-4, rtol=1e-4)


def ran(model):
    with unifops.explain() as report:
        model(IDS)
    return {(each.op, each.ran) for each in report.calls}


def test_logits_match_and_a_cache_passes_between_patched_and_stock(pair):
    stock, patched = pair
    cache, pieces = (
        stock.make_cache(),
        zip((patched, stock, patched, patched), mx.split(IDS, [3, 4, 8], 1), strict=True),
    )
    assert close(mx.concatenate([model(ids, cache=cache) for model, ids in pieces], axis=1), stock(IDS))
    assert close(patched(IDS), stock(IDS))


def test_the_kernels_run_in_copies_too_until_unpatched(pair):
    stock, patched = pair
    twin = copy.deepcopy(unifops.patch(patched))
    assert not ran(unifops.unpatch(patched))
    assert [type(each) for each in patched.modules()] == [type(each) for each in stock.modules()]
    assert ran(twin) >= {(op, "cpu") for op in ("causal_conv1d", "gated_delta", "attention")}


@pytest.mark.parametrize("options", [{}, {"kv_bits": 8, "kv_group_size": 32, "quantized_kv_start": 0}], ids=list)
def test_generation_gives_the_same_tokens(pair, options):
    stock, patched = ([token for token, _ in generate_step(IDS[0], each, max_tokens=6, **options)] for each in pair)
    assert patched == stock


def test_a_padded_batch_gives_solo_tokens(pair):
    stock, patched = pair
    prompts = [IDS[0].tolist(), IDS[1, :3].tolist()]
    batch = BatchGenerator(patched, max_tokens=5)
    tokens = {key: [] for key in batch.insert(prompts)}
    while responses := batch.next_generated():
        for each in responses:
            tokens[each.uid].append(each.token)
    batch.close()
    solo = [[token for token, _ in generate_step(mx.array(each), stock, max_tokens=5)] for each in prompts]
    assert list(tokens.values()) == solo


def test_bfloat16_weights_take_our_linear_kernel(pair):
    exact = pair[0](IDS)
    for model in pair:
        model.set_dtype(mx.bfloat16)
    stock, patched = (mx.abs(each(IDS) - exact).mean() for each in pair)
    assert patched < 1.5 * stock
    assert ("linear", "cpu") in ran(pair[1])


def test_gradients_match(pair):
    def gradients(model):
        loss = nn.value_and_grad(model, lambda: nn.losses.cross_entropy(model(IDS[:, :-1]), IDS[:, 1:]).mean())
        return dict(tree_flatten(loss()[1]))

    stock, patched = map(gradients, pair)
    assert [key for key in stock if not close(patched[key], stock[key])] == []


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="nothing to patch"):
        unifops.patch(nn.Linear(2, 2))
