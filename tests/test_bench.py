import json
import os
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import unifops
from unifops.cli import main
from unifops_bench import chart, memory, numpy_peers, ours, runner, shapes, timing, worker
from unifops_bench.contenders import MODULES, Contender, Settings
from unifops_bench.limits import Floor, Limits, Rate
from unifops_bench.report import Report, details
from unifops_bench.results import Entry, Result
from unifops_bench.suites import SWEEP, TARGETS, Row
from unifops_bench.workloads import Model

CONV = "conv time=9 channels=64"
DELTA = "delta time=20 heads=4 key_heads=2 key_dim=16 value_dim=16"
HEADS = "time=20 heads=4 key_heads=2 key_dim=32"
MATRIX = "rows=64 columns=256"
SMALL = [
    f"{CONV} batch=3 padding=left layout=transposed dtype=bfloat16",
    f"{CONV} time=1 layers=2",
    f"{DELTA} batch=3 padding=packed layout=sliced",
    f"{DELTA} time=2 gate=channel",
    f"rope_attention {HEADS} batch=2 padding=right window=5 rotary_dim=16 layout=sliced",
    f"rope_attention {HEADS} time=4 past=40 dtype=float16",
    f"attention {HEADS} batch=3 past=3 padding=left layout=transposed",
    "apply_rope time=9 past=100 heads=2 key_dim=32",
    f"fp8_quantize {MATRIX} block=32x32 pow2=true",
    f"fp8_dequantize {MATRIX} block=1xall layout=transposed",
    f"fp8_fake_quantize {MATRIX}",
    f"fp8_linear {MATRIX} tokens=5 format=e5m2",
]


