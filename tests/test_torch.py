"""Gradients, autocast, tracing and devices."""

import contextvars
import io
import math

import numpy as np
import pytest
import torch
from torch.utils import _pytree

import unifops

ROPE = unifops.Rope(4)
MASK = np.array([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0]], dtype=bool)
PADDINGS = {
    "whole": (2, 2, {}, torch.ones(2, 5, dtype=torch.bool)),
    "lengths": (2, 2, {"lengths": [5, 2]}, torch.arange(5) < torch.tensor([[5], [2]])),
    "mask": (2, 2, {"mask": MASK}, torch.from_numpy(MASK)),
    "packed": (1, 3, {"cu_seqlens": [0, 1, 1, 4]}, torch.arange(5)[None] < 4),
}


def conv(x, weight, bias, state, **padding):
    return unifops.causal_conv1d(x, weight, bias, state=state, activation="silu", **padding)


def delta(q, k, v, beta, gate, state, **padding):
    return unifops.gated_delta(q, k, v, beta=beta, log_decay=-gate * gate, state=state, qk_l2norm=True, **padding)


def attend(q, k, v, sinks, keys, values, **padding):
    cache = unifops.KVCache(keys, values, [2, 0, 1][: len(keys)])
    out, cache = unifops.rope_attention(q, k, v, ROPE, cache=cache, sinks=sinks, softcap=3.0, window=3, **padding)
    return out, cache.keys[0, :, :3]


# Axis "b" is the batch, followed by time, and "n" the sequences.
CALLS = {
    "conv": (conv, [("b", 3), (3, 3), (3,), ("n", 2, 3)]),
    "delta": (delta, [("b", 1, 3), ("b", 1, 3), ("b", 2, 2), ("b", 2), ("b", 2), ("n", 2, 3, 2)]),
    "delta per channel": (delta, [("b", 1, 3), ("b", 1, 3), ("b", 1, 2), ("b", 1), ("b", 1, 3), ("n", 1, 3, 2)]),
    "attention": (attend, [("b", 2, 4), ("b", 1, 4), ("b", 1, 2), (2,), ("n", 1, 2, 4), ("n", 1, 2, 2)]),
}


def prepare(name, form="whole", dtype=torch.float32):
    (function, shapes), (batch, sequences, padding, _) = CALLS[name], PADDINGS[form]
    torch.manual_seed(0)
    leading = {"b": (batch, 5), "n": (sequences,)}
    inputs = [torch.randn(*leading.get(first, (first,)), *rest, dtype=dtype) for first, *rest in shapes]
    return lambda *arrays: function(*arrays, **padding), inputs


@pytest.mark.parametrize("form", PADDINGS)
@pytest.mark.parametrize("name", CALLS)
def test_gradients_are_right(name, form):
    function, inputs = prepare(name, form, torch.float64)
    inputs = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)


@pytest.mark.parametrize("form", list(PADDINGS)[1:])
@pytest.mark.parametrize("name", CALLS)
def test_padding_gets_no_gradient_and_its_nan_spoils_none(name, form):
    (function, inputs), padded = prepare(name, form), ~PADDINGS[form][3]
    per_token = [shape[0] == "b" for shape in CALLS[name][1]]

    def gradients():
        leaves = [each.clone().requires_grad_() for each in inputs]
        return torch.autograd.grad(sum(each.sum() for each in function(*leaves)), leaves)

    clean = gradients()
    for each, has_tokens in zip(inputs[:4], per_token, strict=False):  # the test itself squares the gate
        if has_tokens:
            each[padded] = math.nan
    torch.testing.assert_close(gradients(), clean, rtol=0, atol=0)
    assert not any(each[padded].any() for each, has_tokens in zip(clean, per_token, strict=True) if has_tokens)


def test_long_attention_has_the_gradients_of_sdpa():
    torch.manual_seed(0)
    inputs = [torch.randn(1, 700, 2, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    theirs = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), is_causal=True)
    gradients = (torch.autograd.grad(out.square().sum(), inputs) for out in (unifops.attention(*inputs), theirs))
    torch.testing.assert_close(*gradients)


def test_fake_quantize_passes_the_gradient_straight_through():
    x, upstream = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
    out = unifops.fp8_fake_quantize(x, block=(1, 4))
    assert torch.equal(out, unifops.fp8_fake_quantize(x.detach(), block=(1, 4)))
    assert torch.equal(torch.autograd.grad(out, x, upstream)[0], upstream)


