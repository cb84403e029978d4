import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from checkpoints import config_in, convert, narrow, quantize, tensors_in, write_model

from unifops.checkpoints import jobs, selection
from unifops.checkpoints.shards import Stored

FIXTURE = Path(__file__).parent / "data" / "fp8_checkpoint"
INDEX = "model.safetensors.index.json"
UP, DOWN = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.down_proj.weight"
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}


def weight(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def same(actual, expected):
    as_bytes = (each.reshape(-1).view(torch.uint8) for each in (actual, expected))
    return (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and torch.equal(*as_bytes)


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.fixture
def wide(tmp_path):
    shards = {UP: weight(48, 32), "model.norm.weight": weight(32)}, {DOWN: weight(32, 48)}
    return write_model(tmp_path / "wide", {"model_type": "llama", "dtype": "bfloat16"}, *shards)


@pytest.fixture
def refused(tmp_path, capsys):
    """Runs a conversion that must change no file, and returns its message."""

    def run(source, to="fp8", *options, target=tmp_path / "out"):
        before = contents(tmp_path)
        assert convert(source, target, f"--to={to}", *(options or ["--block=16"] * (to == "fp8"))) == 2
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_there_and_back_by_strips(dtype, pow2, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "_STRIP", 1100)
    others = {"embed.weight": weight(80, 32), "odd": weight(3), "step": torch.tensor(7), "empty": torch.ones(0, 16)}
    original = weight(80, 32, dtype=dtype)
    source = write_model(tmp_path / "wide", {"torch_dtype": "float32", "note": "é"}, {UP: original, **others})
    codes, scales, values = quantize(original, pow2=pow2)

    folder = narrow(source, tmp_path / "fp8", *["--pow2"] * pow2)
    expected = {UP: codes, f"{UP}_scale_inv": scales, **others}
    assert tensors_in(folder).keys() == expected.keys()
    assert all(same(each, expected[name]) for name, each in tensors_in(folder).items())
    assert config_in(folder)["quantization_config"].get("scale_fmt") == ("ue8m0" if pow2 else None)
    error = (values - original).norm() / original.float().norm()
    assert f"worst error: {error:.2%} (relative RMS) in {UP}" in capsys.readouterr().out

    assert convert(folder, tmp_path / "back", "--to=bf16") == 0
    expected = {UP: values.bfloat16(), **others}
    assert tensors_in(tmp_path / "back").keys() == expected.keys()
    assert all(same(each, expected[name]) for name, each in tensors_in(tmp_path / "back").items())
    assert config_in(tmp_path / "back") == {"torch_dtype": "bfloat16", "note": "é"}


def test_what_stays_wide_is_listed(tmp_path, capsys):
    names = [
        *("model.embed_tokens", "lm_head", "model.layers.0.mlp.gate", "model.layers.0.mlp.router.fc1"),
        *("model.layers.0.unheard_of", "model.visual.blocks.0.mlp.up_proj", "mtp.layers.0.mlp.up_proj"),
        *("model.layers.1.mlp.up_proj", "model.layers.0.attn.c_proj", "model.layers.0.attn.q_proj"),
    ]
    tensors = {f"{name}.weight": weight(16, 16) for name in names} | {UP: weight(16, 16), DOWN: weight(16, 24)}
    source = write_model(tmp_path / "wide", {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}, tensors)
    folder = narrow(source, tmp_path / "fp8", "--keep", "q_*")
    assert [name for name, each in tensors_in(folder).items() if each.dtype == torch.float8_e4m3fn] == [UP]
    assert {*config_in(folder)["quantization_config"]["modules_to_not_convert"]} == {*names, DOWN[: -len(".weight")]}
    printed = capsys.readouterr().out
    assert f"(the block does not divide them):\n  {DOWN}\n" in printed
    assert all(f"  {name}.weight\n" in printed for name in names)


def test_experts_are_split_only_into_names_that_transformers_stacks():
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    for model_type, names in selection._EXPERT_NAMES.items():
        transforms = get_checkpoint_conversion_mapping(model_type)
        stacked = [pattern for each in transforms for pattern in each.source_patterns if "experts.*." in pattern]
        assert tuple(pattern.split(".")[-2] for pattern in stacked) == names


def e8m0(scales):
    return (scales.log2() + 127).to(torch.uint8)


def compressed(block):
    groups = {"group_0": {"weights": {"block_structure": block}}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "block", "suffix", "store"),
    [
        ({"quant_method": "fp8"}, (128, 128), "weight_scale_inv", torch.clone),
        ({"quant_method": "fp8"}, (128, 128), "weight_scale_inv", torch.Tensor.bfloat16),
        ({"quant_method": "fp8"}, (128, 128), "scale", lambda scales: e8m0(scales).view(torch.float8_e8m0fnu)),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, (1, 32), "weight_scale_inv", e8m0),
        ({"quant_method": "fp8", "weight_block_size": None}, (320, 192), "qscale_weight", torch.squeeze),
        ({"quant_method": "fp8"}, (320, 192), "weight_scale", torch.flatten),
        ({"quant_method": "fbgemm_fp8"}, (1, 192), "weight_scale", torch.flatten),
        (compressed(None), (1, 192), "weight_scale", torch.clone),
        (compressed([64, 128]), (64, 128), "weight_scale", torch.clone),
    ],
)
def test_other_people_s_scales_in_a_shard_of_their_own(settings, block, suffix, store, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_STRIP", 1000)
    codes, scales, values = quantize(weight(320, 192) * torch.rand(320, 1) * torch.logspace(0, 3, 192), *block, True)
    apart = {UP.replace("weight", suffix): store(scales), UP.replace("weight", "input_scale"): torch.ones(())}
    source = write_model(tmp_path / "fp8", {"text_config": {"quantization_config": settings}}, {UP: codes}, apart)
    assert convert(source, out := tmp_path / "out", "--to=bf16") == 0
    assert [*tensors_in(out)] == [UP]
    assert same(tensors_in(out)[UP], values.bfloat16())
    assert config_in(out) == {"text_config": {}}
    index = {"metadata": {"total_size": 320 * 192 * 2}, "weight_map": {UP: "part-0.safetensors"}}
    assert json.loads((out / INDEX).read_text()) == index


def test_fused_experts_in_e5m2(tmp_path):
    codes, scales = weight(3, 20, 16, dtype=torch.float8_e5m2), torch.rand(3, 2, 1)
    source = write_model(tmp_path / "fp8", FP8, {"experts.down_proj": codes, "experts.down_proj_scale_inv": scales})
    assert convert(source, tmp_path / "out", "--to=bf16") == 0
    expected = codes.float() * scales.repeat_interleave(16, 1)[:, :20]
    assert same(tensors_in(tmp_path / "out")["experts.down_proj"], expected.bfloat16())


def test_a_checkpoint_that_an_earlier_version_wrote(tmp_path):
    from unifops_torch import from_pretrained

    assert convert(FIXTURE, tmp_path / "out", "--to=bf16") == 0
    ramp = torch.linspace(-1, 2, 16 * 16).reshape(16, 16)  # what each of its linear layers was made from
    torch.testing.assert_close(tensors_in(tmp_path / "out")[UP].float(), ramp, atol=1e-4, rtol=0.07)
    layer = from_pretrained(FIXTURE, dtype=torch.float32).get_submodule(UP.removesuffix(".weight"))
    torch.testing.assert_close(layer(torch.eye(16)).T, ramp, atol=1e-4, rtol=0.07)


def test_other_files_come_along(wide, tmp_path, capsys):
    for name in ("tokenizer.json", "nested/notes.txt", "pytorch_model.bin", ".git/config", "../elsewhere.txt"):
        (wide / name).parent.mkdir(exist_ok=True)
        (wide / name).write_text(name)
    for name, target in {"inside": "tokenizer.json", "outside": "../elsewhere.txt", "loop": "."}.items():
        (wide / name).symlink_to(target)
    for name in ("config.json", INDEX):
        (wide / name).write_bytes(b"\xef\xbb\xbf" + (wide / name).read_bytes().replace(b",", b",\r\n"))
    before = contents(wide)
    (tmp_path / "empty").mkdir()
    out = narrow(wide, tmp_path / "empty")
    assert contents(wide) == before
    assert [(out / name).read_text() for name in ("inside", "nested/notes.txt")] == [
        "tokenizer.json",
        "nested/notes.txt",
    ]
    assert {path.name for path in out.iterdir() if path.is_symlink()} == {"outside", "loop"}
    assert (out / "outside").read_text() == "../elsewhere.txt"
    assert not (out / "pytorch_model.bin").exists()
    assert "not copied: .git, pytorch_model.bin" in capsys.readouterr().out


def test_weights_that_are_no_copy_of_the_models_come_along(wide, tmp_path):
    for name in ("model_head.safetensors", "model.fp16.safetensors", "consolidated.00.pth"):
        (wide / name).write_text(name)
    out = narrow(wide, tmp_path / "out")
    assert (out / "model_head.safetensors").read_text() == "model_head.safetensors"
    assert not [*out.glob("*.fp16.*"), *out.glob("*.pth")]


def test_memory_does_not_grow_with_a_tensor(wide, tmp_path, monkeypatch):
    convert(narrow(wide, tmp_path / "warm"), tmp_path / "warmer", "--to=bf16")
    monkeypatch.setattr(jobs, "_STRIP", 1 << 14)
    source = write_model(tmp_path / "large", {}, {UP: weight(4096, 1024), "embed": weight(4096, 1024)})
    tracemalloc.start()
    assert convert(narrow(source, tmp_path / "fp8"), tmp_path / "back", "--to=bf16") == 0
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 << 20  # of 8 MiB for either tensor


# Refusals.


def test_the_source_and_existing_files_are_safe(wide, refused, tmp_path):
    (tmp_path / "link").symlink_to(wide)
    for target in (wide, wide / "fp8", tmp_path / "link", tmp_path / "link" / "a" / "b"):
        assert "is within the source" in refused(wide, target=target)
    (tmp_path / "file").touch()
    for target in (tmp_path, tmp_path / "file"):
        assert "already exists" in refused(wide, target=target)
    assert "cannot be written" in refused(wide, target=tmp_path / "file" / "out")


def test_the_wrong_direction_or_options(wide, refused, tmp_path):
    assert "has no FP8 weights" in refused(wide, "bf16")
    assert f"part-0.safetensors: {UP} is already FP8" in refused(narrow(wide, tmp_path / "fp8"))
    assert "--block 16 fits" in refused(wide, "fp8", "--pow2")
    assert "no tensor that --keep up matches" in refused(wide, "fp8", "--keep=up")
    assert "no tensor outside --keep" in refused(wide, "fp8", "--keep=mlp")
    assert "is not a folder" in refused(wide / "config.json")
    for options in (["--to=fp8", "--block=0"], ["--to=bf16", "--block=64"]):
        with pytest.raises(SystemExit):
            convert(wide, tmp_path / "out", *options)


def index_of(**places):
    return lambda _: json.dumps({"weight_map": places}).encode()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("part-1.safetensors", lambda data: data[:-1], f"bytes, within {DOWN}"),
        ("part-1.safetensors", lambda data: data[:20], "part-1.safetensors: is truncated or not in safetensors"),
        ("part-1.safetensors", lambda _: b"version https://git-lfs", "not in safetensors format"),
        ("part-1.safetensors", None, "part-1.safetensors: no such file"),
        ("config.json", None, "config.json: no such file"),
        ("config.json", lambda data: data[:-1], "config.json: is truncated or not JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("config.json", lambda _: b'{"quantization_config": {"quant_method": "awq"}}', "already quantized"),
        (INDEX, None, "has neither model.safetensors nor"),
        (INDEX, index_of(), "has no weight_map"),
        (INDEX, index_of(lost="part-0.safetensors"), "part-0.safetensors: lost is missing"),
        (INDEX, index_of(x="../wide/part-0.safetensors"), "not a .safetensors file beside the index"),
        (INDEX, index_of(x="config.json"), "not a .safetensors file beside the index"),
    ],
)
def test_a_damaged_folder(wide, refused, file, damage, message):
    (wide / file).write_bytes(damage((wide / file).read_bytes())) if damage else (wide / file).unlink()
    assert message in refused(wide)


