"""`patch` on tiny random models of transformers' own classes."""

import copy
import gc
import io
import weakref
from functools import cache

import pytest
import torch
import transformers
from accelerate import disk_offload
from torch.testing import assert_close

import llama_decoder
import unifops
from unifops_torch.patching import tokenwise

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 16}
CONV = {"layer_types": ["conv", "full_attention"]}
KIMI = {"linear_head_dim": 8, "linear_num_heads": 2, "kv_lora_rank": 8, "num_key_value_heads": 4}
KIMI |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6, "mlp_layer_types": ["dense", "dense"]}
CONFIGS = {
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | SHARED,
    "kimi_linear": HYBRID | KIMI,
    "lfm2": CONV,
    "llama": {},
    "qwen3": {"head_dim": 16, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}
VARIANTS = {
    "qwen3_5_moe_text": DELTA | SHARED,
    "lfm2_moe": CONV | EXPERTS | {"num_dense_layers": 1, "conv_bias": True},
    "qwen3_moe": EXPERTS,
}
IDS = torch.randint(3, 97, (3, 12), generator=torch.Generator().manual_seed(0))
LENGTHS = [12, 7, 2]
RIGHT = (torch.arange(12) < torch.tensor(LENGTHS)[:, None]).long()
LEFT = RIGHT.flip(1)
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}

every_family = pytest.mark.parametrize("name", CONFIGS)


def build(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | (CONFIGS | VARIANTS)[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):
            parameter.data.uniform_(-5, -1)  # slow decays, so that the state matters
        elif parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@cache
def pair(name):
    """The stock model and a patched copy, which tests must not change."""
    return (stock := build(name)), unifops.patch(copy.deepcopy(stock))


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def ran(model, *args, **kwargs):
    with unifops.explain() as report:
        model(*args, **kwargs)
    return {(each.op, each.ran) for each in report.calls}


@pytest.mark.parametrize("name", CONFIGS | VARIANTS)
def test_logits_match_and_come_from_the_kernels(name):
    stock, patched = pair(name)
    assert_close(patched(IDS).logits, stock(IDS).logits, **CLOSE)
    ops = {"attention", "rms_norm"} | ({"apply_rope"} if name != "kimi_linear" else set())
    for layer in getattr(stock.config, "layer_types", ()):
        ops |= {"linear_attention": {"causal_conv1d", "gated_delta"}, "conv": {"causal_conv1d"}}.get(layer, set())
    assert ran(patched, IDS) == {(op, "cpu") for op in ops}
    assert not ran(stock, IDS)


@every_family
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
def test_generate_gives_the_same_tokens(name, options):
    stock, patched = (each.generate(IDS, attention_mask=LEFT, **GREEDY, **options) for each in pair(name))
    assert torch.equal(patched, stock)


@every_family
def test_assisted_decoding_rolls_back(name):
    stock, patched = pair(name)
    ids, options = IDS[:1, :4].repeat(1, 3), GREEDY | {"max_new_tokens": 12, "min_new_tokens": 0}
    assert torch.equal(patched.generate(ids, prompt_lookup_num_tokens=3, **options), stock.generate(ids, **options))


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("dropped", [0, 1, 3])
def test_a_cropped_cache_forgets(name, dropped):
    stock, patched = pair(name)
    past = patched(IDS[:, :2]).cache
    past.activate_past_recording(recurrent_states_to_keep=3)
    patched(IDS[:, 2:8], cache=past)
    past.crop(-dropped)
    assert_close(patched(IDS[:, 8 - dropped :], cache=past).logits, stock(IDS).logits[:, 8 - dropped :], **CLOSE)


@every_family
def test_a_cache_passes_between_patched_and_stock(name):
    stock, patched = pair(name)
    past = transformers.DynamicCache(config=stock.config)
    pieces = zip((patched, stock, patched, stock, patched), IDS.split([2, 1, 1, 4, 4], dim=1), strict=True)
    assert_close(torch.cat([model(ids, cache=past).logits for model, ids in pieces], 1), stock(IDS).logits, **CLOSE)


@every_family
@pytest.mark.parametrize(("static", "gradients"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("numbered", [False, True])
def test_right_padding_gives_solo_logits_and_decodes_onwards(name, static, gradients, numbered):
    stock, patched = pair(name)
    past = transformers.StaticCache(stock.config, 20) if static else transformers.DynamicCache(config=stock.config)
    mask, more = RIGHT, IDS[:, :4].flip(0)
    with torch.set_grad_enabled(gradients):
        first, later = patched(IDS, attention_mask=mask, cache=past).logits, []
        for ids in more.split([1, 2, 1], dim=1):
            mask = torch.cat((mask, torch.ones_like(ids)), dim=1)
            positions = mask.cumsum(1)[:, -ids.shape[1] :] - 1 if numbered else None
            later.append(patched(ids, attention_mask=mask, position_ids=positions, cache=past).logits)
    for row, length in enumerate(LENGTHS):
        solo = stock(torch.cat((IDS[row, :length], more[row]))[None]).logits[0]
        assert_close(torch.cat((first[row, :length], *(each[row] for each in later))), solo, **CLOSE)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_left_padding_fed_token_by_token_stays_out_of_the_state(name):
    (stock, patched), past = pair(name), None
    with torch.enable_grad():
        for end in range(1, 13):
            step = patched(IDS[:, end - 1 : end], attention_mask=LEFT[:, :end], cache=past)
            past = step.cache
    assert_close(step.logits[2, -1], stock(IDS[2:, -2:]).logits[0, -1], **CLOSE)


@every_family
def test_a_mask_may_be_as_long_as_a_static_cache(name):
    stock, patched = pair(name)
    mask, positions = torch.nn.functional.pad(RIGHT, (0, 8)), torch.arange(12)[None] % 4
    past = transformers.StaticCache(stock.config, 20)
    packed = patched(IDS, attention_mask=mask, position_ids=positions, cache=past).logits
    solo = stock(IDS.view(9, 4)).logits.view_as(packed)
    assert_close(packed[RIGHT == 1], solo[RIGHT == 1], **CLOSE)


def test_default_positions_skip_only_the_padding_that_follows_a_token():
    stock, patched = (each.model for each in pair("llama"))
    ids, mask = IDS[:2, :6], torch.tensor([[0, 0, 1, 1, 1, 1], [0, 1, 1, 0, 0, 1]])
    first, second = patched(ids, mask, None), patched(ids, mask, torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 2, 2, 2, 3]]))
    assert torch.equal(first[0], second[0])
    assert_close(first[0][1, mask[1] == 1], stock(ids[1:, mask[1] == 1])[0][0], **CLOSE)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear", "lfm2"])
