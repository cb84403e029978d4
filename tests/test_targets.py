"""The kernels, compiled for processors older than this one."""

import platform
from pathlib import Path

import pytest

TARGETS = {"haswell": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2", "x86-64": ""}

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86-64 machine code")


@pytest.mark.parametrize("name", TARGETS)
def test_conforms(python, name):
    printed = python(
        """
        from unifops.cli import main
        main(["info"])
        raise SystemExit(main(["conform", "--framework", "numpy", "--implementation", "cpu"]))
        """,
        NUMBA_CPU_NAME=name,
        NUMBA_CPU_FEATURES=TARGETS[name],
    )
    assert f"{name}: " in printed
    assert "8 floats per vector" in printed


def test_gradients_are_right_with_narrower_vectors(python):
    python(
        """
        from test_backward import EVERY_OP, assert_right, prepare
        from unifops.cpu import target
        assert target.LANES == 8
        for make in EVERY_OP.values():
            assert_right(*prepare(make))
        """,
        NUMBA_CPU_NAME="haswell",
        NUMBA_CPU_FEATURES=TARGETS["haswell"],
        PYTHONPATH=Path(__file__).parent,
    )