@pytest.fixture
def measure(monkeypatch):
    """In this process, with the shortest turns and no compiler."""
    monkeypatch.setattr(timing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(timing, "_MOST_GLANCES", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    return lambda shape, *frameworks, **settings: runner.measure(Row.of(shape), Settings(frameworks, **settings))


@pytest.mark.parametrize("shape", SMALL)
def test_every_peer_computes_what_we_do(measure, shape):
    result = measure(shape, *MODULES)
    assert not result.errors
    assert not result.left_out
    assert {each.framework for each in result.peers} >= {"torch", "paddle", "mlx", "jax"}


@pytest.mark.skipif("GGML_LIB" not in os.environ, reason="GGML_LIB names no build of llama.cpp")
@pytest.mark.parametrize("shape", [each for each in SMALL if "quantize" not in each])
def test_ggml_computes_what_we_do(measure, shape):
    result = measure(shape, "numpy", ggml=Path(os.environ["GGML_LIB"]), peers=("ggml",))
    assert result.peers, result.left_out


@pytest.mark.parametrize("shape", ["time=3", "time=1 past=2"])
def test_a_patched_model_is_timed_beside_the_stock_one(measure, monkeypatch, shape):
    monkeypatch.setattr(Model, "sizes", dict.fromkeys(Model.sizes, 2) | {"head_dim": 16})
    with unifops.explain() as report:
        result = measure(f"model depth=4 width=32 vocabulary=64 {shape}", "torch")
    assert [each.name for each in result.entries] == ["unifops on torch", "transformers"]
    assert "gated_delta" in {each.op for each in report.calls}
    assert "needs torch" in details(measure("model", "numpy"))


@pytest.mark.parametrize(
    ("shape", "peers"),
    [
        (f"{CONV} layout=transposed", {"torch.compile", "transformers"}),
        (f"{DELTA} batch=2 padding=right layout=sliced", {"transformers"}),
        (f"{DELTA} gate=channel l2norm=true", {"transformers"}),
        (f"attention {HEADS} past=3 window=9 dtype=bfloat16", {"SDPA"}),
    ],
)
def test_training_peers_find_our_gradient(measure, shape, peers):
    result = measure(f"train_{shape}", "torch")
    assert not result.errors
    assert {each.name for each in result.peers} == peers
    assert ", saves " in details(result)
    assert "needs torch" in details(measure(f"train_{shape}", "numpy"))


def test_the_delta_rule_saves_its_inputs_and_transformers_three_times_that(measure):
    result = measure("train_delta time=128 heads=1 key_heads=1", "torch")
    assert result.ours[0].saved_bytes == 4 * 128 * (3 * 128 + 2) < result.peers[0].saved_bytes / 3


def test_our_graphs_run_and_a_widened_peer_is_labelled(measure):
    assert [each.name for each in measure(f"{DELTA} batch=2 padding=left", "onnx").ours] == ["unifops on onnx, fused"]
    peers = {each.name for each in measure(f"{DELTA} dtype=bfloat16", "onnx").peers}
    assert peers == {"ORT LinearAttention, float32", "ORT GatedDeltaNet"}


def test_a_peer_that_cannot_express_a_workload_says_why(measure):
    result = measure(f"rope_attention {HEADS} sinks=true", "torch")
    assert result.left_out == {"SDPA": "has no sinks"}
    assert [each.name for each in result.peers] == ["transformers"]


@pytest.mark.parametrize("by_us", [False, True])
def test_a_contender_that_disagrees_is_not_timed(measure, monkeypatch, by_us):
    def echo(row, settings):
        yield Contender("echo", "numpy", lambda: lambda: row.workload.arrays["x"], ours=by_us)

    monkeypatch.setattr(numpy_peers, "contenders", echo)
    result = measure(CONV, "numpy")
    assert [each.name for each in result.entries] == ["unifops on numpy"]
    assert bool(result.errors) == by_us
    assert "differs from unifops" in details(result)
    assert "No peer ran" in details(result)


def test_the_reference_can_be_timed_against_one_peer(measure):
    with unifops.explain() as report:
        result = measure(CONV, "torch", implementation="reference", peers=("Transformers",))
    assert {each.ran for each in report.calls[1:]} == {"reference"}
    assert [each.name for each in result.peers] == ["transformers"]


@pytest.mark.parametrize("layout", ["contiguous", "sliced", "transposed"])
def test_layouts_reach_the_op(layout):
    q = ours.arguments("torch", shapes.parse(f"{DELTA} layout={layout}"))["q"]
    assert q.stride()[1:] == {"contiguous": (32, 16, 1), "sliced": (64, 16, 1), "transposed": (16, 320, 1)}[layout]


def test_ready_workloads_are_distinct_and_read_back():
    for rows in (TARGETS, SWEEP):
        assert len({row.workload for row in rows}) == len(rows)
        assert all(shapes.parse(str(row.workload)) == row.workload for row in rows)


def test_turns_alternate_and_a_straggler_gets_one():
    order, runs = [], {"a": lambda: 0.01, "b": lambda: 0.02, "straggler": lambda: 9}
    timing.interleave(runs, 3, turn=lambda run: order.append(run()) or order[-1])
    assert order == [0.01, 0.02, 9, 0.02, 0.01, 0.01, 0.02]


@pytest.mark.skipif(memory.peak_bytes(time.time) is None, reason="peak memory is measured on Linux")
def test_peak_memory_counts_scratch_but_not_what_was_held():
    held = np.ones(10_000_000)
    assert 35e6 < memory.peak_bytes(lambda: (held[::2] + 1).sum()) < 60e6


def test_a_share_of_bandwidth_needs_more_than_the_cache_holds():
    limits = Limits({"float32": Rate(4e11, ""), "bfloat16": Rate(8e11, "")}, Rate(5e10, ""), 32 << 20)
    assert limits.floor(shapes.parse("delta time=1")) == (0, "in cache")
    assert limits.floor(shapes.parse("delta time=1 layers=64")).limit == "bandwidth"
    assert limits.floor(shapes.parse("fp8_linear tokens=1024")) == (2 * 1024 * 4096 * 7168 / 8e11, "matmul")


def test_only_visible_keys_and_real_tokens_count_as_work():
    work = shapes.parse(f"attention {HEADS} batch=2 past=3 window=9 padding=right")
    assert work.flops() == sum(work.visible()[:length].sum() for length in work.lengths) * 4 * 4 * 32


def outcome(name="row", peer=4.0, floor=0.0):
    entries = [
        Entry("unifops on numpy", "numpy", True, [1.0], 0),
        Entry("unifops on torch", "torch", True, [2.0], None),
    ]
    peers = [Entry("node", "onnx", False, [peer], 0), Entry("SDPA", "torch", False, [9.0], 0)] if peer else []
    return Result(name, name, 1, 2, Floor(floor, "matmul"), entries + peers)


@pytest.mark.parametrize(
    ("peer", "floor", "verdict"),
    [(4, 0, "met"), (3, 1.5, "missed"), (3, 1.6, "met at the limit"), (None, 1, "not judged")],
)
def test_the_slower_of_numpy_and_torch_is_judged(peer, floor, verdict):
    assert outcome(peer=peer, floor=floor).verdict == verdict


def test_each_framework_has_its_own_rival():
    result = outcome()
    assert [(result.ratio(each), result.own_ratio(each)) for each in result.ours] == [(4, 4), (2, 4.5)]


def test_a_sweep_ends_with_the_worst_first_and_names_stay_text():
    report = Report("", ranked=True, results=[outcome("alone", None), outcome("<b>&", 8), outcome("worst", 1)])
    assert [line.split()[0] for line in report.summary().splitlines()[2:]] == ["worst", "<b>&", "alone"]
    assert {"<b>&", "0.50x", "no peer"} <= set(ElementTree.fromstring(chart.svg(report)).itertext())


def test_a_run_prints_results_and_writes_its_files(tmp_path, capsys):
    files = {"json": tmp_path / "run.json", "markdown": tmp_path / "run.md", "chart": tmp_path / "run.svg"}
    options = ["--framework=numpy", "--rounds=2", "--threads=1", *(f"--{name}={path}" for name, path in files.items())]
    before = os.environ.copy()
    assert main(["bench", "Delta, 1 token, 8", "--shape", f"fp8_linear {MATRIX}", *options]) == 0
    assert os.environ == before
    assert "No peer ran" in capsys.readouterr().out
    record = json.loads(files["json"].read_text())
    assert [each["threads"] for each in record["machine"] + record["results"]] == [1, 1, 1]
    assert [each["name"] for each in record["results"][1]["entries"]] == ["unifops on numpy", "NumPy matmul, float32"]
    assert "| delta, 1 token, 8 rows | no peer |" in files["markdown"].read_text()
    assert "NumPy matmul, float32" in ElementTree.parse(files["chart"]).getroot().itertext()


class Fatal(Row):
    def __reduce__(self):
        return os._exit, (1,)


def test_a_run_outlives_a_crash():
    _, crashed, after = worker.measure([Fatal.of(CONV), Row.of(CONV)], 1, Settings(("numpy",)))
    assert "the process died" in crashed.errors[0]
    assert after.ours


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "fp8 quantize"),
        (["--shape", "detla"], "must start with conv, delta"),
        (["--shape", "delta tiem=4"], "got 'tiem=4'"),
        (["--shape", "delta time=0"], "time must be an integer from 1 to"),
        (["--shape", "delta dtype=int8"], "float32, bfloat16 or float16"),
        (["--shape", "delta heads=3"], "multiple of key_heads=16"),
        (["--shape", "apply_rope key_dim=7"], "must be even"),
        (["--shape", "fp8_quantize block=0x1"], "like 1x128"),
        (["--shape", "conv time=1000000 batch=100000"], "GB"),
        (["--shape", "attention time=1 past=1000000 batch=10000 window=1"], "GB"),
        (["--framework", "tensorflow"], "--framework takes numpy"),
        (["--framework", "numpy", "--implementation", "fast"], "cpu or reference"),
        (["--framework", "numpy", "--ggml", "."], "libggml-cpu.so"),
        (["--device", "cuda:99"], "cuda device"),
        (["--device", "mps"], "cpu, cuda or cuda:N"),
        (["--device", "cuda", "--framework", "jax"], "needs torch"),
        (["--graph"], "needs a GPU"),
        (["--json", "missing/run.json"], "can be written"),
        (["--markdown", "."], "can be written"),
        (["--chart", "run.png"], "end in .svg"),
        (["--json", "run", "--markdown", "run"], "different files"),
    ],
)
def test_bad_arguments_stop_the_run_before_it_starts(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
    assert not list(tmp_path.iterdir())