CODES, SCALES, _ = quantize(weight(32, 48))


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({}, {f"{UP}_scale_inv": None}, f"model.safetensors: {UP} is FP8, but its scales {UP}_scale_inv are missing"),
        ({}, {f"{UP}_scale_inv": SCALES.T.contiguous()}, f"{UP}_scale_inv must be (2, 3)"),
        ({}, {f"{UP}_scale_inv": SCALES.long()}, "must be floats or E8M0 bytes"),
        ({}, {f"{UP}_scale_inv": SCALES * torch.nan}, "hold NaN or infinite values"),
        ({}, {f"{DOWN}_scale_inv": SCALES.clone()}, "is not the scale of any FP8 weight"),
        ({}, {UP: CODES.view(torch.int8)}, "is int8 and not FP8"),
        ({}, {UP: CODES.view(torch.float8_e4m3fnuz)}, "F8_E4M3FNUZ, which unifops cannot read"),
        ({"quant_method": "gptq"}, {}, "has the quant_method 'gptq'"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, {}, "only as float-quantized"),
        ({"weight_block_size": [0, 16]}, {}, "two positive integers"),
    ],
)
def test_scales_that_cannot_be_trusted(settings, changes, message, refused, tmp_path):
    tensors = {UP: CODES, f"{UP}_scale_inv": SCALES} | changes
    config = {"quantization_config": FP8["quantization_config"] | settings}
    source = write_model(tmp_path / "fp8", config, {name: each for name, each in tensors.items() if each is not None})
    assert message in refused(source, "bf16")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite(value, refused, tmp_path):
    (spoilt := weight(16, 16))[3, 4] = value
    source = write_model(tmp_path / "wide", {}, {UP: spoilt, DOWN: torch.zeros(16, 16)})
    assert f"{UP} holds NaN or infinite values" in refused(source)
    assert same(tensors_in(narrow(source, tmp_path / "out", f"--keep={UP}"))[UP], spoilt)