def test_right_padding_leaves_the_solo_state(name):
    stock, patched = pair(name)
    layer = patched(IDS, attention_mask=RIGHT).cache.layers[0]
    for row, length in enumerate(LENGTHS):
        solo = stock(IDS[row : row + 1, :length]).cache.layers[0]
        assert_close(layer.conv_states[0][row], solo.conv_states[0][0], **CLOSE)
        if name != "lfm2":
            assert_close(layer.recurrent_states[0][row], solo.recurrent_states[0][0], **CLOSE)


@every_family
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"attention_mask": RIGHT}], ids=list)
@pytest.mark.parametrize("gradients", [False, True])
def test_packed_sequences_give_solo_logits(name, options, gradients):
    stock, patched = pair(name)
    rows = [[5, 1, 1, 5], [2, 5, 5], [12]]
    positions = torch.stack([torch.cat([torch.arange(count) for count in row]) for row in rows])
    with torch.set_grad_enabled(gradients):
        packed = patched(IDS, position_ids=positions, **options).logits
    solo = [
        torch.cat([stock(each[None]).logits[0] for each in ids.split(row)]) for ids, row in zip(IDS, rows, strict=True)
    ]
    real = options.get("attention_mask", torch.ones_like(IDS)).bool()
    assert_close(packed[real], torch.stack(solo)[real], **CLOSE)


def test_a_flattening_collator_gives_solo_logits():
    stock, patched = pair("qwen3_5_text")
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    rows = [ids[:length] for ids, length in zip(IDS, LENGTHS, strict=True)]
    packed = patched(**collate([{"input_ids": each.tolist()} for each in rows])).logits
    assert_close(packed, torch.cat([stock(each[None]).logits for each in rows], dim=1), **CLOSE)


