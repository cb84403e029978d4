import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from checkpoints import IDS, build, config_in, convert, logits, narrow, quantize, tensors_in, write_model
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import cached_file

import llama_decoder
import unifops
from unifops_torch import from_pretrained
from unifops_torch.fp8_layers import FP8Experts, FP8Linear

pytestmark = pytest.mark.filterwarnings("error:from_pretrained")

DENSE, MOE = ["llama", "qwen3", "qwen3_5"], ["qwen3_moe", "qwen3_next", "qwen3_5_moe", "deepseek_v3", "mixtral"]
WIDE_MOE = ["gpt_oss", "granitemoe"]
WIDE = "embed", "lm_head", "visual", ".gate.", "router", "expert_gate", "in_proj_a", "in_proj_b", "conv1d"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)  # rounding to FP8 moves them by over 1e-2


def round_weights(model, wide=WIDE, **options):
    """Round a model's weights as a conversion should, and return the modules that hold them."""
    names = [name for name, each in model.named_parameters() if each.ndim > 1 and not any(map(name.count, wide))]
    for name in names:
        model.get_parameter(name).data = quantize(model.get_parameter(name).data, **options)[2]
    return {name.rpartition(".")[0] for name in names}


def fp8_modules(model):
    paths = {path for path, module in model.named_modules() if isinstance(module, FP8Linear | FP8Experts)}
    return {path for path in paths if ".experts." not in path}


def modules_that_a_gpu_takes_for_fp8(model, folder):
    quantizer = AutoHfQuantizer.from_config(config_in(folder)["quantization_config"], pre_quantized=True)
    with torch.device("meta"):
        quantizer.preprocess_model(skeleton := type(model)(copy.deepcopy(model.config)))
    return {name.rpartition(".")[0] for name, _ in skeleton.named_parameters() if name.endswith("scale_inv")}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    build("mixtral").save_pretrained(folder / "wide")
    return narrow(folder / "wide", folder / "fp8")


@pytest.mark.parametrize(
    ("model_type", "fused"), [*((each, False) for each in (*DENSE, *MOE, *WIDE_MOE)), *((each, True) for each in MOE)]
)
def test_a_converted_model_is_right_in_both_loaders(model_type, fused, tmp_path):
    model = build(model_type)
    model.save_pretrained(tmp_path / "wide", save_original_format=not fused, max_shard_size="1GB" if fused else "50KB")
    folder = narrow(tmp_path / "wide", tmp_path / "fp8")
    exact = logits(model)
    rounded = round_weights(model, (*WIDE, "experts") if model_type in WIDE_MOE else WIDE)
    expected = logits(model)
    assert (expected - exact).abs().max() > 1e-2

    theirs, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(logits(theirs), expected)
    assert modules_that_a_gpu_takes_for_fp8(model, folder) == rounded

    ours, report = from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert type(ours) is type(model)
    assert fp8_modules(ours) == rounded
    assert_close(logits(ours), expected)
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(ours.generate(IDS, **settings), model.generate(IDS, **settings))


@pytest.mark.parametrize(("option", "wide"), [("--pow2", ()), ("--keep=layers.0.*.experts.3", ("0.mlp.experts",))])
def test_options_survive_both_loaders(option, wide, tmp_path):
    (model := build("mixtral")).save_pretrained(tmp_path / "wide")
    folder = narrow(tmp_path / "wide", tmp_path / "fp8", option)
    rounded = round_weights(model, (*WIDE, *wide), pow2=option == "--pow2")
    assert_close(logits(type(model).from_pretrained(folder)), logits(model))
    assert_close(logits(ours := from_pretrained(folder)), logits(model))
    assert fp8_modules(ours) == rounded == modules_that_a_gpu_takes_for_fp8(model, folder)


def test_gpt2_s_transposed_layers_are_not_converted(tmp_path, capsys):
    build("gpt2").save_pretrained(tmp_path / "wide")
    assert convert(tmp_path / "wide", tmp_path / "fp8", "--to=fp8", "--block=16") == 2
    assert "no tensor has a name that unifops knows" in capsys.readouterr().err