def test_fp8_linear_has_gradients():
    codes, scales = unifops.fp8_quantize(torch.randn(6, 8), block=(2, 4))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 8), (6,))]
    assert torch.autograd.gradcheck(lambda x, bias: unifops.fp8_linear(x, codes, scales, bias, block=(2, 4)), inputs)


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_autocast_and_defaults_change_nothing(name, implementation):
    function, inputs = prepare(name, "mask")
    with unifops.use(implementation):
        expected = function(*inputs)
        with torch.autocast("cpu", torch.bfloat16), torch.device("meta"), torch.inference_mode():
            actual = function(*inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_angles_stay_exact_under_autocast():
    with torch.autocast("cpu", torch.bfloat16), unifops.use("reference"):
        out = unifops.apply_rope(torch.tensor([[[[1.0, 0.0]]]]), unifops.Rope(2), [[65536]])
    assert out.ravel().tolist() == pytest.approx([math.cos(65536), math.sin(65536)], abs=1e-7)


@pytest.mark.parametrize("form", PADDINGS)
@pytest.mark.parametrize("name", CALLS)
def test_another_device_gets_its_own_tensors(name, form):
    function, inputs = prepare(name, form)
    for result, expected in zip(function(*(each.to("meta") for each in inputs)), function(*inputs), strict=True):
        assert (result.device.type, result.shape, result.dtype) == ("meta", expected.shape, expected.dtype)


def vmapped(function, inputs):
    return lambda *arrays: tuple(each[0] for each in torch.vmap(function)(*(each[None] for each in arrays)))


TRANSFORMS = {
    "vmap": vmapped,
    "compile": lambda function, inputs: torch.compile(function, backend="aot_eager"),
    "make_fx": lambda function, inputs: torch.fx.experimental.proxy_tensor.make_fx(function)(*inputs),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CALLS)
def test_transforms_see_the_computation(name, transform):
    torch.compiler.reset()
    function, inputs = prepare(name, "lengths")
    others = [each.flip(-1) + 0.1 for each in inputs]
    expected = [function(*others) for _ in range(3)][-1]
    torch.testing.assert_close(TRANSFORMS[transform](function, inputs)(*others), expected, rtol=1e-4, atol=1e-4)


def test_a_cache_is_a_pytree_and_can_be_saved():
    q = torch.randn(1, 3, 1, 4)
    _, cache = unifops.rope_attention(q, q, q, ROPE)
    leaves, structure = _pytree.tree_flatten(cache)
    restored = _pytree.tree_unflatten(leaves, _pytree.treespec_loads(_pytree.treespec_dumps(structure)))
    torch.save(restored, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is unifops.KVCache
    torch.testing.assert_close(loaded[:3], cache[:3])


@pytest.mark.parametrize("padding", [{"lengths": [0]}, {"cu_seqlens": [0]}])
def test_a_call_without_tokens_has_zero_gradients(padding):
    q, k, v = (torch.ones(1, 2, 1, 4, requires_grad=True) for _ in range(3))
    for out, _ in (
        unifops.rope_attention(q, k, v, ROPE, **padding),
        unifops.gated_delta(q, k, v, beta=q[..., 0], **padding),
    ):
        assert not any(each.any() for each in torch.autograd.grad(out.sum(), (q, k, v)))


def test_indices_can_still_be_resized():
    lengths = torch.tensor([1])
    for _ in range(3):
        unifops.causal_conv1d(torch.ones(1, 2, 3), torch.ones(3, 4), lengths=lengths)
    assert lengths.resize_(100).shape == (100,)


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
def test_a_value_behind_a_huge_negative_bias_is_hidden(implementation):
    v, bias = torch.tensor([math.nan, 1.0]).view(1, 2, 1, 1), torch.tensor([[[[torch.finfo().min, 0.0]]]])
    with unifops.use(implementation):
        assert unifops.attention(torch.ones(1, 1, 1, 1), torch.ones(1, 2, 1, 1), v, attn_mask=bias).item() == 1


def test_a_conv_state_may_be_overwritten_before_the_backward_pass():
    weight, state = torch.ones(1, 2, requires_grad=True), torch.full((1, 1, 1), 3.0)
    out, new = unifops.causal_conv1d(torch.full((1, 1, 1), 5.0), weight, state=state)
    state.copy_(new.detach())
    assert torch.autograd.grad(out.sum(), weight)[0].tolist() == [[3, 5]]


@pytest.mark.parametrize("by_backend", [False, True])
def test_a_lowered_matmul_precision_changes_nothing_and_is_left_as_it_was(by_backend):
    x, matmul = torch.randn(256, 256), torch.backends.mkldnn.matmul
    with unifops.use("reference"):
        expected = unifops.linear(x, x)
        try:
            if by_backend:
                matmul.fp32_precision = "bf16"
            else:
                torch.set_float32_matmul_precision("medium")
            assert torch.equal(unifops.linear(x, x), expected)
            assert matmul.fp32_precision == "bf16"
            assert by_backend or torch.get_float32_matmul_precision() == "medium"
        finally:
            torch.set_float32_matmul_precision("highest")


def test_use_reaches_the_thread_that_runs_a_backward_pass():
    """On a GPU that is another thread, which has torch's own thread-local state but an empty context."""
    x = torch.ones(1, 2, 3, requires_grad=True)
    x.register_hook(lambda gradient: contextvars.Context().run(unifops.rms_norm, gradient, torch.ones(3)))
    with unifops.use("reference"), unifops.explain() as report:
        x.sum().backward()
    assert [call.ran for call in report.calls] == ["reference"]
