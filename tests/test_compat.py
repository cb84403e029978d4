"""`unifops.compat` beside the libraries' source, those of their functions that run on a CPU, and plain loops."""

import ast
import inspect
import itertools
import runpy
from importlib.metadata import distribution

import ml_dtypes
import mlx.core as mx
import numpy as np
import paddle
import pytest
import torch
from mlx_lm.models import gated_delta
from paddle.incubate.nn import functional as incubate
from torch.nn import functional

import unifops
from unifops.compat import causal_conv1d, fla, mlx_lm
from unifops.compat import paddle as compat_paddle
from unifops_conformance.tolerances import TOLERANCES

FLA_FILES = [
    *(
        f"ops/{rule}/{form}.py"
        for rule in ("gated_delta_rule", "kda", "delta_rule")
        for form in ("chunk", "fused_recurrent")
    ),
    "ops/gated_delta_rule/gate.py",
    "ops/kda/gate.py",
    "modules/causal_conv1d/ops.py",
    "modules/rotary/ops.py",
]
# Those of causal-conv1d 1.6.1, which does not install without CUDA.
CONV_SIGNATURES = {
    "causal_conv1d_fn": "x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, "
    "final_states_out=None, activation=None",
    "causal_conv1d_update": "x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, "
    "conv_state_indices=None",
    "causal_conv1d_varlen_states": "x, cu_seqlens, state_len",
}
OFFSETS = torch.tensor([0, 2, 2, 70])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    paddle.seed(0)
    mx.random.seed(0)
    mx.disable_compile()  # mlx-lm would run a C++ compiler for each of its small functions
    yield
    mx.enable_compile()


def assert_close(op, actual, expected):
    actual, expected = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (np.abs(actual - expected) <= TOLERANCES[op].bound(expected, expected.dtype)).all()


def assert_same_gradients(actual, expected, leaves):
    weights = [torch.randn_like(each) for each in expected]
    for ours, theirs in zip(*(torch.autograd.grad(each, leaves, weights) for each in (actual, expected)), strict=True):
        assert_close("gradients", ours, theirs)


# Signatures