def foreign_checkpoint(model, folder, names, block, **saving):
    """Save `model` with some weights in FP8, and return a wide model of the same values."""
    model.save_pretrained(folder / "wide", **saving)
    wide, narrowed, scales = tensors_in(folder / "wide"), {}, {}
    for name in [name for name, each in wide.items() if each.ndim > 1 and any(map(name.count, names))]:
        sizes = (size or whole for size, whole in zip(block, wide[name].shape[-2:], strict=True))
        narrowed[name], grid, wide[name] = quantize(wide[name], *sizes)
        scales[f"{name}_scale_inv"] = grid.squeeze() if None in block else grid
    config = config_in(folder / "wide")
    settings = {"quant_method": "fp8", "weight_block_size": None if None in block else block}
    write_model(folder / "fp8", config | {"quantization_config": settings}, wide | narrowed, scales)
    return type(model).from_pretrained(write_model(folder / "rounded", config, wide))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("block", [(20, 28), (1, None), (None, None)], ids=["short_edges", "rows", "tensors"])
def test_other_people_s_blocks_stay_fp8(block, fused, tmp_path):
    expected = foreign_checkpoint(build("qwen3_moe"), tmp_path, ["_proj"], block, save_original_format=not fused)
    model = from_pretrained(tmp_path / "fp8")
    assert_close(logits(model), logits(expected))
    assert not [name for name, _ in model.named_parameters() if "_proj" in name]
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize(
    ("model_type", "names"),
    [("gpt2", ["c_"]), ("gpt_oss", ["up_proj"]), ("llama", ["embed", "q_proj"]), ("mixtral", ["experts.3."])],
)
def test_fp8_weights_that_we_cannot_run_are_widened(model_type, names, tmp_path):
    expected = foreign_checkpoint(build(model_type), tmp_path, names, (20, 28))
    with pytest.warns(UserWarning, match="were widened"):
        assert_close(logits(from_pretrained(tmp_path / "fp8")), logits(expected))


def test_the_text_model_of_a_multimodal_one(tmp_path):
    expected = foreign_checkpoint(build("qwen3_5"), tmp_path, ["mlp."], (20, 28))
    model = from_pretrained(tmp_path / "fp8", auto_class=transformers.AutoModelForCausalLM)
    assert type(model) is transformers.Qwen3_5ForCausalLM
    assert_close(logits(model), logits(expected))


def test_casts_and_copies_leave_codes_and_scales_alone(moe):
    model = from_pretrained(moe)
    stored = {name: each.clone() for name, each in model.named_buffers() if "weight" in name}
    twin = copy.deepcopy(model)
    assert torch.equal(logits(twin), logits(model))
    for cast, dtype in [(lambda: twin.to(torch.bfloat16), torch.bfloat16), (twin.half, torch.half), (twin.float, None)]:
        assert logits(cast()).dtype == (dtype or torch.float32)
        for name, each in stored.items():
            assert twin.get_buffer(name).dtype == each.dtype
            assert torch.equal(twin.get_buffer(name).view(torch.uint8), each.view(torch.uint8))
    assert all(each.is_meta for each in twin.to("meta", torch.bfloat16).buffers())


def test_a_saved_model_is_the_checkpoint_again(moe, tmp_path):
    (model := from_pretrained(moe)).save_pretrained(tmp_path)
    saved, original = tensors_in(tmp_path), tensors_in(moe)
    assert saved.keys() == original.keys()
    assert all(torch.equal(saved[name].view(torch.uint8), each.view(torch.uint8)) for name, each in original.items())
    assert_close(logits(theirs := type(model).from_pretrained(tmp_path)), logits(model))
    assert modules_that_a_gpu_takes_for_fp8(theirs, tmp_path) == fp8_modules(model)


def test_gradients_reach_the_wide_weights(moe):
    ours, theirs = from_pretrained(moe), transformers.AutoModelForCausalLM.from_pretrained(moe)
    for model in (ours, theirs):
        model(IDS, labels=IDS).loss.backward()
    for name, parameter in ours.named_parameters():
        assert_close(parameter.grad, theirs.get_parameter(name).grad)


