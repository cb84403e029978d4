"""The kernels, compiled for processors older than this one."""

import platform

import pytest

TARGETS = {"haswell": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2", "x86-64": ""}


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="runs x86-64 machine code")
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
