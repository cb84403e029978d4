"""Conformance inside each framework's tracer. Where the framework allows it, batch, time and past are unknown too."""

import jax
import numpy as np
import paddle
import pytest
from tracers import run_traced, traced

import unifops
from unifops_conformance import Outcome, Report, select

STATEFUL = ["causal_conv1d", "gated_delta", "rope_attention"]
FP8 = ["fp8_quantize", "fp8_fake_quantize"]
# Compiling takes seconds per case on MLX and Paddle, so they get one of each kind.
SELECTIONS = [
    ("onnx", "reference", {}),
    ("onnx", "fused", {}),
    ("jax", "cpu", {"case": ["padding", "block", "scale_form", "donat*", "attn_mask"]}),
    ("jax", "reference", {"op": STATEFUL, "case": ["padding/mask", "padding/lengths", "padding/packed"]}),
    ("mlx", "reference", {"op": STATEFUL, "case": ["padding/lengths"]}),
    ("mlx", "reference", {"op": FP8, "case": ["block/3x5"]}),
    ("mlx", "mx.fast", {"op": STATEFUL[1:], "case": ["padding/mask"]}),
    ("paddle", "reference", {"op": STATEFUL, "case": ["padding/mask", "padding/packed"]}),
    ("paddle", "reference", {"op": ["causal_conv1d", *FP8], "case": ["width/1", "block/3x5"]}),
]


@pytest.mark.parametrize(("name", "implementation", "filters"), SELECTIONS)
def test_conforms(monkeypatch, name, implementation, filters):
    checks = select(framework=name, implementation=implementation, dtype="float32", **filters)
    checks = [each for each in checks if not each.case.name.startswith("law/")]
    if (name, implementation) == ("onnx", "reference"):  # each builds and optimises a graph
        checks = checks[::2]
    if implementation == "fused":  # ONNX Runtime's nodes raise an error for a call with no positions
        checks = [each for each in checks if not each.case.name.endswith(("no_tokens", "no_rows"))]
    report = Report(run_traced(monkeypatch, checks))
    assert report.ok, str(report)
    assert report.totals[Outcome.PASSED] > len(checks) / 2, report


ROUTES = [("jax", "cpu"), ("jax", "reference"), ("onnx", "reference"), ("onnx", "fused"), ("mlx", "reference")]


@pytest.mark.parametrize("second", [1, 3])
@pytest.mark.parametrize(("name", "implementation"), ROUTES)
def test_tokens_that_overflow_a_fixed_cache_give_nan(name, implementation, second):
    framework = unifops.frameworks()[name]
    q, held, lengths = map(
        framework.from_numpy, (np.ones((2, 2, 1, 8), "f4"), np.ones((2, 1, 4, 8), "f4"), np.array([3, second]))
    )
    with unifops.use(implementation):
        attend = traced(unifops.rope_attention, framework)
        out, cache = attend(
            q=q, k=q, v=q, rope=None, cache=unifops.KVCache(held, held, lengths), grow=False, donate=True
        )
    np.testing.assert_allclose(
        framework.to_numpy(out)[:, :, 0, 0], [[1, np.nan], [1, 1 if second == 1 else np.nan]], rtol=1e-6
    )
    assert (framework.to_numpy(cache.lengths).tolist(), cache.keys.shape) == ([4, min(second + 2, 4)], (2, 1, 4, 8))


@pytest.mark.parametrize(("name", "implementation"), ROUTES[:3])
def test_traced_lengths_are_clamped(name, implementation):
    framework = unifops.frameworks()[name]
    x, weight, lengths = map(
        framework.from_numpy, (np.ones((2, 2, 1), "f4"), np.ones((1, 2), "f4"), np.array([-5, 99]))
    )
    with unifops.use(implementation):
        out, _ = traced(unifops.causal_conv1d, framework)(x=x, weight=weight, lengths=lengths)
    assert framework.to_numpy(out).ravel().tolist() == [0, 0, 1, 2]


