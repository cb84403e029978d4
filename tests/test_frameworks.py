"""What must hold on every framework, and between them."""

import itertools

import jax
import ml_dtypes
import mlx.core as mx
import numpy as np
import paddle
import pytest
import torch
from test_torch import CALLS, PADDINGS, prepare

import unifops

FRAMEWORKS = unifops.frameworks()
SIX = "numpy", "torch", "paddle", "mlx", "onnx", "jax"
HOSTED = "paddle", "mlx", "jax"


def ones(name, *shape, dtype="float32"):
    return FRAMEWORKS[name].from_numpy(np.ones(shape, dtype))


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_fp8_has_the_same_bits_everywhere(format, pow2):
    rng, coding = np.random.default_rng(0), {"block": (3, 128), "format": format}
    x = (rng.standard_normal((64, 1000)) * 10.0 ** rng.integers(-20, 20, (64, 1))).astype(np.float32)
    x[0, :4] = np.inf, -np.inf, -0.0, 1e-30

    def results(name, implementation):
        framework = FRAMEWORKS[name]
        with unifops.use(implementation):
            codes, scales = unifops.fp8_quantize(framework.from_numpy(x), pow2=pow2, **coding)
            stored = unifops.pack_ue8m0(scales) if pow2 else scales
            restored = framework.to_numpy(unifops.fp8_dequantize(codes, stored, **coding))
        return [each.tobytes() for each in (*map(framework.to_numpy, (codes, stored)), np.nan_to_num(restored, nan=7))]

    expected = results("numpy", "cpu")
    for name in SIX:
        for implementation in unifops.implementations("fp8_quantize", FRAMEWORKS[name]):
            if implementation.unavailable("cpu") is None:  # triton has its own tests, in its interpreter
                assert results(name, implementation.name) == expected, (name, implementation.name)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(SIX, 2)))
def test_frameworks_do_not_mix(first, second):
    with pytest.raises(TypeError, match=f"weight must be an array of {first} like x, got"):
        unifops.causal_conv1d(ones(first, 1, 2, 3), ones(second, 3, 4))


@pytest.mark.parametrize(("name", "dtype"), [("onnx", "bfloat16"), ("jax", "float64")])
def test_a_dtype_that_the_framework_lacks_is_refused(name, dtype):
    codes, scales = unifops.fp8_quantize(ones(name, 2, 4), block=(1, 4))
    with pytest.raises(ValueError, match=f"dtype must be .* on {name}, got '{dtype}'"):
        unifops.fp8_dequantize(codes, scales, block=(1, 4), format="e4m3", dtype=dtype)


@pytest.mark.parametrize("name", HOSTED)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_views_and_large_results_reach_the_kernel(name, dtype):
    framework, rng = FRAMEWORKS[name], np.random.default_rng(0)
    fused, weight = rng.standard_normal((3, 700, 1, 3100)).astype(dtype), rng.standard_normal((4, 350)).astype(dtype)

    def run(fused, weight):
        return unifops.causal_conv1d(fused[1, ::2].swapaxes(0, 2).swapaxes(0, 1)[:, ::-1], weight.T)[0]

    with unifops.explain() as report:
        out = run(*map(framework.from_numpy, (fused, weight)))
    assert report.calls[0].ran == "cpu"
    np.testing.assert_array_equal(framework.to_numpy(out), run(fused, weight))


@pytest.mark.parametrize("name", HOSTED)
def test_a_donated_cache_stays_where_it_is_and_spares_earlier_readers(name):
    framework, q = FRAMEWORKS[name], ones(name, 1, 1, 2, 64)
    cache = unifops.KVCache.empty(1, 2, 4096, 64, like=q)
    pending, addresses = cache.values + 0, []  # MLX has not computed this yet, and JAX may not have
    for _ in range(4):
        _, cache = unifops.rope_attention(q, q, q, None, cache=cache, donate=True)
        addresses.append(framework.host.address(cache.values))
    assert len(set(addresses[1:])) == 1
    assert framework.to_numpy(cache.values).sum() == 4 * 2 * 64
    assert not framework.to_numpy(pending).any()


def paddle_gradients(loss, inputs):
    for each in inputs:
        each.stop_gradient = False
    return paddle.grad(loss(*inputs), inputs)


def forced(name, function):
    def run(*arguments):
        with unifops.use(name, fallback=True):
            return function(*arguments)

    return run


def mlx_gradients(loss, inputs):
    return mx.grad(lambda arrays: loss(*arrays))(inputs)


def jax_gradients(loss, inputs):
    return jax.jit(jax.grad(loss, range(len(inputs))))(*inputs)


GRADIENTS = {
    "paddle": paddle_gradients,
    "mlx": mlx_gradients,
    "mlx fast": forced("mx.fast", mlx_gradients),
    "jax": jax_gradients,
    "jax kernel": forced("cpu", jax_gradients),
}


