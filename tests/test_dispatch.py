import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import unifops


def conv(dtype="float32"):
    return unifops.causal_conv1d(np.ones((1, 2, 3), dtype), np.ones((3, 4), dtype))


def ran(report):
    return [decision.ran for decision in report.calls]


def test_the_public_names_are_listed():
    public = {name for name, value in vars(unifops).items() if not name.startswith("_") and type(value) is not type(re)}
    assert public == set(unifops.__all__)


@pytest.mark.parametrize("op", unifops.OPS)
def test_every_op_prefers_its_kernel(framework, op):
    on_cpu = [each.name for each in unifops.implementations(op, framework) if not each.unavailable("cpu")]
    assert (on_cpu[0], on_cpu[-1]) == ("cpu", "reference")


def test_an_explanation_accounts_for_every_candidate():
    with unifops.explain() as report:
        for _ in range(4):
            conv()
        unifops.causal_conv1d(torch.ones(1, 2, 3).double(), torch.ones(3, 4, requires_grad=True))
    assert str(report).splitlines() == [
        "causal_conv1d on numpy, cpu, float32 (4 calls)",
        "  cpu        ran",
        "  reference  not needed: cpu is preferred",
        "causal_conv1d on torch, cpu, float64, with gradients",
        "  cpu        declined: sums in float32, and the input is float64",
        "  triton     declined: runs on cuda, and on cpu only with TRITON_INTERPRET=1",
        "  reference  ran",
    ]


def test_scopes_nest_and_end():
    with unifops.explain() as outer:
        with unifops.use("reference"):
            conv()
            with unifops.use("cpu"), unifops.explain() as inner:
                conv()
            conv()
        conv()
    conv()
    assert (ran(outer), ran(inner)) == (["reference", "cpu", "reference", "cpu"], ["cpu"])


def test_a_scope_stays_in_its_thread():
    def elsewhere():
        with unifops.explain() as report:
            conv()
        return ran(report)

    with unifops.use("reference"), unifops.explain() as here, ThreadPoolExecutor() as pool:
        assert pool.submit(elsewhere).result() == ["cpu"]
    assert ran(here) == []


def test_a_forced_implementation_runs_or_raises():
    with pytest.raises(unifops.DeclinedError, match="'cpu' declined: sums in float32") as caught, unifops.use("cpu"):
        conv("float64")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert conv("float64")[0].dtype == np.float64


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match=r"one of 'cpu', .*'reference', .*got 'gpu'"), unifops.use("gpu"):
        pass


PLUGIN = """
import numpy as np
from unifops.buffers import numpy_buffer
from unifops.plugin import HostBridge, Implementation
from unifops_numpy import NumPy


class Box:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype


class Bridge(HostBridge):
    def buffer(self, box):
        return numpy_buffer(box.array)

    def allocator(self, shape, dtype):
        return lambda: Box(np.empty(shape, dtype))


class Boxes(NumPy):
    name, host = "boxes", Bridge()

    def owns(self, cls):
        return cls is Box


def one_tap(call, args):
    if args.silu:
        raise ArithmeticError("broken")
    return args.x * args.weight[:, 0], args.x[:, :0]


def declines(call, args):
    return None if args.weight.shape[1] == 1 else "takes one tap"


IMPLEMENTATIONS = [Implementation("causal_conv1d", "one_tap", one_tap, declines, priority=1)]
"""


def test_a_plugin_in_another_package_adds_a_framework_and_a_fast_path(python, tmp_path):
    (tmp_path / "boxes.py").write_text(PLUGIN)
    (info := tmp_path / "boxes-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: boxes\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[unifops.frameworks]\nboxes = boxes:Boxes\n[unifops.implementations]\nboxes = boxes:IMPLEMENTATIONS\n"
    )
    printed = python("""
        import numpy as np, pytest, unifops
        from boxes import Box

        x, taps = np.ones((1, 3, 1), np.float32), np.ones((1, 2), np.float32)
        with unifops.explain() as report:
            unifops.causal_conv1d(x, taps[:, :1])
            out, _ = unifops.causal_conv1d(Box(x), Box(taps))
        with pytest.raises(ArithmeticError):  # a failure is never hidden by trying another implementation
            unifops.causal_conv1d(x, taps[:, :1], activation="silu")
        print([each.ran for each in report.calls], report.calls[1].outcomes[0], out.array.ravel())
    """)
    assert printed == "['one_tap', 'cpu'] ('one_tap', 'declined: takes one tap') [1. 2. 2.]"
