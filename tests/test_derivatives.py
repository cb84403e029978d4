"""Every kind of derivative through the kernels, on every framework. What a kernel lacks comes from the reference."""

import gc
import weakref
from functools import partial

import jax
import mlx.core as mx
import numpy as np
import paddle
import pytest
import torch
from test_torch import CALLS, prepare
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import train_hybrid
import unifops
from unifops.cpu import backward, loader

FRAMEWORKS = unifops.frameworks()
every_call = pytest.mark.parametrize("name", CALLS)


def leaves_of(name, form="mask", dtype=torch.float32):
    function, inputs = prepare(name, form, dtype)
    return function, [each.requires_grad_() for each in inputs]


def loss_of(function):
    return lambda *arrays: sum((each * each).sum() for each in function(*arrays))


def exact(name):
    """The loss's gradient, and its Hessian times the inputs, from the reference in float64."""
    function, inputs = prepare(name, "mask")
    inputs = tuple(each.double() for each in inputs)
    gradients = torch.func.grad(loss_of(function), tuple(range(len(inputs))))
    return torch.func.jvp(gradients, inputs, inputs)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        ours = ours.detach() if isinstance(ours, torch.Tensor) else ours
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=0, atol=1e-4 * float(abs(theirs).max()))


@pytest.fixture
def launched(monkeypatch):
    """The backward kernels that have run."""
    names, launch = [], backward.launch
    monkeypatch.setattr(backward, "launch", lambda name, *rest: (names.append(name), launch(name, *rest)))
    return names


@pytest.mark.filterwarnings("ignore:Input #.* is not a double precision")
@pytest.mark.parametrize("form", ["whole", "packed"])
@every_call
def test_gradcheck_and_gradgradcheck(name, form, launched):
    function, inputs = leaves_of(name, form)
    in_float32 = {"eps": 3e-3, "atol": 2e-3, "rtol": 2e-2, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **in_float32)
    assert launched
    assert torch.autograd.gradgradcheck(function, inputs, **in_float32)
    assert torch.autograd.gradgradcheck(*leaves_of(name, form, torch.float64), fast_mode=True)


@every_call
def test_torch_has_every_derivative(name):
    (function, inputs), (first, second) = leaves_of(name), exact(name)
    loss, places, tangents = loss_of(function), tuple(range(len(inputs))), [each.detach() for each in inputs]
    assert_close(
        torch.autograd.grad(torch.autograd.grad(loss(*inputs), inputs, create_graph=True), inputs, tangents), second
    )
    assert_close(torch.func.grad(loss, places)(*inputs), first)
    assert_close([each[0] for each in torch.vmap(torch.func.grad(loss, places))(*(x[None] for x in inputs))], first)
    batched = torch.autograd.grad(loss(*inputs), inputs, torch.tensor([0.0, 1.0]), is_grads_batched=True)
    assert_close([each[1] for each in batched], first)


def test_a_cotangent_keeps_its_tangent():
    function, inputs = leaves_of("delta")
    loss = loss_of(function)(*inputs)
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(loss, inputs, forward_ad.make_dual(torch.tensor(3.0), torch.tensor(1.0)))
        tangents = [forward_ad.unpack_dual(each).tangent for each in gradients]
    assert_close(tangents, exact("delta")[0])


@pytest.mark.parametrize("reentrant", [False, True])
@every_call
def test_activation_checkpointing(name, reentrant, launched):
    (function, inputs), made = leaves_of(name), []

    def layer(*arrays):
        copies = [each * 1 for each in arrays]
        made.extend(map(weakref.ref, copies))
        return loss_of(function)(*copies)

    loss = checkpoint(layer, *inputs, use_reentrant=reentrant)
    gc.collect()
    assert not any(each() is not None for each in made), "the op kept its inputs alive"
    loss.backward()
    assert launched
    assert_close([each.grad for each in inputs], exact(name)[0])


