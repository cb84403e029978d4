"""`unifops conform` and its adapters, as a person meets them."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
import unittest
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import unifops
from unifops.cli import main
from unifops_conformance import Function, Layer, Outcome, conform, discovery, select

ROOT = Path(__file__).parents[1]
SMALL = "--op causal_conv1d --framework numpy --implementation reference --jobs 0"

KERNELS = """
    import ctypes, time
    import unifops
    from unifops_conformance import Function

    def shifted(**arguments):
        out, state = unifops.causal_conv1d(**arguments)
        return out + 0.01 * (arguments["x"].shape[2] == 96), state

    def overreads(x, **rest):
        ctypes.string_at(x.ctypes.data + x.nbytes, 1)
        return unifops.causal_conv1d(x, **rest)

    def hangs(**arguments):
        time.sleep(60)

    def complains(**arguments):
        raise RuntimeError("<b>\\x1b[1m & \\0")

    def exits(**arguments):
        raise SystemExit(0)

    def interrupted(**arguments):
        raise KeyboardInterrupt

    ALL = [Function("causal_conv1d", each) for each in (shifted, overreads, hangs, complains, exits, interrupted)]
    TWINS = [Function("causal_conv1d", shifted)] * 2
"""


@pytest.fixture
def command(capsys):
    def run(flags):
        status = main(["conform", *shlex.split(flags)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def kernels(tmp_path):
    (file := tmp_path / f"kernels_{tmp_path.name}.py").write_text(textwrap.dedent(KERNELS))
    return f"--subject {file}:ALL"


def test_a_failure_gives_the_law_the_element_and_a_command_that_repeats_it(command, kernels):
    status, printed = command(f"{kernels} --implementation shifted --case law/random --examples 200 --jobs 0")
    assert status == 1
    assert "law: The result is the float64 oracle's" in printed
    element = re.search(r"out\[[\d, ]+\] is \S+, expected \S+ within", printed)[0]
    status, again = command(re.search("rerun: unifops conform (.* --choices .*)", printed)[1])
    assert status == 1
    assert element in again
    assert "0 passed, 1 failed" in again


def test_a_stray_load_fails_its_check_and_the_run_goes_on(command, kernels):
    status, printed = command(f"{kernels} --implementation overreads --case law/stays_in_bounds,rollback --jobs 1")
    assert status == 1
    assert "FAILED causal_conv1d law/stays_in_bounds/end" in printed
    assert "the process crashed" in printed
    assert "2 passed, 1 failed" in printed


def test_a_hang_fails(command, kernels):
    status, printed = command(f"{kernels} --implementation hangs --case rollback --timeout 1")
    assert status == 1
    assert "hung for 1 seconds" in printed


def test_neither_an_exit_nor_an_interruption_passes_for_success(command, kernels):
    assert command(f"{kernels} --implementation exits --case rollback --jobs 0")[0] == 1
    status, printed = command(f"{kernels} --implementation shifted,interrupted --case rollback --jobs 0")
    assert status == 130
    assert "1 passed, 0 failed, 0 declined, 0 unavailable; interrupted with 1 to go" in printed


def test_adapters_of_one_name_are_refused(command, kernels):
    status, printed = command(kernels.replace("ALL", "TWINS"))
    assert status == 2
    assert "its own name=" in printed


def test_a_plugin_that_fails_to_load_is_unavailable_and_spares_the_others(python, tmp_path):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[unifops.frameworks]\njson = gone:Gone\n[unifops.implementations]\nlost = gone:ALL"
    )
    printed = python("""
        from unifops.cli import main
        assert main("conform --framework numpy --case rollback --jobs 0".split()) == 0
        assert main("conform --framework numpy --require json".split()) == 1
    """)
    assert "unavailable: lost failed to load: ModuleNotFoundError" in printed
    assert "unavailable: json failed to load: ModuleNotFoundError" in printed


def test_json_junit_and_markdown(command, kernels, tmp_path):
    files = {kind: tmp_path / kind for kind in ("json", "junit", "markdown")}
    flags = " ".join(f"--{kind} {file}" for kind, file in files.items())
    cases = "rollback,law/bad_input_is_refused/options"
    _, printed = command(f"{kernels} --implementation shifted,complains --case {cases} --jobs 0 {flags}")
    assert "\x1b" not in printed
    document = json.loads(files["json"].read_text())
    assert document["totals"] == {"passed": 1, "failed": 2, "declined": 1, "unavailable": 0}
    assert document["checks"][-1]["rerun"].endswith("--case rollback")
    (suite,) = ElementTree.parse(files["junit"]).getroot()
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["4", "2", "1"]
    assert "<b>" in suite.find("*/failure").text
    assert files["markdown"].read_text().endswith("| numpy/shifted | f32 |\n| numpy/complains | **fails** |\n")


def test_a_file_that_cannot_be_written_is_refused_before_the_run(capsys, tmp_path):
    with pytest.raises(SystemExit):
        main(["conform", "--json", str(tmp_path / "absent" / "results.json")])
    assert "cannot write" in capsys.readouterr().err


def test_declined_is_not_passed(command):
    flags = "--op causal_conv1d --framework numpy --dtype float64 --case rollback --jobs 0"
    status, printed = command(f"{flags} --implementation cpu")
    assert status == 1
    assert "declined: sums in float32, and the input is float64 (numpy/cpu)" in printed
    assert "0 passed, 0 failed, 1 declined" in printed
    assert [command(f"{flags} --require {name}")[0] for name in ("numpy,reference", "cpu")] == [0, 1]


def test_a_missing_framework_is_reported_and_fails_when_required(command, monkeypatch):
    known = discovery.entry_points("frameworks")
    monkeypatch.setattr(discovery, "entry_points", lambda group: {"numpy": known["numpy"], "nowhere": None})
    status, printed = command("--case rollback --jobs 0")
    assert status == 0
    assert "unavailable: nowhere is not installed" in printed
    status, printed = command("--case rollback --jobs 0 --require numpy,nowhere")
    assert status == 1
    assert "FAILED --require nowhere" in printed


def test_filters_take_lists_globs_and_families(command):
    assert "6 passed" in command(f"{SMALL} --dtype float32,float16 --case 'roll*' --case dilation")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dtype bf16 --framework numpy", "nothing matches --dtype bf16; there are float32, bfloat16"),
        ("--framework numpy,absent", "nothing matches --framework absent"),
        ("--framework numpy --op attention --case rollback", "--case rollback"),
        ("--subject nowhere:KERNEL", "No module named 'nowhere'"),
        ("--subject json", "must be module:name"),
        ("--subject json:loads", "must be a Function, a Layer or a list"),
    ],
)
def test_what_selects_nothing_is_an_error(command, flags, message):
    status, printed = command(flags)
    assert status == 2
    assert message in printed


def test_the_command_is_cheap_to_load_and_leaves_nothing_behind(tmp_path):
    code = "import sys, unifops_conformance.command; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    flags = f"conform {SMALL} --case law/random".split()
    subprocess.run([sys.executable, "-m", "unifops", *flags], check=True, cwd=tmp_path, capture_output=True)
    assert not list(tmp_path.iterdir())


def test_a_function_is_given_only_the_keywords_that_it_has():
    def conv(x, weight, bias, state, activation):
        return unifops.causal_conv1d(x, weight, bias, state=state, activation=activation)

    report = conform(Function("causal_conv1d", conv))
    assert report.ok, str(report)
    assert "declined: takes no cu_seqlens" in str(report)
    passed = {result.check.case.name for result in report.results if result.outcome is Outcome.PASSED}
    assert {"continuation", "law/strides_do_not_matter/middle_third", "law/splitting_is_free/in_thirds"} <= passed
    with pytest.raises(unittest.SkipTest, match="takes no mask"):
        select(Function("causal_conv1d", conv), case="padding/mask")[0].verify()


def test_the_calls_that_a_decode_kernel_takes_are_judged_though_it_declines_the_rest():
    def decode(x, **rest):
        if x.shape[1] != 1:
            raise NotImplementedError("takes one token")
        out, state = unifops.causal_conv1d(x, **rest)
        return -out, state

    with pytest.raises(AssertionError, match=r"(?s)law: .*out\[.*rerun: conform\(subject, op="):
        select(Function("causal_conv1d", decode), case="width/4")[0].verify()


def test_a_layer_may_take_every_form_of_padding():
    weight = np.random.default_rng(0).standard_normal((6, 4), np.float32)

    def forward(x, cache, mask, lengths, cu_seqlens):
        return unifops.causal_conv1d(x, weight, state=cache, mask=mask, lengths=lengths, cu_seqlens=cu_seqlens)

    report = conform(Layer(forward, width=6), examples=50)
    assert report.totals == {Outcome.PASSED: len(report.results)}, report
    assert "law/padding_forms_agree/packed" in {result.check.case.name for result in report.results}


def test_a_layer_cannot_pass_by_doing_nothing():
    assert "holds NaN" in str(conform(Layer(lambda x, cache: (x * np.nan, None), width=3)))
    assert "declined: takes no mask" in str(conform(Layer(lambda x, cache: (x, None), width=3)))
    with pytest.raises(ValueError, match="got attention_mask"):
        Layer(lambda x, cache, attention_mask=None: (x, None), width=3)


def test_right_padding_corrupts_the_cache_of_transformers_qwen3_5_layer_and_not_ours():
    theirs, ours = discovery.subjects_at(f"{ROOT}/examples/qwen3_5_conformance.py:SUBJECTS")
    assert conform(ours, examples=30).ok
    assert conform(theirs, case="law/padded_equals_solo/left").ok
    assert "the output that follows from its cache" in str(conform(theirs, case="law/padded_equals_solo/right"))