def definitions(source):
    return {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


def parameters(definition):
    """Names, order, kinds and defaults."""
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(definition.args)


def parameters_of(function):
    return parameters(ast.parse(inspect.getsource(function)).body[0])


def fla_file(path):
    return distribution("fla-core").locate_file(f"fla/{path}")


def fla_function(path, name, *helpers):
    """A plain torch function from a file that imports triton."""
    found, scope = definitions(fla_file(path).read_text()), {"torch": torch, "F": functional}
    exec("from einops import rearrange, repeat", scope)
    exec("\n".join(ast.unparse(found[each]) for each in (name, *helpers)), scope)
    return scope[name]


def test_fla_signatures():
    source = "\n".join(fla_file(path).read_text() for path in FLA_FILES)
    theirs = definitions(source)
    for name in fla.__all__:
        function = getattr(fla, name)
        assert name == function.__name__ or f"{name} = {function.__name__}" in source
        assert parameters_of(function) == parameters(theirs[function.__name__]).replace("torch.float32", "'float32'")


def test_causal_conv1d_signatures():
    assert {name: parameters_of(getattr(causal_conv1d, name)) for name in causal_conv1d.__all__} == CONV_SIGNATURES


@pytest.mark.parametrize(
    ("ours", "theirs"), [(mlx_lm, gated_delta), (compat_paddle, incubate)], ids=["mlx_lm", "paddle"]
)
def test_signatures(ours, theirs):
    for name in ours.__all__:
        module = inspect.getmodule(getattr(theirs, name)) if theirs is incubate else theirs
        assert parameters_of(getattr(ours, name)) == parameters(definitions(inspect.getsource(module))[name])


def test_imports_bring_in_no_more_than_they_name(python):
    program = """
        import sys, unifops
        assert "unifops.compat" not in sys.modules
        import unifops.compat.fla
        from unifops.compat import causal_conv1d, fla, mlx_lm, paddle
        print([name for name in ("torch", "mlx", "paddle", "fla") if name in sys.modules])
    """
    assert python(program) == "[]"


# flash-linear-attention's delta rules


def delta_inputs(batch=2, time=70, per_key=False, states=None):
    q, k = functional.normalize(torch.randn(2, batch, time, 2, 12), dim=-1)
    g = -torch.rand((batch, time, 4, 12) if per_key else (batch, time, 4)) / 8
    inputs = {"q": q, "k": k, "v": torch.randn(batch, time, 4, 10), "g": g, "beta": torch.rand(batch, time, 4)}
    return inputs, torch.randn(states or batch, 4, 12, 10)


def naive_delta(q, k, v, g, beta, initial_state=None, scale=None):
    """Its KDA is the most general of its recurrences."""
    peer = runpy.run_path(fla_file("ops/kda/naive.py"))["naive_recurrent_kda"]
    g = g if g.ndim == 4 else g[..., None].expand(*g.shape, q.shape[3])
    return peer(q, k, v, g, beta, scale, initial_state, output_final_state=True)


def tokens(inputs, start, stop):
    return {name: x[:, start:stop] for name, x in inputs.items()}


GATED = [fla.chunk_gdn, fla.fused_recurrent_gdn, fla.chunk_kda, fla.fused_recurrent_kda]


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("function", GATED)
def test_fla_delta(function, v_first):
    inputs, state = delta_inputs(per_key="kda" in function.__name__)
    expected, final = naive_delta(**inputs, initial_state=state, scale=0.7)
    given = state.mT.contiguous() if v_first else state
    before = given.clone()
    out, new = function(**inputs, scale=0.7, initial_state=given, output_final_state=True, state_v_first=v_first)
    assert_close("gated_delta", out, expected)
    assert_close("gated_delta", new, final.mT if v_first else final)
    assert new.is_contiguous()
    assert torch.equal(given, before)
    assert function(**inputs)[1] is None


@pytest.mark.parametrize(
    ("function", "bound"), [*((each, None) for each in GATED), *((each, -3.0) for each in GATED[2:])]
)
def test_fla_raw_gates_and_gradients(function, bound):
    per_key = "kda" in function.__name__
    inputs, state = delta_inputs(time=9, per_key=per_key)
    raw = {"g": torch.randn_like(inputs["g"]), "A_log": torch.randn(4), "dt_bias": torch.randn(48 if per_key else 4)}
    leaves = [x.requires_grad_() for x in (*(inputs | raw).values(), state)]
    raw |= {} if bound is None else {"lower_bound": bound}
    name = "naive_gdn_gate" if not per_key else "naive_kda_gate" if bound is None else "naive_kda_lowerbound_gate"
    g = fla_function("ops/kda/gate.py" if per_key else "ops/gated_delta_rule/gate.py", name)(**raw)
    gate = fla.fused_kda_gate if per_key else fla.fused_gdn_gate
    assert_close("gated_delta", gate(**raw), g)
    assert gate(**raw, output_dtype=torch.bfloat16).dtype == torch.bfloat16

    unit = {name: inputs[name] * (inputs[name].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for name in "qk"}
    expected = naive_delta(**inputs | unit | {"g": g, "beta": 2 * inputs["beta"].sigmoid()}, initial_state=state)
    flags = {f"use_{each}_in_kernel": True for each in ("gate", "qk_l2norm", "beta_sigmoid")}
    actual = function(**inputs | raw, **flags, allow_neg_eigval=True, initial_state=state, output_final_state=True)
    assert_close("gated_delta", actual[0], expected[0])
    assert_same_gradients(actual, expected, leaves)


def test_fla_optional_gates_and_mixed_dtypes():
    inputs, _ = delta_inputs(time=9)
    (q, k, v, g, beta), gk = inputs.values(), -torch.rand(2, 9, 4, 12)
    for (out, _), (expected, _) in (
        (fla.chunk_delta_rule(q, k, v, beta), naive_delta(q, k, v, 0 * g, beta)),
        (fla.fused_recurrent_delta_rule(q, k, v), naive_delta(q, k, v, 0 * g, beta**0)),
        (fla.fused_recurrent_gdn(q, k, v, g, gk, beta=beta), naive_delta(q, k, v, gk + g[..., None], beta)),
    ):
        assert_close("gated_delta", out, expected)
    wide, narrow = (fla.fused_recurrent_gdn(q, k, x, g)[0] for x in (v.bfloat16().float(), v.bfloat16()))
    assert torch.equal(narrow, wide.bfloat16())


def test_fla_packed_with_intermediate_states():
    inputs, state = delta_inputs(batch=1, states=3)
    options = {"cu_seqlens": OFFSETS, "cu_seqlens_cpu": OFFSETS, "chunk_size": 32, "return_intermediate_states": True}
    out, final, chunks = fla.chunk_gdn(**inputs, initial_state=state, output_final_state=True, **options)
    expected, last = naive_delta(**tokens(inputs, 2, 70), initial_state=state[2:])
    assert_close("gated_delta", out[:, 2:], expected)
    assert_close("gated_delta", final[1:], torch.cat([state[1:2], last]))
    later = [naive_delta(**tokens(inputs, 2, stop), initial_state=state[2:])[1] for stop in (34, 66)]
    assert_close("gated_delta", chunks, torch.cat([state[::2], *later])[None])


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@pytest.mark.parametrize("function", [fla.fused_recurrent_gated_delta_rule_fwd, fla.fused_recurrent_kda_fwd])
def test_fla_updates_in_place(function, implementation):
    inputs, state = delta_inputs(time=1, per_key="kda" in function.__name__)
    (expected, final), out = naive_delta(**inputs, initial_state=state), torch.empty(2, 1, 4, 10)
    state = state.mT.contiguous()
    with unifops.use(implementation):
        result = function(**inputs, initial_state=state, inplace_final_state=True, state_v_first=True, out=out)
    assert [*map(id, result)] == [id(out), id(state)]
    assert_close("gated_delta", out, expected)
    assert_close("gated_delta", state, final.mT)


@pytest.mark.parametrize("in_place", [True, False])
def test_fla_speculation_through_a_pool(in_place):
    inputs, pool = delta_inputs(batch=1, time=5, per_key=True, states=8)
    slots, before = torch.tensor([[4, 0, 6], [-1, -1, -1], [1, 7, -1]]), pool.clone()
    options = {"cu_seqlens": torch.tensor([0, 3, 3, 5]), "num_accepted_tokens": torch.tensor([2, 0, 1])}
    options |= {"ssm_state_indices": slots, "inplace_final_state": in_place, "output_final_state": True}
    out, kept = fla.fused_recurrent_kda_fwd(**inputs, initial_state=pool, **options)
    for at, (start, source, slot) in enumerate([(0, 0, 4), (0, 0, 0), (0, 0, 6), (3, 1, 1), (3, 1, 7)]):
        expected, state = naive_delta(**tokens(inputs, start, at + 1), initial_state=before[source, None])
        assert_close("gated_delta", out[0, at], expected[0, -1])
        assert_close("gated_delta", kept[slot if in_place else at], state[0])
    untouched = [2, 3, 5] if in_place else [*range(8)]
    assert torch.equal(pool[untouched], before[untouched])


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (fla.chunk_gdn, "cp_context", object()),
        (fla.chunk_gdn, "use_graph", True),
        (fla.chunk_gdn, "head_first", True),
        (fla.chunk_gdn, "chunk_size", 7),
        (fla.chunk_gdn, "chunk_indices", torch.zeros(1, 2)),
        (fla.chunk_gdn, "A_log", torch.ones(4)),
        (fla.chunk_gdn, "use_gate_in_kernel", True),
        (fla.chunk_gdn, "lower_bound", -5.0),
        (fla.chunk_kda, "allow_neg_eigval", True),
        (fla.chunk_kda, "lower_bound", -5.0),
        (fla.fused_recurrent_gdn, "gv", torch.zeros(2, 1, 4, 10)),
        (fla.fused_recurrent_gdn, "beta", torch.zeros(2, 1, 4, 10)),
        (fla.fused_recurrent_kda, "ssm_state_indices", torch.tensor([0, 1])),
        (fla.fused_recurrent_kda_fwd, "ssm_state_indices", torch.tensor([0, 2])),
        (fla.fused_recurrent_kda_fwd, "num_accepted_tokens", torch.tensor([1, 1])),
    ],
)
def test_fla_refuses_by_name(function, name, value):
    inputs, state = delta_inputs(time=1, per_key="kda" in function.__name__)
    before = state.clone()
    with pytest.raises((ValueError, TypeError), match=f"{function.__name__}: .*{name}"):
        function(**inputs | {name: value}, initial_state=state)
    assert torch.equal(state, before)


