import errno
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import unifops
from unifops.cli import main
from unifops.files import DTYPES
from unifops_conformance.vectors.files import MAX_BYTES, encode_tensors, read_tensors

FORMAT_1 = Path(__file__).parent / "data" / "vectors_format_1"
CONV = "causal_conv1d-rollback-0-float32"


def write(folder, *filters):
    assert main(["vectors", "write", str(folder), *filters]) == 0
    return folder


def listed(folder):
    return json.loads((folder / "manifest.json").read_text(), parse_constant=pytest.fail)["vectors"]


def port(op, **arguments):
    """A right port, which knows only docs/vectors.md, takes the ready angles, and leaves room in its cache."""
    if "rope" in arguments:
        arguments.pop("positions", None)
        cos, sin, interleaved = (arguments.pop(name, None) for name in ("cos", "sin", "interleaved"))
        arguments["rope"] = None if cos is None else unifops.RopeTable(cos, sin, interleaved)
    if cache := {name[6:]: arguments.pop(name) for name in list(arguments) if name.startswith("cache.")}:
        arguments["cache"] = unifops.KVCache(**cache)
    with unifops.use("reference"):
        result = getattr(unifops, op)(**arguments)
    if op == "rope_attention":
        out, (keys, values, lengths, _) = result
        keys, values = (np.pad(x, [(0, 0), (0, 0), (0, 3), (0, 0)], constant_values=np.nan) for x in (keys, values))
        return {"out": out, "cache.keys": keys, "cache.values": values, "cache.lengths": lengths}
    names = ("codes", "scales") if op == "fp8_quantize" else ("out", "state")
    return dict(zip(names, result, strict=True)) if isinstance(result, tuple) else {"out": result}


def run_port(folder, outputs, port=port):
    outputs.mkdir()
    for vector in listed(folder):
        file = f"{vector['name']}.safetensors"
        with np.errstate(all="ignore"):
            results = port(vector["op"], **read_tensors(folder / "inputs" / file), **vector["options"])
        (outputs / file).write_bytes(encode_tensors(results))
    return outputs


