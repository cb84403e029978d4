"""The whole conformance suite, and proof that it can fail."""

import argparse
import shlex
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import unifops
from unifops_conformance import command, runner
from unifops_conformance.cases import CASES
from unifops_conformance.report import report
from unifops_conformance.runner import Outcome

IMPLEMENTATIONS = {name: {"cpu", "reference"} for name in ("numpy", "torch", "paddle", "mlx", "jax")}
IMPLEMENTATIONS |= {"onnx": {"reference"}, "array_api_strict": {"reference"}}
NATIVE = {"mlx": "mx.fast", "onnx": "fused"}
LACKING = {"paddle": {"float8_e8m0fnu"}, "mlx": {"float8_e8m0fnu"}, "onnx": {"float8_e8m0fnu", "bfloat16"}}
LACKING["array_api_strict"] = {"float8_e8m0fnu", "bfloat16", "float16"}
NUMPY_REFERENCE = "--framework numpy --implementation reference"


def conform(flags):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(shlex.split(flags)))


@pytest.mark.parametrize("op", unifops.OPS)
@pytest.mark.parametrize("framework", IMPLEMENTATIONS)
def test_conforms(framework, op):
    checks = runner.select(framework=[framework], op=[op])
    # XLA takes half a second to compile each of these, so they are sampled.
    slow = [each for each in checks if each.labels["framework"] == "jax" and each.subject.implementation == "reference"]
    left_out = {id(each) for at, each in enumerate(slow) if at % 7}
    results = [runner.run(check) for check in checks if id(check) not in left_out]
    assert all(result.outcome is not Outcome.FAILED for result in results), report(results)
    assert {check.subject.implementation for check, _, _ in results} - {NATIVE.get(framework)} == IMPLEMENTATIONS[
        framework
    ]
    for check, outcome, detail in results:
        # Declining must not become a way round the suite.
        if outcome is Outcome.DECLINED and check.subject.implementation != NATIVE.get(framework):
            assert check.subject.implementation == "cpu", report(results)
            assert check.dtype == "float64" or check.case.name.endswith("/float64"), report(results)
        assert outcome is not Outcome.UNAVAILABLE or detail.split()[-1] in LACKING[framework], report(results)


def test_case_names_are_unique():
    names = Counter((op, case.name) for op, cases in CASES.items() for case in cases)
    assert [name for name, count in names.items() if count > 1] == []


def ignoring(name):
    return lambda op, arguments: op(**arguments | {name: None})


def changing_result(change):
    return lambda op, arguments: change(*op(**arguments))


def updates_state_in_place(op, arguments):
    out, state = op(**arguments)
    arguments["state"][...] = state
    return out, state


def multiplies_by_the_mask(op, arguments):
    out, state = op(**arguments)
    return out + np.where(np.isfinite(arguments["x"]), 0, np.nan).astype(out.dtype), state


def rounds_state_to_bfloat16(out, state):
    return out, state.astype("bfloat16").astype(state.dtype)


def rounds_before_the_bias(op, arguments):
    return op(**arguments | {"bias": None}) + arguments["bias"]


def multiplies_by_the_reciprocal(op, arguments):
    scales = arguments["scales"]
    codes, _ = op(**arguments | {"x": arguments["x"] * (1 / scales), "scales": np.ones_like(scales)})
    return codes, scales


def makes_angles_in_float32(op, arguments):
    dim, base = 128, 1e6
    angles = arguments["positions"][..., None].astype("f4") * (base ** -(np.arange(0, dim, 2) / dim)).astype("f4")
    return op(arguments["x"], unifops.RopeTable(np.cos(angles), np.sin(angles)))


def widens_the_window(op, arguments):
    return op(**arguments | {"window": arguments["window"] + 1})


def forgets_offsets(op, arguments):
    cache = arguments["cache"]
    out, appended = op(**arguments | {"cache": cache._replace(offsets=None)})
    return out, appended._replace(offsets=cache.offsets)


def grows_regardless(op, arguments):
    return op(**arguments | {"grow": True, "donate": False})


FAULTS = [
    ("causal_conv1d", "padding_stays_out_of_state", "float32", ignoring("lengths"), "out[0, 4, 0] is 203.0"),
    ("causal_conv1d", "padding/none", "float32", updates_state_in_place, "modified argument state["),
    ("causal_conv1d", "padding/mask", "float16", multiplies_by_the_mask, "is nan, expected 0.0"),
    ("causal_conv1d", "padding/mask", "float32", changing_result(lambda o, s: (o + 1e-20, s)), "out[padding]"),
    ("causal_conv1d", "padding/none", "float16", changing_result(lambda o, s: (o.astype("f4"), s)), "has dtype"),
    ("causal_conv1d", "padding/none", "float32", changing_result(lambda o, s: (o.tolist(), s)), "expected an array"),
    ("gated_delta", "padding/none", "float32", changing_result(lambda o, s: (o, s.swapaxes(2, 3))), "has shape"),
    ("gated_delta", "padding/none", "bfloat16", changing_result(rounds_state_to_bfloat16), "state["),
    ("gated_delta", "continuation/64", "float32", ignoring("state"), "out["),
    ("gated_delta", "padding/none", "float32", lambda op, arguments: 1 / 0, "ZeroDivisionError"),
    ("fp8_linear", "tokens/70", "bfloat16", rounds_before_the_bias, "out["),
    ("fp8_quantize", "division_is_not_multiplication/e4m3", "float32", multiplies_by_the_reciprocal, "codes["),
    ("apply_rope", "rotated_channels/128_of_128", "float32", makes_angles_in_float32, "out["),
    ("attention", "span/decode_window", "bfloat16", widens_the_window, "out["),
    ("rope_attention", "rope/halves", "float32", forgets_offsets, "cache.keys[0]"),
    ("rope_attention", "fixed_capacity/kept", "float32", grows_regardless, "accepted bad input"),
]


@pytest.mark.parametrize(("op", "case", "dtype", "fault", "complaint"), FAULTS, ids=[f"{f[0]}-{f[4]}" for f in FAULTS])
def test_a_wrong_op_fails(monkeypatch, capsys, op, case, dtype, fault, complaint):
    flags = f"--op {op} {NUMPY_REFERENCE} --dtype {dtype} --case {case}"
    assert conform(flags) == 0
    right = getattr(unifops, op)
    monkeypatch.setattr(unifops, op, lambda **arguments: fault(right, arguments))
    assert conform(flags) == 1
    printed = capsys.readouterr().out
    assert complaint in printed
    assert f"rerun: unifops conform {flags}\n" in printed


def test_declined_is_not_passed(capsys):
    assert conform("--op causal_conv1d --framework numpy --implementation cpu --dtype float64 --case rollback") == 1
    printed = capsys.readouterr().out
    assert "declined on numpy/cpu: " in printed
    assert "0 passed, 0 failed, 1 declined" in printed


def test_filters_take_lists_globs_and_families(capsys):
    assert conform(f"--op causal_conv1d {NUMPY_REFERENCE} --dtype float32,float16 --case 'roll*' --case dilation") == 0
    assert "6 passed" in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--op conv", "--framework numpy,absent", "--op attention --case rollback"])
def test_a_filter_that_matches_nothing_fails(capsys, flags):
    assert conform(flags) == 2
    assert "no check matches" in capsys.readouterr().err


def test_loading_the_command_is_cheap():
    code = "import sys, unifops_conformance.command; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