@every_call
def test_autocast_changes_no_gradient(name):
    function, inputs = leaves_of(name)
    expected = torch.autograd.grad(loss_of(function)(*inputs), inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss_of(function)(*inputs), inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("state_learns", [False, True])
@every_call
def test_a_donated_state_is_still_there_for_the_backward_pass(name, state_learns):
    (function, shapes), (_, inputs) = CALLS[name], prepare(name)
    leaves = [
        each.requires_grad_() for each, shape in zip(inputs, shapes, strict=True) if state_learns or shape[0] != "n"
    ]
    found = [
        torch.autograd.grad(loss_of(partial(function, donate=each))(*inputs), leaves) for each in (False, True, True)
    ]
    torch.testing.assert_close(found[1:], found[:-1], rtol=0, atol=0)


def test_only_the_arguments_are_saved():
    (q, k, v, beta, gate, state), saved = (inputs := leaves_of("delta")[1]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        unifops.gated_delta(q, k, v, beta=beta, decay=gate, state=state)
    assert saved == [each.data_ptr() for each in inputs]


def test_padding_that_is_reused_before_the_backward_pass_changes_nothing():
    x, offsets, positions = torch.randn(1, 6, 1, 4, requires_grad=True), torch.tensor([0, 2, 6]), torch.arange(6)
    out, _ = unifops.rope_attention(x, x, x, unifops.Rope(4), cu_seqlens=offsets, positions=positions)
    expected = torch.autograd.grad(out.sum(), x, retain_graph=True)
    offsets += 10**6
    positions *= 3
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected, rtol=0, atol=0)


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_an_input_that_was_overwritten_raises(framework):
    framework = FRAMEWORKS[framework]

    def loss(x):
        weight = framework.from_numpy(np.ones((3, 2), np.float32))
        out, _ = unifops.causal_conv1d(x, weight)
        weight.add_(weight)
        return out.sum()

    with pytest.raises((RuntimeError, OSError), match=r"modified .*in ?place"):
        framework.gradients(loss, [framework.from_numpy(np.ones((1, 4, 3), np.float32))])


@pytest.mark.parametrize("framework", ["torch", "paddle", "mlx"])
def test_a_gradient_that_the_kernel_lacks_comes_from_the_reference(framework, launched):
    def loss(x, bias, cos, sin):
        turned = unifops.apply_rope(x, unifops.RopeTable(cos, sin))
        return (unifops.attention(turned, x, x, attn_mask=bias) * x).sum()

    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal(shape, np.float32) for shape in ((2, 5, 2, 4), (1, 1, 5, 5), (1, 5, 2), (2, 5, 2))]
    expected = FRAMEWORKS["torch"].gradients(loss, [torch.from_numpy(each).double() for each in inputs])
    with unifops.use("cpu"):
        assert_close(
            FRAMEWORKS[framework].gradients(loss, list(map(FRAMEWORKS[framework].from_numpy, inputs))), expected
        )
    assert len(launched) == 2


def test_a_patched_hybrid_has_the_same_loss_curve(launched):
    with unifops.explain() as report:
        stock, patched = train_hybrid.main(steps=20, rows=2, length=70)
    assert patched == pytest.approx(stock, rel=1e-4)
    assert patched[-1] < patched[0] / 2
    assert {each.ran for each in report.calls} == {"cpu"}
    assert set(launched) == {name for name in loader.KERNELS if "_backward" in name}


def converted(name, framework):
    function, inputs = prepare(name, "mask")
    return loss_of(function), [FRAMEWORKS[framework].from_numpy(each.numpy()) for each in inputs]


@every_call
def test_paddle_refuses_a_second_derivative(name):
    loss, inputs = converted(name, "paddle")
    for each in inputs:
        each.stop_gradient = False
    gradients = paddle.grad(loss(*inputs), inputs, create_graph=True)
    assert_close(gradients, exact(name)[0])
    with pytest.raises((NotImplementedError, OSError), match="no second derivative"):
        (gradients[0].sum() + inputs[0].sum()).backward()


