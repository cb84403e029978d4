"""`torch.export`, and the routes from it to ONNX Runtime and ExecuTorch."""

import io
import math
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch._higher_order_ops.scan import scan_op
from torch.export import Dim
from torch.utils._pytree import tree_leaves
from tracers import Calling, as_exported_onnx, as_exported_program, in_executorch, loaded, run_traced

import export_hybrid
import unifops
import unifops_onnx
import unifops_torch
from unifops_bench import runner
from unifops_bench.contenders import Settings
from unifops_bench.suites import Row
from unifops_conformance import Outcome, Report, select

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name", "ignore:.*dynamic axes")

ROPE = unifops.Rope(4, scaling={"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 32})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def export(function, *inputs, shapes=None, **options):
    return torch.export.export(Calling(function), (inputs,), dynamic_shapes=shapes and (shapes,), **options)


def operators(program):
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    return [str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"]


def assert_same(actual, expected):
    arrays = ([torch.as_tensor(x) for x in tree_leaves(each) if x is not None] for each in (actual, expected))
    torch.testing.assert_close(*arrays, rtol=1e-4, atol=1e-4, equal_nan=True)


def delta(x, **options):
    return unifops.gated_delta(x, x, x, beta=x[..., 0].sigmoid(), log_decay=-x[..., 1].abs(), qk_l2norm=True, **options)


def attend(x, cache, **options):
    return unifops.rope_attention(x, x, x, ROPE, cache=cache, **options)


SAMPLES = [
    (as_exported_program, "bfloat16", "gated_delta", "padding/mask"),
    (as_exported_program, "float32", "rope_attention", "from_nothing/packed"),
    (as_exported_program, "float32", "attention", "masked_nan/additive"),
    (as_exported_program, "float32", "fp8_dequantize", "scale_form/e8m0"),
    (as_exported_program, "float16", "fp8_quantize", "block/per_tensor"),
    (as_exported_onnx, "bfloat16", "causal_conv1d", "padding/packed"),
    (as_exported_onnx, "float32", "fp8_quantize", "overflow_saturates"),
    (as_exported_onnx, "float16", "apply_rope", "angles_keep_their_precision"),
    (in_executorch, "float32", "fp8_quantize", "overflow_saturates"),
    (in_executorch, "bfloat16", "causal_conv1d", "mask_on_a_single_row"),
    (in_executorch, "float32", "apply_rope", "angles_keep_their_precision"),
]


@pytest.mark.parametrize(("tracer", "dtype", "op", "case"), SAMPLES)
def test_conforms(monkeypatch, tracer, dtype, op, case):
    checks = select(framework="torch", implementation="reference", dtype=dtype, op=op, case=case)
    report = Report(run_traced(monkeypatch, checks, tracer))
    assert report.totals[Outcome.PASSED] == len(checks), str(report)


def test_a_saved_program_has_standard_operators_and_takes_any_batch_and_time():
    block, (inputs, shapes) = export_hybrid.Block(), export_hybrid.example()
    program = torch.export.export(block, inputs, dynamic_shapes=shapes)
    assert not [name for name in operators(program) if "unifops" in name]
    torch.export.save(program, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    for batch in (1, 3):
        export_hybrid.compare(block, module, batch)
    with pytest.raises(RuntimeError, match="not implemented"):  # and not a gradient of zero
        module(*inputs)[0].sum().backward()


def test_a_graph_does_not_grow_with_time_and_an_overflow_spoils_nothing_earlier():
    short, long = (export(delta, torch.randn(2, time, 1, 4)) for time in (130, 1300))
    assert len(operators(short)) == len(operators(long))
    x = torch.randn(2, 130, 1, 4)
    clean, x[0, 100, 0, 2] = short.module()((x,))[0], math.inf
    out, _ = short.module()((x,))
    assert_same(out[0, :100], clean[0, :100])
    assert torch.equal(out[1], clean[1])
    assert not out[0, 100:].isfinite().all()


def test_a_strict_export_as_the_first_call(python):
    python("""
        import torch, unifops

        class Model(torch.nn.Module):
            def forward(self, x, mask):
                cache = unifops.KVCache.empty(x.shape[0], 1, 2, 4, like=x)
                out, cache = unifops.rope_attention(x, x, x, unifops.Rope(4), cache=cache, mask=mask, window=9)
                return out, cache.keep_last(3).lengths

        def inputs(batch, time):
            return torch.randn(batch, time, 1, 4), torch.rand(batch, time) < 0.8

        shapes = [[torch.export.Dim.AUTO] * rank for rank in (4, 2)]
        module = torch.export.export(Model(), inputs(2, 8), dynamic_shapes=shapes, strict=True).module()
        for given in (inputs(1, 1), inputs(3, 130)):
            torch.testing.assert_close(module(*given), Model()(*given))
    """)


def test_sizes_that_disagree_are_refused():
    with pytest.raises(ValueError, match=r"weight must be \(channels=3, width\), got \(4, 2\)"):
        export(unifops.causal_conv1d, torch.ones(2, 8, 3), torch.ones(4, 2), shapes=({1: Dim.AUTO}, None))


@pytest.mark.parametrize("route", export_hybrid.ROUTES)
def test_the_example_carries_its_states(route, capsys):
    block = export_hybrid.Block().eval()
    run = export_hybrid.ROUTES[route](block)
    for batch in (3, 1):
        export_hybrid.compare(block, run, batch)
    if route == "executorch":
        rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
        assert int(rows["bmm"][0]) > 20
        assert [rows[name][1] for name in ("bmm", "linear", "mm", "addmm") if name in rows] == ["0", "0"]


def test_fused_nodes_with_dynamic_axes(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, keys, values, held):
            x, state = delta(x)
            out, cache = attend(x, unifops.KVCache(keys, values, held))
            return out, state, cache.lengths, cache.keys[:, :, :1]

    def inputs(batch, time, past):
        return (
            torch.randn(batch, time, 2, 8),
            *map(torch.clone, torch.randn(2, batch, 2, past, 8)),
            torch.full([batch], past),
        )

    names, cached = ["x", "keys", "values", "held"], {0: "batch", 2: "past"}
    axes = {"x": {0: "batch", 1: "time"}, "keys": cached, "values": cached, "held": {0: "batch"}}
    with unifops_onnx.fused_nodes():
        torch.onnx.export(
            Model().eval(), inputs(2, 8, 5), path := tmp_path / "model.onnx", input_names=names, dynamic_axes=axes
        )
    fused = {node.op_type for node in onnx.load(path).graph.node if node.domain == "com.microsoft"}
    assert fused == {"LinearAttention", "RotaryEmbedding", "GroupQueryAttention"}
    session = onnxruntime.InferenceSession(path)
    for given in (inputs(1, 1, 40), inputs(3, 65, 0)):
        assert_same(session.run(None, {n: x.numpy() for n, x in zip(names, given, strict=True)}), Model()(*given))


class Projection(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(5, 4))

    def forward(self, x):
        return unifops.linear(x, self.weight)


def test_what_the_backend_takes_whole_is_one_call_and_can_be_nested():
    from executorch.exir.backend.backend_api import LoweredBackendModule

    layer, x = Projection(), torch.randn(3, 4)
    program, before = torch.export.export(layer, (x,)), x.clone()
    listed = operators(program)
    lowered = unifops_torch.to_executorch(program)
    assert operators(program) == listed
    assert unifops_torch.delegation(lowered) == (1, {"linear": 1}, {})
    assert_same(loaded(lowered)(x), layer(x))
    assert torch.equal(x, before)

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            modules = lowered.exported_program().graph_module.modules()
            (self.inner,) = (each for each in modules if isinstance(each, LoweredBackendModule))

        def forward(self, x):
            return unifops.rms_norm(tree_leaves(self.inner(x))[0], torch.ones(5))

    nested = unifops_torch.to_executorch(torch.export.export(Outer(), (x,)))
    assert_same(loaded(nested)(x), unifops.rms_norm(layer(x), torch.ones(5)))


def test_a_bound_may_come_from_a_dim_without_a_name():
    def rounded(x):
        return unifops.fp8_fake_quantize(x, block=(16, 16))

    program = export(rounded, torch.randn(20, 32), shapes=({0: torch.export.Dim.DYNAMIC(max=200)},))
    run = loaded(unifops_torch.to_executorch(program))
    for x in torch.randn(5, 32), torch.randn(200, 32):
        assert_same(run(x), rounded(x))


def test_a_loop_sees_a_static_view_of_what_it_captures():
    def summed(x, table):
        def step(total, row, table):
            return [total + row * table.view(2, 2).sum(0)]

        return scan_op(step, [torch.zeros_like(x[0])], [x], (table,))[0]

    x, table = torch.arange(6).view(3, 2), torch.tensor([3, 5, 7, 11])
    assert loaded(unifops_torch.to_executorch(export(summed, x, table)))(x, table)[0].tolist() == [60, 144]


def test_the_benchmark_sets_us_beside_the_custom_operator():
    row = Row.of("delta time=1 heads=2 key_heads=1 key_dim=8 value_dim=4")
    result = runner.measure(row, Settings((), executorch=True))
    assert [each.name for each in result.entries] == ["unifops on executorch", "ExecuTorch gated_delta_rule"], result


def test_what_cannot_be_lowered_is_refused(monkeypatch):
    x = torch.ones(3, 4)
    with pytest.raises(TypeError, match=r"result of torch\.export\.export, got Projection"):
        unifops_torch.to_executorch(Projection())
    with pytest.raises(ValueError, match="axis 0 of x must have a largest size"):
        unifops_torch.to_executorch(torch.export.export(Projection(), (x,), dynamic_shapes=[{0: Dim("rows")}]))
    with pytest.raises(ValueError, match="cannot cast"):
        unifops_torch.to_executorch(export(lambda x: x.to(torch.float8_e4m3fn), x))
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(ModuleNotFoundError, match=r"unifops\[executorch\]"):
        unifops_torch.to_executorch(export(torch.neg, x))
