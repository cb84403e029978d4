import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sharded

import unifops
from unifops.splitting.axes import SIGNATURES

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def launch(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("processes", sharded.CHECKS)
def test_sharded_calls_agree_with_one_process(processes, tmp_path):
    passed = launch(sharded.__file__, processes, tmp_path / "store")
    assert passed == [f"passed {check.__name__} {shape}" for check, shape in sharded.CHECKS[processes]]


def test_the_example_runs_under_torchrun():
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    example = Path(__file__).parents[1] / "examples" / "long_sequence.py"
    lines = launch("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, example)
    assert [line.split()[0] for line in lines] == ["output", "state", "gradient"]
    assert all(float(line.split()[-1]) < 1e-5 for line in lines)


@pytest.mark.parametrize("op", [*unifops.OPS, "pack_ue8m0", "unpack_ue8m0"])
def test_the_table_names_the_axes_of_every_array(op):
    parameters = inspect.signature(getattr(unifops, op)).parameters
    kinds = {name: str(parameter.annotation) for name, parameter in parameters.items()}
    arrays = {name for name, kind in kinds.items() if any(word in kind for word in ("Any", "KVCache", "RopeTable"))}
    assert {path.split(".")[0] for path in SIGNATURES[op].arguments} == arrays - {"dtype"}