# The convs and rotation of torch libraries


def naive_conv(x, weight, bias, history):
    """With SiLU, and channels before time."""
    padded = torch.cat([history[..., history.shape[-1] - weight.shape[1] + 1 :], x], -1)
    return functional.silu(functional.conv1d(padded, weight[:, None], bias, groups=len(weight)))


@pytest.mark.parametrize(("shape", "offsets"), [((3, 70), None), ((3, 2), None), ((1, 70), OFFSETS)])
def test_fla_conv(shape, offsets):
    leaves = [torch.randn(size, requires_grad=True) for size in ((*shape, 6), (6, 4), (*shape, 6), (3, 6, 4))]
    x, weight, residual, state = leaves
    options = {"initial_state": state, "output_final_state": True, "activation": "swish", "cu_seqlens": offsets}
    peer = runpy.run_path(fla_file("modules/dynamic_conv/naive.py"))["naive_dynamic_conv1d"]
    # It projects taps from each token. With zero matrices, the taps are the projection's bias.
    expected, final = peer(x, None, torch.zeros(16, 6), torch.zeros(24, 16), weight.flatten(), **options)
    actual = fla.causal_conv1d(x, weight, None, residual, **options)
    assert_close("causal_conv1d", actual[0], expected + residual)
    assert torch.equal(actual[1], final)
    assert torch.equal(fla.causal_conv1d_update_states(x, 4, state, offsets), final)
    assert_same_gradients(actual, (expected + residual, final), leaves)


