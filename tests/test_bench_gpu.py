"""As much of `unifops bench --device` as runs without a GPU: torch's CUDA calls are stand-ins here."""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from fla.ops.gated_delta_rule import naive_recurrent_gated_delta_rule
from pretend_gpu import pretend_gpu

from unifops_bench import fla_peers, gpu, runner, worker
from unifops_bench.contenders import Settings
from unifops_bench.limits import Floor
from unifops_bench.report import Report, details
from unifops_bench.results import Entry, Result
from unifops_bench.suites import GPU_TARGETS, Row

SETTINGS = Settings(("torch",), implementation="reference", device="cuda")


@pytest.fixture
def device(monkeypatch):
    """Its clock moves only when it is waited for, by a millisecond for each call that was queued."""
    state = SimpleNamespace(queued=0, now=0.0)

    def synchronize():
        state.now, state.queued = state.now + 1e-3 * max(state.queued, 1), 0

    stand_ins = {
        "synchronize": synchronize,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda: "Pretend GPU",
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=1),
        **dict.fromkeys(("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"), lambda: 0),
    }
    monkeypatch.setattr(gpu, "torch", SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**stand_ins)}))
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: state.now))
    for name, value in {"_SIDE": 8, "_STREAM_BYTES": 64, "_TURN_SECONDS": 0.002}.items():
        monkeypatch.setattr(gpu, name, value)
    with pretend_gpu():
        yield state


def test_a_turn_waits_for_the_device(device):
    def queue_three():
        device.queued += 3

    assert gpu.turn(queue_three) == pytest.approx(3e-3)


def test_a_run_names_the_gpu_and_its_peers(device):
    survey = worker._survey(SETTINGS)
    result = runner.measure(Row.of("rope_attention time=4 past=9 heads=2 key_heads=1 key_dim=8"), SETTINGS)
    assert Report("").conditions(survey).startswith("Pretend GPU with ")
    assert {"triton", "fla"} <= survey.versions.keys()
    assert [each.name for each in result.entries] == ["unifops on torch", "SDPA"]
    assert not result.errors


@pytest.mark.parametrize("shape", ["delta time=1", "delta time=64", "train_delta time=3"])
def test_fla_is_given_what_its_kernels_take(device, monkeypatch, shape):
    def stand_in(real):
        def rule(**given):
            inspect.signature(real).bind(**given)
            assert not given.pop("use_qk_l2norm_in_kernel")
            return naive_recurrent_gated_delta_rule(**given)

        return rule

    monkeypatch.setitem(fla_peers._RULES, "head", tuple(map(stand_in, fla_peers._RULES["head"])))
    result = runner.measure(Row.of(f"{shape} heads=2 key_heads=2 key_dim=8 value_dim=4 dtype=float16"), SETTINGS)
    assert [each.name for each in result.peers] == [fla_peers.NAME], result.left_out


@pytest.mark.parametrize(("seconds", "verdict"), [(1.1, "met at the limit"), (1.2, "missed")])
def test_conv_and_fp8_are_judged_by_bandwidth(seconds, verdict):
    row, ours = GPU_TARGETS[0], Entry("unifops on torch", "torch", True, [seconds], 0)
    result = Result(row.name, "", 1, floor=Floor(1, "bandwidth"), entries=[ours], least_share=row.least_share)
    assert f"Target 85% of limit: {verdict}" in details(result)