@pytest.mark.parametrize("form", ["mask", "packed"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("route", GRADIENTS)
def test_gradients_are_those_of_torch(route, call, form):
    framework, (function, inputs) = FRAMEWORKS[route.split()[0]], prepare(call, form)
    inputs[0][~PADDINGS[form][3]] = np.nan

    def loss(*arrays):
        return sum((each * each).sum() for each in function(*arrays))

    actual = GRADIENTS[route](loss, [framework.from_numpy(each.numpy()) for each in inputs])
    leaves = [each.requires_grad_() for each in inputs]
    for gradient, expected in zip(actual, torch.autograd.grad(loss(*leaves), leaves), strict=True):
        np.testing.assert_allclose(framework.to_numpy(gradient), expected, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("route", GRADIENTS)
def test_fake_quantize_passes_the_gradient_straight_through(route):
    name = route.split()[0]
    (gradient,) = GRADIENTS[route](lambda x: 3 * unifops.fp8_fake_quantize(x, block=(1, 4)).sum(), [ones(name, 2, 4)])
    assert (FRAMEWORKS[name].to_numpy(gradient) == 3).all()


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("name", "vmap"),
    [("mlx", mx.vmap), ("jax", jax.vmap), ("jax", lambda function: forced("cpu", jax.vmap(function)))],
)
def test_vmap_gives_each_its_own_result(name, vmap, call):
    framework, (function, inputs) = FRAMEWORKS[name], prepare(call, "lengths")
    batches = inputs, [each.flip(-1) for each in inputs]
    actual = vmap(function)(*(framework.from_numpy(torch.stack(pair).numpy()) for pair in zip(*batches, strict=True)))
    for result, *expected in zip(actual, *(function(*batch) for batch in batches), strict=True):
        np.testing.assert_allclose(framework.to_numpy(result), np.stack(expected), atol=1e-5)


@pytest.mark.parametrize(
    "order",
    [
        "unifops torch paddle mlx.core ndonnx jax",
        "jax ndonnx mlx.core paddle torch unifops",
        "paddle unifops jax torch",
    ],
)
def test_all_work_in_one_process_in_any_import_order(python, order):
    python(f"""
        import {", ".join(order.split())}
        import numpy as np

        x, weight = np.ones((1, 256, 2048), np.float32), np.ones((2048, 4), np.float32)
        for framework in [*unifops.frameworks().values()] * 2:
            out, _ = unifops.causal_conv1d(framework.from_numpy(x), framework.from_numpy(weight))
            assert (framework.to_numpy(out)[0, 3:] == 4).all()
    """)


@pytest.mark.parametrize("name", ["mlx", "jax"])
@pytest.mark.parametrize("form", ["mask", "attn_mask", "cu_seqlens"])
def test_vmap_over_the_padding_alone(name, form):
    rng, framework, vmap = np.random.default_rng(0), FRAMEWORKS[name], {"mlx": mx.vmap, "jax": jax.vmap}[name]
    x = rng.standard_normal((1 if form == "cu_seqlens" else 2, 5, 2, 4), np.float32)
    forms = {"mask": rng.random((2, 2, 5)) < 0.6, "attn_mask": rng.random((2, 2, 1, 5, 5)) < 0.6}
    paddings = forms.get(form, np.array([[0, 2, 5], [0, 4, 4]]))

    def attend(x, padding):
        if form == "attn_mask":
            return unifops.attention(x, x, x, attn_mask=padding)
        return unifops.rope_attention(x, x, x, None, window=3, **{form: padding})[0]

    actual = vmap(lambda padding: attend(framework.from_numpy(x), padding))(framework.from_numpy(paddings))
    np.testing.assert_allclose(framework.to_numpy(actual), [attend(x, each) for each in paddings], atol=1e-6)


@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_a_backward_pass_that_saved_a_donated_state_raises(name):
    x, taps, weight = ones(name, 1, 1, 23), ones(name, 23, 4), ones(name, 23)
    weight.requires_grad = True
    for _ in range(4):  # the later calls are replayed
        state = ones(name, 1, 3, 23)
        loss = (weight * state).sum()
        unifops.causal_conv1d(x, taps, state=state, donate=True)
        with pytest.raises(RuntimeError, match=r"(?i)in-?place"):
            loss.backward()


def test_paddle_trains_through_keep_last_in_bfloat16():
    x = paddle.ones([1, 5, 1, 4], "bfloat16")
    x.stop_gradient = False
    unifops.rope_attention(x, x, x, None)[1].keep_last(3).keys.astype("float32").sum().backward()
    assert x.grad.astype("float32")[0, :, 0, 0].tolist() == [0, 0, 1, 1, 1]