def test_a_jax_recurrence_is_a_scan_and_a_cache_can_be_its_carry():
    def size(time):
        x = jax.numpy.ones((1, time, 1, 4))
        with unifops.use("reference"):
            return str(jax.make_jaxpr(lambda x: unifops.gated_delta(x, x, x, beta=x[..., 0]))(x))

    assert "scan" in size(256)
    assert size(256).count(" = ") == size(4096).count(" = ")

    def step(cache, x):
        return unifops.rope_attention(x, x, x, unifops.Rope(4), cache=cache, grow=False)[::-1]

    x = jax.random.normal(jax.random.key(0), (5, 1, 1, 1, 4))
    _, out = jax.lax.scan(step, unifops.KVCache.empty(1, 1, 5, 4, like=x), x)
    expected, _ = unifops.rope_attention(*[x.reshape(1, 5, 1, 4)] * 3, unifops.Rope(4))
    np.testing.assert_allclose(out.ravel(), expected.ravel(), atol=1e-6)


def test_jit_runs_the_kernel_where_it_pays():
    with unifops.explain() as calls:
        for time in (1, 1024):
            jax.jit(unifops.causal_conv1d)(jax.numpy.ones((1, time, 512)), jax.numpy.ones((512, 4)))
    assert [each.ran for each in calls.calls] == ["reference", "cpu"]


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_as_a_process_first_call(python, full_graph):
    python(f"""
        import numpy as np, paddle, unifops

        ROPE = unifops.Rope(8)

        def model(x, weight, lengths):
            q = unifops.causal_conv1d(x * 2, weight, lengths=lengths)[0].reshape([0, 0, 2, 8])
            out, _ = unifops.gated_delta(q, q, q, beta=q[..., 0].sigmoid(), qk_l2norm=True, lengths=lengths)
            return unifops.rope_attention(out, out, out, ROPE, lengths=lengths)[0] + 1

        static = paddle.jit.to_static(model, full_graph={full_graph})
        for time in (3, 70):
            x, weight, lengths = paddle.randn([2, time, 16]), paddle.randn([16, 4]), paddle.to_tensor([time, 2])
            np.testing.assert_allclose(static(x, weight, lengths), model(x, weight, lengths), atol=1e-4)
        x.stop_gradient = False
        gradients = [paddle.grad(each(x, weight, lengths).sum(), x)[0] for each in (static, model)]
        np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-4)
    """)


def test_paddle_autocast_changes_nothing():
    x = paddle.randn([1, 70, 2, 8])
    with unifops.use("reference"):
        expected = unifops.attention(x, x, x)
        with paddle.amp.auto_cast(dtype="bfloat16", level="O2"):
            np.testing.assert_array_equal(unifops.attention(x, x, x), expected)


def test_a_table_is_an_argument_of_jit():
    x, angles = jax.numpy.ones((1, 3, 1, 4)), jax.numpy.arange(6.0).reshape(1, 3, 2)
    table = unifops.RopeTable(jax.numpy.cos(angles), jax.numpy.sin(angles), interleaved=True)
    np.testing.assert_allclose(jax.jit(unifops.apply_rope)(x, table), unifops.apply_rope(x, table), atol=1e-6)


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static_takes_a_cache_and_builds_a_rope(full_graph):
    def step(x, cache):
        return unifops.rope_attention(x, x, x, unifops.Rope(4), cache=cache)[0]

    x = paddle.randn([1, 2, 1, 4])
    _, cache = unifops.rope_attention(x, x, x, None)
    np.testing.assert_allclose(paddle.jit.to_static(step, full_graph=full_graph)(x, cache), step(x, cache), atol=1e-5)


def test_a_saved_paddle_program_loads(tmp_path):
    class Model(paddle.nn.Layer):
        def forward(self, x):
            return unifops.attention(x, x, unifops.fp8_fake_quantize(x, block=(1, 4)))

    x = paddle.randn([2, 5, 1, 4])
    expected = Model()(x)
    paddle.jit.save(Model(), str(tmp_path / "model"), input_spec=[paddle.static.InputSpec([None, None, 1, 4])])
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "model"))(x), expected, atol=1e-5)
