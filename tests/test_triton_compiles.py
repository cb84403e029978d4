"""Every Triton kernel compiles for an A100 and an H200, and fits there."""

import math
import pkgutil
import re
import struct
from importlib import import_module

import pytest
import triton
from gpu_workloads import OTHERS, USUAL, launches

from unifops.cuda import kernels
from unifops.cuda.launch import A100, H200
from unifops.cuda.resources import resources


@pytest.mark.parametrize("gpu", [A100, H200], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("workload", USUAL)
def test_kernels_fit_and_do_not_spill(workload, gpu):
    for launch in launches(USUAL[workload], gpu):
        _, spilled, shared_memory, ptx = resources(launch, gpu)
        assert spilled == 0, launch.kernel
        assert shared_memory <= gpu.shared_memory, launch.kernel
        if launch.kernel.startswith("fp8."):  # what the interpreter cannot show: no inexact division, and no flushing
            assert not re.search(r"\.ftz|div\.(approx|full)", ptx)
        if launch.kernel == "rope.rotate":  # nor that a constant keeps its float64 bits
            assert struct.pack(">d", math.pi / 2).hex().upper()[1:] in ptx


def test_the_workloads_launch_every_kernel():
    modules = {
        each.name: import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    }
    defined = {
        f"{module}.{name}"
        for module, contents in modules.items()
        for name, value in vars(contents).items()
        if isinstance(value, triton.JITFunction) and "@triton.jit" in value.raw_src[0]
    }
    launched = {launch.kernel for workload in (USUAL | OTHERS).values() for launch in launches(workload, H200)}
    assert launched == defined