@pytest.mark.parametrize("shape", [(3, 6), (3, 1, 6), (1, 3, 6), (3, 1, 2, 3)])
def test_fla_conv_update(shape):
    (x, residual), weight, bias, cache = torch.randn(2, *shape), torch.randn(6, 4), torch.randn(6), torch.randn(3, 6, 4)
    before = cache.clone()
    out, returned = fla.causal_conv1d_update(x, cache, residual, weight, bias, "silu")
    assert_close("causal_conv1d", out, naive_conv(x.view(3, 6, 1), weight, bias, before).view(shape) + residual)
    assert returned is cache
    assert torch.equal(cache, torch.cat([before[..., 1:], x.view(3, 6, 1)], -1))


@pytest.mark.parametrize("interleaved", [False, True])
def test_fla_rotary(interleaved):
    peer = fla_function("modules/rotary/ops.py", "rotary_embedding_ref", "rotate_half")
    x, (cos, sin) = torch.randn(1, 70, 2, 12, requires_grad=True), torch.randn(2, 80, 4)
    rows = [5, 6, *range(12, 80)]
    expected = peer(x, cos[rows], sin[rows], interleaved)
    out = fla.rotary_embedding(x, cos, sin, interleaved, False, torch.tensor([5, 0, 12]), OFFSETS)
    assert_close("apply_rope", out, expected)
    assert_same_gradients([out], [expected], [x])

    x = torch.randn(2, 7, 2, 12)
    expected = peer(x, cos[3:10], sin[3:10], interleaved)
    assert fla.rotary_embedding(x, cos, sin, interleaved, inplace=True, seqlen_offsets=3) is x
    assert_close("apply_rope", x, expected)
    with pytest.raises(ValueError, match="80 rows of cos, got 80"):
        fla.rotary_embedding(x, cos, sin, seqlen_offsets=74)


def test_conv_fn():
    leaves = [torch.randn(size, requires_grad=True) for size in ((2, 6, 9), (6, 4), (6,), (2, 6, 3))]
    (x, weight, bias, state), final = leaves, torch.empty(2, 6, 3)
    actual = causal_conv1d.causal_conv1d_fn(x, weight, bias, None, state, True, final, "swish")
    expected = naive_conv(x, weight, bias, state)
    assert_close("causal_conv1d", actual[0], expected)
    assert actual[0].stride() == x.stride()
    assert actual[1] is final
    assert torch.equal(final, x[..., -3:])
    assert_same_gradients(actual, (expected, x[..., -3:]), leaves)