@pytest.fixture
def check(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(["vectors", "check", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def folders(tmp_path):
    """A few vectors, and right outputs for them."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "vectors")
    return folder, run_port(folder, tmp_path / "my outputs")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("vectors"))
    return folder, run_port(folder, tmp_path_factory.mktemp("port") / "outputs")


def test_a_right_port_passes_every_vector(everything, check):
    status, printed = check(*everything)
    assert status == 0, printed
    assert {vector["op"] for vector in listed(everything[0])} == {*unifops.OPS, "pack_ue8m0", "unpack_ue8m0"}
    assert sum(file.stat().st_size for file in everything[0].rglob("*")) < 50e6


def passes_by_itself(vector, actual, expected):
    """The rule that docs/vectors.md gives to ports."""
    for name in vector["outputs"]:
        got, right, allowed = actual[name], expected[name], expected.get(f"{name}.allowed")
        filled = np.True_
        if name in ("cache.keys", "cache.values"):
            got = got[:, :, : right.shape[2]]
            filled = np.arange(right.shape[2])[:, None] < expected["cache.lengths"][:, None, None, None]
        if name == "codes":
            got, right = (x.view(DTYPES[f"F8_{vector['options']['format'].upper()}"]) for x in (got, right))
        got, right = got.astype(float), right.astype(float)
        with np.errstate(invalid="ignore"):
            near = False if allowed is None else abs(got - right) <= allowed
        if not (near | (got == right) | (np.isnan(got) & np.isnan(right)) | ~filled).all():
            return False
    return True


def test_a_port_can_judge_itself_by_the_files(everything):
    folder, outputs = everything
    for vector in listed(folder):
        actual, expected = (read_tensors(at / f"{vector['name']}.safetensors") for at in (outputs, folder / "expected"))
        assert passes_by_itself(vector, actual, expected), vector["name"]
        if vector["case"] == "padding/none":
            assert not passes_by_itself(vector, actual | {"out": actual["out"] * 1.03}, expected), vector["name"]


def test_format_1_keeps_opening(folders, check):
    status, printed = check(*folders)
    assert status == 0
    assert "11 passed" in printed


def test_a_vector_does_not_depend_on_the_filters(tmp_path, everything):
    folder = write(tmp_path / "a" / "b", "--op", "gated_delta", "--dtype", "bfloat16", "--case", "gate")
    assert all(vector in listed(everything[0]) for vector in listed(folder))
    for file in folder.glob("*/*"):
        assert file.read_bytes() == (everything[0] / file.relative_to(folder)).read_bytes()


def test_float64_is_written_on_request(tmp_path, check):
    folder = write(tmp_path / "vectors", "--dtype", "float64", "--case", "padding/mask,rope/yarn")
    assert check(folder, run_port(folder, tmp_path / "outputs"))[0] == 0


# Ports with the usual faults.


def reads_transposed(port):
    def faulty(op, state, **arguments):
        return port(op, state=state.reshape(state.mT.shape).mT, **arguments)

    return faulty


def writes_transposed(port, shape=lambda state: state.mT.shape):
    def faulty(op, **arguments):
        outputs = port(op, **arguments)
        return outputs | {"state": outputs["state"].mT.reshape(shape(outputs["state"]))}

    return faulty


def tiles_heads(op, q, k, v, **arguments):
    if op == "gated_delta":
        return port(op, q=np.tile(q, (2, 1)), k=np.tile(k, (2, 1)), v=v, **arguments)
    cache = {name: np.tile(x, (2, 1, 1)) for name, x in arguments.items() if name in ("cache.keys", "cache.values")}
    tiled = port(op, q=q, k=np.tile(k, (2, 1)), v=np.tile(v, (2, 1)), **arguments | cache)
    return port(op, q=q, k=k, v=v, **arguments) | {"out": tiled["out"]}


def skips_exp(op, log_decay, **arguments):
    return port(op, decay=log_decay, **arguments)


def adds_exp(op, decay, **arguments):
    return port(op, log_decay=decay, **arguments)


def ignores_scale(op, scale, **arguments):
    return port(op, scale=1, **arguments)


def pairs_neighbours(op, interleaved, **arguments):
    return port(op, interleaved=True, **arguments)


def ignores_padding(op, lengths=None, mask=None, **arguments):
    return port(op, **arguments)


def masks_only_input_and_output(op, x, mask, **arguments):
    outputs = port(op, x=np.where(mask[..., None], x, 0), **arguments)
    return outputs | {"out": np.where(mask[..., None], outputs["out"], 0)}


def adds_noise(op, **arguments):
    outputs = port(op, **arguments)
    noise = np.random.default_rng(0).normal(1, 0.05, outputs["out"].shape)
    return outputs | {"out": (outputs["out"] * noise).astype(outputs["out"].dtype)}


IN, OUT = "state transposed on the way in", "state transposed on the way out"
STATEFUL, HEADED = "causal_conv1d,gated_delta", "gated_delta,attention,rope_attention"


@pytest.mark.parametrize(
    ("faulty", "ops", "cases", "mixups"),
    [
        (reads_transposed(port), STATEFUL, "padding/lengths,ollama*", [IN]),
        (writes_transposed(port), STATEFUL, "padding/lengths,ollama*", [OUT]),
        (writes_transposed(port, np.shape), STATEFUL, "padding/lengths", [OUT]),
        (reads_transposed(writes_transposed(port)), STATEFUL, "padding/none", [IN, OUT]),
        (reads_transposed(writes_transposed(ignores_scale)), "gated_delta", "padding/none", [IN, OUT, "q not scaled"]),
        (writes_transposed(tiles_heads), "gated_delta", "padding/none", [OUT, "heads tiled"]),
        (tiles_heads, HEADED, "padding/none,scoring/sinks", ["heads tiled"]),
        (skips_exp, "gated_delta", "gate/log,gate/log_per_channel", ["log gate read as linear"]),
        (adds_exp, "gated_delta", "ollama*", ["linear gate read as log"]),
        (ignores_scale, HEADED, "padding/none", ["q not scaled"]),
        (pairs_neighbours, "apply_rope,rope_attention", "rope/yarn,padding/none", ["RoPE pairing"]),
        (ignores_padding, f"{STATEFUL},rope_attention", "padding/lengths,padding/mask", ["padding in state"]),
        (masks_only_input_and_output, "causal_conv1d", "padding/mask,row_of_padding", ["padding in state"]),
        (adds_noise, f"causal_conv1d,apply_rope,{HEADED}", "padding/mask,rope/yarn", []),
    ],
)
def test_a_mixup_is_named_if_it_fits(tmp_path, check, faulty, ops, cases, mixups):
    folder = write(tmp_path / "vectors", "--op", ops, "--case", cases, "--dtype", "float32,bfloat16")
    status, printed = check(folder, run_port(folder, tmp_path / "outputs", faulty), "--json")
    report = json.loads(printed)
    assert (status, report["wrong"]) == (1, len(listed(folder)))
    assert [failure["mixups"] for failure in report["failures"]] == [mixups] * report["wrong"]
    assert report["mixups"] == dict.fromkeys(mixups, report["wrong"])


def test_a_failure_gives_the_worst_element_and_a_command_for_itself(folders, check):
    folder, outputs = folders
    file = outputs / f"{CONV}.safetensors"
    state = np.float32([4, 5, 6]).reshape(1, 3, 1)
    file.write_bytes(encode_tensors(read_tensors(file) | {"state": state}))
    status, printed = check(folder, outputs)
    assert status == 1
    assert f"{file}: state[0, 0, 0] is 4.0, expected 2.0" in printed
    assert "causal_conv1d: padding in state, in 1 of 1 wrong vectors" in printed
    status, printed = check(*shlex.split(printed.partition("recheck: unifops vectors check")[2].splitlines()[0]))
    assert status == 1
    assert "0 passed, 1 wrong, 0 unreadable, 0 missing" in printed


# Bad files.


def truncate(size):
    return lambda file: file.write_bytes(file.read_bytes()[:size])


def edit_tensors(edit):
    return lambda file: file.write_bytes(encode_tensors(edit(read_tensors(file))))


def edit_each(edit):
    return edit_tensors(lambda tensors: {name: edit(x) for name, x in tensors.items()})


def replace_text(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new, 1))


BAD_TENSORS = [
    (Path.unlink, "no such file"),
    (truncate(0), "truncated"),
    (truncate(20), "truncated"),
    (truncate(-1), "truncated"),
    (lambda file: (file.unlink(), file.mkdir()), "not a plain file"),
    (lambda file: file.write_bytes(bytes(MAX_BYTES + 1)), "the limit is 16 MiB"),
    (edit_each(lambda x: x.astype(np.complex64)), "C64"),
]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        *BAD_TENSORS,
        (edit_tensors(lambda tensors: {"\x1b[2J": tensors["out"]}), r"has no tensor 'out', only ['\x1b[2J']"),
        (edit_each(np.ravel), "out has shape (3,), expected (1, 3, 1)"),
        (edit_each(lambda x: x.astype(np.float64)), "out has dtype float64, expected float32"),
    ],
)
def test_a_bad_output_file_is_named(folders, check, damage, cause):
    damage(file := folders[1] / f"{CONV}.safetensors")
    status, printed = check(*folders)
    assert status == 1
    assert cause in printed.partition(f"{file}: ")[2]
    assert "10 passed" in printed


@pytest.mark.parametrize(
    "edit", [np.ravel, np.transpose, lambda x: x[None], lambda x: x[:0], lambda x: x[..., :0], np.sum, np.isnan]
)
def test_any_output_may_be_misshapen(tmp_path, check, edit):
    cases = "padding/lengths,scoring/softcap,given_tensor_scale/scalar"
    folder = write(tmp_path / "vectors", "--case", cases, "--dtype", "float32")
    outputs = run_port(folder, tmp_path / "outputs")
    for vector in listed(folder):
        right = read_tensors(file := outputs / f"{vector['name']}.safetensors")
        for name, x in right.items():
            file.write_bytes(encode_tensors(right | {name: edit(x)}))
            status, printed = check(folder, outputs, "--name", vector["name"])
            assert (status == 1 and str(file) in printed) or np.array_equal(np.ravel(edit(x)), x.ravel())


@pytest.mark.parametrize("part", ["inputs", "expected"])
@pytest.mark.parametrize(("damage", "cause"), [*BAD_TENSORS, (edit_each(np.ravel), ""), (edit_each(np.zeros_like), "")])
def test_a_bad_vector_is_not_blamed_on_the_port(folders, check, part, damage, cause):
    damage(file := folders[0] / part / f"{CONV}.safetensors")
    status, printed = check(*folders)
    assert status == 2
    assert str(file) in printed
    assert cause in printed


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "no such file"),
        (truncate(200), "truncated or not JSON"),
        (lambda file: file.write_bytes(b"\x80\x81"), "not JSON"),
        (lambda file: file.write_text("[]"), "not a manifest"),
        (lambda file: file.write_text("[" * 17 + "]" * 17), "more than 16 levels"),
        (lambda file: file.write_text("[" * 10**6), "more than 16 levels"),
        (replace_text('"version": 1', '"version": 2'), "format version 2, and this unifops reads 1; upgrade"),
        (replace_text('"vectors": [', '"vectors": [], "others": ['), "at least one"),
        (replace_text('"vectors": [', '"vectors": [7,'), "vectors[0] must be an object"),
        (replace_text(CONV, f"../inputs/{CONV}"), "vectors[0].name must be"),
        (replace_text(CONV, "/absolute"), "vectors[0].name must be"),
        (replace_text(CONV, "apply_rope-angles_keep_their_precision-0-float32"), "2 vectors are named"),
        (replace_text('"op": "causal_conv1d"', r'"op": "a\nb"'), r"got 'a\nb'"),
        (replace_text('"dilation": 1', '"stride": 1'), "vectors[0].options must be"),
        (replace_text('"dilation": 1', '"dilation": 1000000000'), "no valid call"),
        (replace_text('"scale": 1.0', '"scale": NaN'), "no valid call"),
        (replace_text('"scale": 1.0', '"scale": 2.0'), "does not follow"),
        (replace_text(', "state": "F32"', ""), "lists no output 'state'"),
        (replace_text('"F32"', '["F32"]'), "vectors[0].outputs must be"),
    ],
)
def test_a_bad_manifest_is_named(folders, check, damage, cause):
    damage(folders[0] / "manifest.json")
    status, printed = check(*folders)
    assert status == 2
    assert "manifest.json" in printed
    assert cause in printed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_reads_the_same(folders, check, encoding):
    clean, file = check(*folders), folders[0] / "manifest.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert check(*folders) == clean


def test_a_filter_that_selects_nothing_is_bad_usage(folders, check, tmp_path):
    assert check(*folders, "--op", "gated_delta,typo")[0] == 2
    assert main(["vectors", "write", str(tmp_path / "new"), "--case", "rollback,span/chunk"]) == 2
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("target", [".", "notes.txt", "notes.txt/vectors"])
def test_writing_destroys_nothing(tmp_path, capsys, target):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert main(["vectors", "write", str(tmp_path / target), "--case", "rollback"]) == 2
    assert str(tmp_path / target) in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [notes]
    assert notes.read_text() == "mine"


def test_a_full_disk_leaves_nothing(tmp_path, capsys, monkeypatch):
    def fill_up(file, data):
        assert not (tmp_path / "vectors").exists()  # nor would a kill leave one
        if file.name == "manifest.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        file.touch()

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert main(["vectors", "write", str(tmp_path / "vectors"), "--case", "rollback"]) == 2
    assert "No space left on device" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_numpy_is_enough(python, tmp_path):
    source = f"""
        import sys
        import unifops_conformance.vectors.command
        assert not {{"safetensors", "tqdm", "unifops_conformance.cases"}} & sys.modules.keys()

        sys.modules.update(dict.fromkeys(["torch", "jax", "paddle", "mlx", "ndonnx", "onnx", "onnxruntime"]))
        from unifops.cli import main
        print(main(["vectors", "write", {str(tmp_path / "vectors")!r}, "--case", "rollback"]))
        print(main(["vectors", "check", {str(tmp_path / "vectors")!r}, "nowhere"]))
    """
    assert python(source).endswith("3 missing\n1")
