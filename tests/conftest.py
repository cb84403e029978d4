import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import unifops

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # test processes share the cores, so none may spin


@pytest.fixture(params=["numpy", "torch"])
def framework(request):
    return unifops.frameworks()[request.param]


@pytest.fixture
def array(framework):
    """Makes seeded random arrays of the framework, by shape."""
    rng = np.random.default_rng(0)
    return lambda *shape, dtype="float32": framework.from_numpy(rng.standard_normal(shape).astype(dtype))


@pytest.fixture
def python(tmp_path):
    """Runs a program in a new process, and returns what it prints. A variable set to None is unset."""

    def run(source, **variables):
        script = tmp_path / f"program_{len(list(tmp_path.glob('program_*')))}.py"
        script.write_text(textwrap.dedent(source))
        environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run