def test_conv_fn_by_sequence():
    x, weight, bias = torch.randn(2, 6, 7), torch.randn(6, 4), torch.randn(6)
    numbers, expected = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, -1, 2, 2, -1, -1]]), torch.zeros(2, 6, 7)
    x.mT[numbers < 0] = torch.nan
    for row, start, stop in ((0, 0, 3), (0, 3, 7), (1, 0, 2), (1, 3, 5)):
        expected[row, :, start:stop] = naive_conv(x[row, :, start:stop], weight, bias, torch.zeros(6, 3))
    assert_close("causal_conv1d", causal_conv1d.causal_conv1d_fn(x, weight, bias, numbers, activation="silu"), expected)
    with pytest.raises(ValueError, match="a break in 1"):
        causal_conv1d.causal_conv1d_fn(x, weight, bias, numbers.abs() * (numbers != 2))
    with pytest.raises(ValueError, match="seq_idx"):
        causal_conv1d.causal_conv1d_fn(x, weight, bias, numbers, return_final_states=True)


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@pytest.mark.parametrize(("length", "ring", "pooled"), [*itertools.product([3, 4, 9], [False, True], [False, True])])
def test_conv_update(length, ring, pooled, implementation):
    weight, bias, history, pool = (
        torch.randn(6, 4),
        torch.randn(6),
        torch.randn(2, 6, length),
        torch.randn(4, 6, length),
    )
    slots, seen, live = torch.tensor([3, -1, 0]).int(), torch.tensor([5, 0, 1]).int(), [0, 2]

    def stored():
        return torch.stack([row.roll(int(at) * ring, -1) for row, at in zip(history, seen[live], strict=True)])

    pool[[3, 0]] = stored()
    state, idle, rows = pool if pooled else stored(), pool[1:3].clone(), [0, 1, 2] if pooled else live
    for time in (1, 1, 1, 2, 5, 11):
        x = torch.randn(3, 6, time)
        options = seen[rows] if ring else None, slots if pooled else None
        with unifops.use(implementation):
            out = causal_conv1d.causal_conv1d_update(x[rows].squeeze(2), state, weight, bias, "silu", *options)
        expected = torch.zeros_like(x)
        expected[live] = naive_conv(x[live], weight, bias, history)
        assert_close("causal_conv1d", out, expected[rows].squeeze(2))
        history, seen = torch.cat([history, x[live]], -1)[..., -length:], seen + time
        assert torch.equal(state[[3, 0]] if pooled else state, stored())
    assert torch.equal(pool[1:3], idle)


@pytest.mark.parametrize("wrong", [{"activation": "relu"}, {"conv_state_indices": torch.tensor([0, 2])}])
def test_a_refused_conv_update_writes_nothing(wrong):
    before = (state := torch.randn(2, 6, 5)).clone()
    with pytest.raises(ValueError, match=next(iter(wrong))):
        causal_conv1d.causal_conv1d_update(torch.randn(2, 6), state, torch.randn(6, 4), **wrong)
    assert torch.equal(state, before)


def test_conv_varlen_states():
    x = torch.randn(70, 6)
    expected = torch.stack([functional.pad(x[:2].T, (3, 0)), torch.zeros(6, 5), x[-5:].T])
    assert torch.equal(causal_conv1d.causal_conv1d_varlen_states(x, OFFSETS, 5), expected)


# mlx-lm


def mlx_inputs(per_key):
    inputs, state = delta_inputs(time=9, per_key=per_key)
    return [mx.array(x.numpy()) for x in (*inputs.values(), state.mT.contiguous())]