def test_an_image_is_not_mistaken_for_packing():
    torch.manual_seed(0)
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": 2,
    }
    config = transformers.Qwen3_5Config(text_config=SIZES | DELTA, vision_config=vision, image_token_id=1)
    stock = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    patched, ids = unifops.patch(copy.deepcopy(stock)), torch.tensor([[1] * 6 + [5, 6, 7]])
    image = {
        "pixel_values": torch.randn(24, 24),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
        "mm_token_type_ids": (ids == 1).int(),
    }
    assert_close(patched(ids, **image).logits, stock(ids, **image).logits, **CLOSE)
    assert torch.equal(patched.generate(ids, **image, **GREEDY), stock.generate(ids, **image, **GREEDY))
    assert ("gated_delta", "cpu") in ran(patched, ids, **image)


@every_family
@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_has_the_same_gradients_and_dropout(name, checkpointing):
    gradients = []
    for model in (stock := build(name, attention_dropout=0.3)), unifops.patch(copy.deepcopy(stock)):
        if checkpointing:
            model.activation_checkpointing_enable()
        torch.manual_seed(1)
        with torch.enable_grad():
            model.train()(IDS, attention_mask=RIGHT, labels=IDS.where(RIGHT.bool(), -100)).loss.backward()
        gradients.append({key: each.grad for key, each in model.named_parameters()})
    assert_close(*gradients, **CLOSE)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_the_models_own_masks_and_options_hold(name):
    stock = build(name)
    patched = unifops.patch(copy.deepcopy(stock))
    scattered = (torch.rand(3, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    calls = [{"attention_mask": scattered}, {"attention_mask": torch.randn(3, 4, 12, 12)}, {"is_causal": False}]
    calls.append({"position_ids": torch.arange(12)[None] + 9 * (torch.arange(12) > 5), "use_cache": False})
    for options in calls:
        assert_close(patched(IDS, **options).logits, stock(IDS, **options).logits, **CLOSE)
    for model in stock, patched:
        model.set_attn_implementation("eager")
    assert_close(*(each(IDS, output_attentions=True).attentions for each in (patched, stock)), **CLOSE)


@every_family
@pytest.mark.parametrize("narrowing", ["autocast", "bfloat16", "float16"])
def test_16_bits_lose_no_more_than_they_do_in_the_stock_model(name, narrowing):
    def error(model):
        model = copy.deepcopy(model) if narrowing == "autocast" else copy.deepcopy(model).to(getattr(torch, narrowing))
        with torch.autocast("cpu", enabled=narrowing == "autocast"):
            first = model(IDS[:, :-1])
            logits = torch.cat((first.logits, model(IDS[:, -1:], cache=first.cache).logits), dim=1)
        return (logits - pair(name)[0](IDS).logits).abs().median()

    stock, patched = map(error, pair(name))
    assert patched < 1.5 * stock


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_narrow_linear_layers_take_our_kernel_where_torch_is_slow(monkeypatch, native, gradients):
    monkeypatch.setitem(tokenwise._MULTIPLIES, torch.bfloat16, native)
    layer = unifops.patch(build("llama", mlp_bias=True)).bfloat16().model.layers[0].mlp.up_proj
    for time in 1, 300:
        leaves = torch.randn(2, time, 32).bfloat16().requires_grad_(), layer.weight, layer.bias
        with torch.set_grad_enabled(gradients), unifops.explain() as report:
            outs = layer(leaves[0]), torch.nn.functional.linear(*(each.float() for each in leaves)).bfloat16()
        assert [each.ran for each in report.calls] == ["cpu"] * (not native or (time == 1 and not gradients))
        assert_close(*outs)
        if gradients:
            given = torch.randn_like(outs[0])
            assert_close(*(torch.autograd.grad(each, leaves, given) for each in outs))


def test_a_layer_on_its_own_takes_its_mask():
    stock, patched = (each.model.layers[0].linear_attn for each in pair("qwen3_5_text"))
    x = torch.randn(3, 12, 32)
    assert_close(patched(x, None, LEFT), stock(x, None, LEFT), **CLOSE)
    assert ("gated_delta", "cpu") in ran(patched, x)


def test_copies_and_files_stand_alone(tmp_path):
    stock, patched = pair("qwen3_5_text")
    expected = stock(IDS).logits
    torch.save(patched, file := io.BytesIO())
    for twin in copy.deepcopy(patched), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert ran(twin, IDS) == ran(patched, IDS)
        twin.model.layers[0].linear_attn.conv1d.weight.zero_()
        changed = twin(IDS).logits
        assert not torch.allclose(changed, expected, **CLOSE)
        assert_close(unifops.unpatch(twin)(IDS).logits, changed, **CLOSE)
    assert_close(patched(IDS).logits, expected, **CLOSE)
    for folder, model in ("stock", stock), ("patched", patched):
        copy.deepcopy(model).save_pretrained(tmp_path / folder)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "patched" / file.name).read_bytes() == file.read_bytes()


def test_patching_is_idempotent_and_reversible():
    def fingerprint():
        return [(type(each), set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]

    model, seen = build("qwen3_next"), []
    model.model.layers[0].linear_attn.out_proj.register_forward_hook(lambda *_: seen.append(None))
    before, expected = fingerprint(), model(IDS).logits
    assert unifops.patch(model) is model
    once = fingerprint()
    assert ran(unifops.patch(model), IDS)
    assert fingerprint() == once
    assert len(seen) == 2
    assert unifops.unpatch(unifops.unpatch(model)) is model
    assert fingerprint() == before
    assert torch.equal(model(IDS).logits, expected)


def test_a_dropped_model_is_freed_without_the_collector():
    layer = weakref.ref((model := unifops.patch(build("llama"))).model.layers[0].self_attn)
    gc.collect()
    del model
    assert layer() is None


def test_what_cannot_be_patched_is_refused_untouched():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"nothing to patch in Sequential.*Qwen3\.5"):
        unifops.patch(model)
    assert type(model[0]) is torch.nn.Linear
    with pytest.raises(TypeError, match="got str"):
        unifops.patch("Qwen/Qwen3.5-0.8B")


def test_a_compiled_model_keeps_the_kernels_and_the_padding_rule():
    _, patched = pair("qwen3_5_text")
    torch.compiler.reset()
    compiled, mask = (
        torch.compile(patched, backend="eager", fullgraph=True),
        torch.nn.functional.pad(RIGHT, (0, 1), value=1),
    )
    with unifops.explain() as report:
        step = compiled(IDS[:, :1], attention_mask=mask, cache=compiled(IDS, attention_mask=RIGHT).cache)
    assert {call.op for call in report.calls if call.ran == "cpu"} >= {"gated_delta", "attention", "linear"}
    for row, length in enumerate(LENGTHS):
        alone = patched(torch.cat((IDS[row, :length], IDS[row, :1]))[None])
        assert_close(step.logits[row, -1], alone.logits[0, -1], **CLOSE)

    packed = compiled(IDS[:1, :5], position_ids=torch.tensor([[0, 1, 0, 1, 2]]), use_cache=False)
    assert_close(packed.logits[:, 2:], patched(IDS[:1, 2:5]).logits, **CLOSE)


def test_a_patched_model_exports_with_a_mask_for_any_time():
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = pair("llama")[1]

        def forward(self, ids, mask):
            return self.model(ids, attention_mask=mask, use_cache=False).logits * mask[..., None]

    time = {1: torch.export.Dim("time", min=1, max=200)}
    exported = torch.export.export(Logits(), (IDS, RIGHT), dynamic_shapes=(time, time)).module()
    for inputs in (IDS[:, :1], RIGHT[:, :1]), (IDS[:, :9], LEFT[:, :9]):
        assert_close(exported(*inputs), Logits()(*inputs), **CLOSE)


def test_other_devices_keep_the_models_own_code():
    assert not ran(copy.deepcopy(pair("qwen3_5_text")[1]).to("meta"), IDS.to("meta"))


def test_offloaded_weights_are_fetched(tmp_path):
    stock, patched = pair("qwen3_5_text")
    model = unifops.patch(disk_offload(copy.deepcopy(stock), tmp_path, torch.device("cpu")))
    assert ran(model, IDS) == ran(patched, IDS)
    assert_close(model(IDS).logits, stock(IDS).logits, **CLOSE)
    assert not ran(unifops.unpatch(model), IDS)


def test_smollm2_generates_the_same_text():
    model, tokenizer = llama_decoder.load()
    prompts = tokenizer(llama_decoder.PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    expected = model.generate(**prompts, **GREEDY | {"max_new_tokens": 12})
    with unifops.explain() as report:
        assert torch.equal(unifops.patch(model).generate(**prompts, **GREEDY | {"max_new_tokens": 12}), expected)
    assert {each.ran for each in report.calls} == {"cpu"}
