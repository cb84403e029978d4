"""Every binding conforms."""

from collections import Counter
from pathlib import Path

import pytest

import unifops
from unifops_conformance import Outcome, Report, conform, exports, runner, select

IMPLEMENTATIONS = {name: {"cpu", "reference"} for name in ("numpy", "torch", "paddle", "mlx", "jax")}
IMPLEMENTATIONS |= {"onnx": {"reference"}, "array_api_strict": {"reference"}}
NATIVE = {"mlx": "mx.fast", "onnx": "fused", "torch": "sdpa"}
LACKING = {"paddle": {"float8_e8m0fnu"}, "mlx": {"float8_e8m0fnu"}, "onnx": {"float8_e8m0fnu", "bfloat16"}}
LACKING["array_api_strict"] = {"float8_e8m0fnu", "bfloat16", "float16"}
ROWS = [
    line.strip("| ").split(" | ") for line in (Path(__file__).parents[1] / "docs/support.md").read_text().split("\n")
]
SUPPORT = {name: dict(zip(unifops.OPS, cells, strict=False)) for name, *cells in ROWS}


@pytest.mark.parametrize("op", unifops.OPS)
@pytest.mark.parametrize("framework", IMPLEMENTATIONS)
def test_conforms(framework, op):
    checks = select(framework=framework, op=op)
    if framework == "jax":  # XLA takes half a second to compile each call of the reference
        checks = runner.sampled(checks, seed=1)
    report = Report([check.run() for check in checks])
    assert report.ok, str(report)
    assert {check.subject.implementation for check in checks} - {NATIVE.get(framework)} == IMPLEMENTATIONS[framework]
    for subject, by_op in report.cells().items():
        assert SUPPORT[subject][op] == exports.support(by_op[op]), "docs/support.md is out of date"
    for check, (outcome, detail, *_) in report.results:
        # Declining must not become a way round the suite.
        if outcome is Outcome.DECLINED and check.subject.implementation != NATIVE.get(framework):
            assert check.subject.implementation == "cpu", report
            assert "float64" in str(check), report
        assert outcome is not Outcome.UNAVAILABLE or detail.split()[-1] in LACKING[framework], report


@pytest.mark.parametrize("op", unifops.OPS)
def test_a_longer_search_finds_nothing(op):
    report = conform(framework="numpy", op=op, dtype="float32,bfloat16", case="law/random", examples=40, seed=1)
    assert report.ok, str(report)


def test_checks_have_unique_names():
    assert [name for name, count in Counter(map(str, select(framework="torch"))).items() if count > 1] == []


def test_every_op_meets_every_law_that_can_apply():
    laws = {op: {each.case.family[4:] for each in select(framework="torch", op=op, case="law")} for op in unifops.OPS}
    every = set.union(*laws.values())
    stateless, unpadded = {"donation_changes_nothing", "padding_forms_agree"}, {"nan_in_padding_is_inert"}
    timeless = stateless | unpadded | {"splitting_is_free", "causality", "decoding_matches_the_oracle"}
    assert {op: every - met for op, met in laws.items() if met != every} == {
        "attention": stateless | {"splitting_is_free"},
        "apply_rope": stateless | unpadded,
        "fp8_linear": stateless | unpadded,
        "linear": stateless | unpadded,
        "rms_norm": stateless | unpadded,
        "fp8_fake_quantize": timeless,
        "fp8_quantize": timeless | {"gradients_agree"},
        "fp8_dequantize": timeless | {"gradients_agree"},
    }