@pytest.mark.parametrize("options", [{}, {"lower_bound": -3.0, "allow_neg_eigval": True, "use_kernel": False}])
@pytest.mark.parametrize("per_key", [False, True])
def test_mlx_lm_update_and_its_gradient(per_key, options):
    q, k, v, a, b, state = mlx_inputs(per_key)
    rate, bias = mx.random.normal((4, 1) if per_key else (4,)), mx.random.normal(a.shape[2:])
    mask = mx.arange(9) >= mx.array([[0], [4]])

    def run(module, a):
        unit = module.normalize_qk(q, k, inv_scale=12**-0.5, eps=1e-2)
        out, final = module.gated_delta_update(*unit, v, a, b, rate, bias, state, mask, **options)
        return out * mask[..., None, None] if module is gated_delta else out, final

    for ours, theirs in zip(run(mlx_lm, a), run(gated_delta, a), strict=True):
        assert_close("gated_delta", ours, theirs)
    gradients = (mx.grad(lambda a, module=module: run(module, a)[0].sum())(a) for module in (mlx_lm, gated_delta))
    assert_close("gradients", *gradients)


def test_mlx_lm_gates_and_recurrences():
    q, k, v, a, beta, state = mlx_inputs(per_key=False)
    raw = mx.random.normal((4,)), a, mx.random.normal((4,))
    assert_close("gated_delta", mlx_lm.compute_lower_bound_g(*raw, -3.0), gated_delta.compute_lower_bound_g(*raw, -3.0))
    assert_close("gated_delta", g := mlx_lm.compute_g(*raw), gated_delta.compute_g(*raw))
    inputs = q, k, v, g - 0.2, beta, state
    for function in (mlx_lm.gated_delta_ops, mlx_lm.gated_delta_kernel):
        for ours, theirs in zip(function(*inputs), gated_delta.gated_delta_ops(*inputs), strict=True):
            assert_close("gated_delta", ours, theirs)
    for wide in range(7):
        mixed = [x if at == wide else x.astype(mx.bfloat16) for at, x in enumerate(inputs)]
        ours, theirs = ([x.dtype for x in module.gated_delta_ops(*mixed)] for module in (mlx_lm, gated_delta))
        assert ours == theirs


# Paddle, whose own functions run only on a GPU


def values(tensor):
    return unifops.frameworks()["paddle"].to_numpy(tensor.contiguous()).astype(np.float32)