@every_call
def test_paddle_recomputes_and_autocasts(name, launched):
    from paddle.distributed.fleet.utils import recompute

    loss, inputs = converted(name, "paddle")
    for each in inputs:
        each.stop_gradient = False
    with paddle.amp.auto_cast(dtype="bfloat16"):
        recompute(loss, *inputs, preserve_rng_state=False).backward()
    assert launched
    assert_close([each.grad for each in inputs], exact(name)[0])


def dot(a, b):
    return sum((x * y).sum() for x, y in zip(a, b, strict=True))


def row_by_row(vmap, function):
    return lambda *arrays: [each[0] for each in vmap(function)(*(each[None] for each in arrays))]


@every_call
def test_mlx_has_every_derivative(name, launched):
    (loss, inputs), (first, second) = converted(name, "mlx"), exact(name)
    grad = partial(mx.grad, argnums=list(range(len(inputs))))
    for route in (loss, mx.checkpoint(loss)):
        launched.clear()
        assert_close(grad(route)(*inputs), first)
        assert len(launched) == 1
    if name == "conv":  # each fused kernel is a run of the C++ compiler
        assert_close(mx.compile(grad(loss))(*inputs), first)
    assert_close(row_by_row(mx.vmap, grad(loss))(*inputs), first)
    assert_close(row_by_row(mx.vmap, lambda given: mx.vjp(loss, inputs, [given])[1])(mx.array(1.0)), first)
    assert_close(grad(lambda *arrays: dot(grad(loss)(*arrays), inputs))(*inputs), second)
    if name.startswith("delta"):  # the others scatter in the reference's backward pass, for which MLX has no jvp
        assert_close(mx.jvp(grad(loss), inputs, inputs)[1], second)
    assert_close(grad(lambda *arrays: mx.jvp(loss, list(arrays), inputs)[1][0])(*inputs), second)
    along_one = mx.jvp(lambda last: loss(*inputs[:-1], last), inputs[-1:], inputs[-1:])[1]
    assert_close(along_one, [(first[-1].numpy() * np.asarray(inputs[-1])).sum()])


@pytest.mark.parametrize("inner", ["value", "gradient", "jvp"])
def test_an_earlier_transformation_hides_nothing_from_mlx(inner):
    loss, (x, *rest) = converted("conv", "mlx")

    def smooth(x):
        return mx.sin(x * x).sum()

    def outer(x):
        parts = {"value": lambda: mx.value_and_grad(smooth)(x)[0], "gradient": lambda: mx.grad(smooth)(x)}
        return loss(x + parts.get(inner, lambda: mx.jvp(smooth, [x], [x])[1][0])() / 50, *rest)

    assert_close([mx.grad(outer)(x)], [np.asarray(mx.vmap(mx.grad(outer))(x[None])[0])])


def test_jax_has_every_derivative(launched):
    """For one op, as most routes compile the reference."""
    (loss, inputs), (first, second) = converted("conv", "jax"), exact("conv")
    grad = partial(jax.grad, argnums=range(len(inputs)))
    with unifops.use("cpu"):  # which so small a call would not get
        for route in (grad(loss), grad(jax.checkpoint(loss)), row_by_row(jax.vmap, grad(loss))):
            launched.clear()
            assert_close(jax.jit(route)(*inputs), first)
            assert len(launched) == 1
        assert_close(jax.jit(lambda *arrays: jax.jvp(grad(loss), arrays, arrays)[1])(*inputs), second)
        assert_close(jax.jit(grad(lambda *arrays: jax.jvp(loss, arrays, tuple(inputs))[1]))(*inputs), second)
        assert_close(jax.jit(jax.jacfwd(loss, range(len(inputs))))(*inputs), first)


def test_jax_takes_rare_gradients_from_the_reference():
    def loss(x, bias):
        return (unifops.attention(x, x, x, attn_mask=bias) * x).sum()

    inputs = torch.randn(1, 3, 1, 4), torch.randn(1, 1, 3, 3)
    with unifops.use("cpu"):
        found = FRAMEWORKS["jax"].gradients(loss, [jax.numpy.asarray(each.numpy()) for each in inputs])
    assert_close(found, FRAMEWORKS["torch"].gradients(loss, inputs))