def test_a_tensor_in_two_shards(refused, tmp_path):
    source = write_model(tmp_path / "wide", {}, {UP: weight(16, 16), DOWN: weight(16, 16)}, {UP: weight(16, 16)})
    assert f"part-1.safetensors: {UP} is also in part-0.safetensors" in refused(source)


def test_a_full_disk_leaves_nothing(wide, refused, monkeypatch):
    def write(place, values, original=Stored.write):
        if place.name == DOWN:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(place, values)

    monkeypatch.setattr(Stored, "write", write)
    assert "out: cannot be written: No space left on device" in refused(wide)


@pytest.mark.parametrize(("number", "drafts"), [(signal.SIGTERM, 0), (signal.SIGKILL, 1)])
def test_a_kill_leaves_no_target_and_no_framework_is_needed(wide, number, drafts, tmp_path):
    program = f"""if True:
        import os, sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "jax", "mlx", "paddle"]))
        from unifops.checkpoints import conversion
        from unifops.cli import main
        conversion.flush = lambda shard: os.kill(os.getpid(), {number:d})
        main(["convert", "wide", "out", "--to=fp8", "--block=16"])
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode in (-number, 128 + number), done.stderr
    assert not (tmp_path / "out").exists()
    assert len([*tmp_path.glob(".unifops-*")]) == drafts
    narrow(wide, tmp_path / "out")