def paddle_recipe(x, rows, epsilon=0.0):
    """Its kernels multiply by 448 / amax, rounded down to a power of two, and return the reciprocal."""
    codes, scales = np.empty_like(x), np.empty((-(-len(x) // rows), -(-x.shape[1] // 128)), np.float32)
    for down, across in np.ndindex(scales.shape):
        block = np.s_[down * rows : (down + 1) * rows, across * 128 : (across + 1) * 128]
        largest = max(np.abs(x[block]).max(), epsilon)
        factor = 2.0 ** np.floor(np.log2(448 / largest)) if largest else 1.0
        codes[block], scales[down, across] = (x[block] * factor).astype(ml_dtypes.float8_e4m3fn), 1 / factor
    return codes, scales


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("shape", "method", "packed", "epsilon", "scale_shapes"),
    [  # the shapes that Paddle 3.3.1 infers, for the scales of x and of its transpose
        ((640, 384), "1x128", False, 0.0, [[640, 3], [384, 5]]),
        ((640, 384), "1x128", True, 0.0, [[640, 1], [384, 2]]),
        ((640, 384), "128x128", False, 0.01, [[5, 3], [3, 5]]),
        ((640, 384), "128x128", True, 0.0, [[640, 1], [384, 2]]),
        ((130, 640), "1x128", False, 0.0, [[132, 5]]),
        ((130, 640), "1x128", True, 0.0, [[132, 2]]),
        ((132, 200), "1x128", False, 2.0, [[132, 2]]),
    ],
)
def test_paddle_scale_layouts(shape, method, packed, epsilon, scale_shapes, transposed):
    x = paddle.randn(shape) * paddle.logspace(-4, 1, shape[1])
    x[:128, :128] = 0
    x, rows, both = x.astype("bfloat16"), int(method.split("x")[0]), len(scale_shapes) == 2
    options = {"quant_method": method, "using_ue8m0_scale": packed, "output_scale_transpose": transposed}
    results = compat_paddle.fp8_quant_blockwise(x, epsilon, both, **options)
    for codes, scales, size, matrix in zip(
        results[::2], results[1::2], scale_shapes, (values(x), values(x).T)[: both + 1], strict=True
    ):
        assert (codes.dtype, scales.dtype) == (paddle.float8_e4m3fn, paddle.int32 if packed else paddle.float32)
        assert scales.shape == (size[::-1] if transposed else size)
        assert (scales.strides, codes.strides) == ([scales.shape[1], 1], [codes.shape[1], 1])
        expected_codes, expected = paddle_recipe(matrix, rows, epsilon)
        found = np.ascontiguousarray(scales.numpy().T if transposed else scales.numpy())
        if packed:
            found, expected = 2.0 ** (found.view(np.uint8) - 127.0), expected.repeat(rows, 0)
        assert np.array_equal(found[: len(expected), : expected.shape[1]], expected)
        assert np.array_equal(values(codes), expected_codes)
    if both:
        alone = compat_paddle.fp8_quant_blockwise(x, epsilon, True, return_transpose_only=True, **options)
        assert all(np.array_equal(values(a), values(b)) for a, b in zip(alone, results[2:], strict=True))


@pytest.mark.parametrize("shape", [(128, 256), (130, 640), (4096, 7168)], ids=str)
def test_paddle_dequantizes_every_layout_alike(shape):
    rows, x = shape[0], paddle.randn(shape).astype("bfloat16")
    for pow2 in (False, True):
        codes, scales = compat_paddle.fp8_quant_blockwise(x, output_scale_transpose=False, using_pow2_scale=pow2)
        out = compat_paddle.fused_act_dequant(codes, scales)
        assert (out.dtype, out.shape) == (paddle.bfloat16, list(shape))
        expected = values(codes[-128:]) * scales[:rows][-128:].numpy().repeat(128, 1)
        assert np.array_equal(values(out[-128:]), expected.astype(ml_dtypes.bfloat16))
    packed = compat_paddle.fp8_quant_blockwise(x, using_ue8m0_scale=True)[1].T[:rows]
    assert packed.strides == [1, rows + -rows % 4]
    assert np.array_equal(compat_paddle.fused_act_dequant(codes, packed).numpy(), out.numpy())


@pytest.mark.parametrize("wrong", [{"quant_method": "1x32"}, {"output_type": "e5m2"}, {"return_transpose_only": True}])
def test_paddle_refuses_by_name(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        compat_paddle.fp8_quant_blockwise(paddle.ones([128, 128]), **wrong)


def test_paddle_rotary_refuses_a_base_that_its_tables_would_override():
    q, table = paddle.ones([1, 2, 1, 4]), paddle.ones([2, 4])
    with pytest.raises(ValueError, match="rotary_emb_base"):
        compat_paddle.fused_rotary_position_embedding(q, sin=table, cos=table, rotary_emb_base=100.0)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize(("adjacent", "tables"), [(True, None), (True, "paired"), (True, "free"), (False, "free")])
def test_paddle_rotary(adjacent, tables, time_major):
    q, k, positions = paddle.randn([2, 5, 4, 8]), paddle.randn([2, 5, 2, 8]), paddle.randint(0, 7, [2, 5])
    angles = np.arange(7)[:, None] * 100.0 ** -(np.arange(8) // 2 / 4)
    angles = angles + np.arange(8) if tables == "free" else angles
    sin, cos = (paddle.to_tensor(each(angles)[None, :, None], "float32") for each in (np.sin, np.cos))
    given = {"sin": sin, "cos": cos, "position_ids": positions} if tables else {"rotary_emb_base": 100.0}
    order, rows = [1, 0, 2, 3] if time_major else [0, 1, 2, 3], positions if tables else paddle.arange(5)[None]
    q.stop_gradient = False
    *rotated, v = compat_paddle.fused_rotary_position_embedding(
        q.transpose(order), k.transpose(order), use_neox_rotary_style=adjacent, time_major=time_major, **given
    )
    assert v is None
    for x, out in ((k, rotated[1]), (q, rotated[0])):
        pieces = [-x[..., 1::2], x[..., ::2]] if adjacent else [-x[..., 4:], x[..., :4]]
        partners = paddle.stack(pieces, -1 if adjacent else -2).reshape(x.shape)
        expected = (x * cos[0][rows] + partners * sin[0][rows]).transpose(order)
        assert_close("apply_rope", out.numpy(), expected.numpy())
    assert_close("gradients", *(paddle.grad(each.sin().sum(), q)[0].numpy() for each in (out, expected)))