def test_the_usual_options(moe):
    model = from_pretrained(moe, dtype="bfloat16", attn_implementation="eager", device_map="auto", use_cache=False)
    assert (logits(model).dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert (model.config.use_cache, model.training, model.name_or_path) == (False, False, str(moe))
    assert from_pretrained(moe.parent, subfolder=moe.name, torch_dtype=torch.half).dtype == torch.half


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "balanced"}, "must be one device"),
        ({"dtype": torch.float8_e4m3fn}, "dtype is that of the activations"),
        ({"quantization_config": {}}, "quantization_config is not supported"),
        ({"dtpye": "float32"}, "dtpye"),
        ({"subfolder": "../wide"}, "has no FP8 weights"),
        ({"subfolder": "absent"}, "is not a folder"),
    ],
)
def test_refusals(moe, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_pretrained(moe, **options)


def test_a_revision_in_the_hub_s_cache_with_its_own_code(tmp_path, python):
    build("llama").save_pretrained(tmp_path / "wide", max_shard_size="30KB")
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = narrow(tmp_path / "wide", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    (snapshot / "generation_config.json").write_text('{"max_new_tokens": 7}')
    (snapshot / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    (snapshot / "config.json").write_text(
        json.dumps(config_in(snapshot) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}})
    )
    source = f"""
        import sys
        import unifops_torch
        assert "transformers" not in sys.modules
        hub = dict(revision="v1", cache_dir={str(tmp_path)!r}, local_files_only=True)
        for trust in (None, True):
            model = unifops_torch.from_pretrained("someone/tiny", trust_remote_code=trust, **hub)
            print(type(model).__name__, model.generation_config.max_new_tokens, model.name_or_path)
    """
    printed = python(source, HF_MODULES_CACHE=tmp_path / "modules", HF_HUB_OFFLINE=1)
    assert printed.splitlines() == ["LlamaForCausalLM 7 someone/tiny", "Own 7 someone/tiny"]


def test_loading_allocates_nothing_for_fp8_weights(tmp_path):
    build("mixtral", hidden_size=128, intermediate_size=128).save_pretrained(tmp_path / "wide")
    folder = narrow(tmp_path / "wide", tmp_path / "fp8")
    with torch.profiler.profile(profile_memory=True) as profile:
        from_pretrained(folder, dtype=torch.bfloat16)
    made = [each.self_cpu_memory_usage for each in profile.events() if each.name.startswith("aten::")]
    assert 0 < sum(size for size in made if size > 0) < (folder / "model.safetensors").stat().st_size / 4


def test_smollm2_keeps_its_loss(tmp_path, capsys):
    wide, tokenizer = llama_decoder.load()
    snapshot = Path(cached_file(llama_decoder.MODEL, "config.json")).parent
    assert convert(snapshot, tmp_path / "fp8", "--to=fp8") == 2
    assert "--block 64 fits" in capsys.readouterr().err
    assert convert(snapshot, tmp_path / "fp8", "--to=fp8", "--block=64") == 0
    assert not any(path.is_symlink() for path in (tmp_path / "fp8").iterdir())

    text = (
        "The lighthouse stood on a rock at the mouth of the harbour. Every evening the keeper climbed its stairs, "
        "cleaned the lens and lit the lamp, and every morning he wrote down which ships had passed in the night. "
        "In winter no boat could reach him for weeks, so he kept a store of flour, "
        "oil and dried fish in the cellar, and read the same few books again and again."
    )
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "fp8")(text, return_tensors="pt").input_ids
    assert ids.tolist() == [tokenizer(text).input_ids]
    model = from_pretrained(tmp_path / "fp8")
    with torch.no_grad(), unifops.explain() as report:
        assert abs(model(ids, labels=ids).loss - wide(ids, labels=ids).loss) < 0.1
    assert [(each.op, each.ran) for each in report.calls] == [("fp8_linear", "cpu")] * 210
