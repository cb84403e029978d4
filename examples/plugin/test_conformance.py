import pytest

from unifops_conformance import conform, select


@pytest.mark.parametrize("check", select(framework="toy", dtype="float32"), ids=str)
def test_the_framework(check):
    check.verify()


def test_the_fast_path():
    report = conform(framework="numpy", implementation="step")
    assert report.ok, str(report)
