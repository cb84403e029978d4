import re
from functools import partial

import pytest

from unifops.cli import main
from unifops.cpu import disk_cache
from unifops_bench import onnx_peers, runner, torch_peers, workloads
from unifops_bench.workloads import Workload


def test_info(capsys):
    assert main(["info", "--compile"]) == 0
    printed = capsys.readouterr().out
    for expected in ("processor", "threads", str(disk_cache.folder()), "numpy", "torch", "every op: cpu, reference"):
        assert expected in printed


def test_bench_times_us_beside_peers(capsys):
    assert main(["bench", "Delta, 1 token, 8", "--rounds", "1", "--framework", "numpy,torch,onnx"]) == 0
    printed = capsys.readouterr().out
    assert len(re.findall(r"unifops on (numpy|torch) +[\d.]+ +[\d.]+x", printed)) == 2
    assert re.search(r"ORT LinearAttention +[\d.]+", printed)


def test_bench_lists_the_workloads_when_none_matches(capsys):
    assert main(["bench", "nothing"]) == 2
    assert "fp8 quantize" in capsys.readouterr().err


@pytest.mark.parametrize("task", sorted({each.task for each in workloads.WORKLOADS}))
def test_every_peer_computes_what_we_do(monkeypatch, task):
    monkeypatch.setattr(workloads, "MATRIX", (256, 384))
    monkeypatch.setattr(torch_peers.torch, "compile", lambda function, **options: function)
    smallest = next(each for each in workloads.WORKLOADS if each.task == task and "1024" not in each.name)
    result = runner.measure(smallest, 1, runner.WITH_PEERS)
    assert result.peers
    assert not result.left_out


def test_a_peer_that_disagrees_is_left_out(monkeypatch):
    monkeypatch.setitem(onnx_peers._PEERS, "delta", {"echo": lambda threads, v, **rest: lambda: v})
    result = runner.measure(Workload("small", "delta", partial(workloads._delta, 1, 1)), 1, ["onnx"])
    assert not result.peers
    assert "differs from unifops" in result.left_out["echo"]
