"""`torch.compile`: one graph for every length, which runs the kernels."""

import math
import subprocess
import sys

import pytest
import torch
from test_torch import CALLS, PADDINGS, prepare
from torch._dynamo.testing import CompileCounterWithBackend

import unifops

pytestmark = pytest.mark.filterwarnings("error:Dynamo")
YARN = unifops.Rope(4, scaling={"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16})


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def every_op(x, weight, lengths):
    mixed, conv_state = unifops.causal_conv1d(x, weight, activation="silu", lengths=lengths)
    q, k, v = mixed.unflatten(2, (6, 8)).split(2, dim=2)
    out, state = unifops.gated_delta(q, k, v, beta=q[..., 0].sigmoid(), qk_l2norm=True, lengths=lengths)
    attended, cache = unifops.rope_attention(q, k, v, YARN, lengths=lengths)
    codes, scales = unifops.fp8_quantize(weight.T, block=(1, 16))
    return (
        *(out, state, conv_state, attended, cache.lengths, cache.keys[0]),
        unifops.apply_rope(q, unifops.Rope(q.shape[3], 100.0)),
        unifops.apply_rope(q, unifops.RopeTable(k[:, :, 0, :2], v[:, :, 0, :2], interleaved=True)),
        unifops.attention(q, k, v, window=3, sinks=weight[:2, 0]),
        unifops.fp8_dequantize(codes, scales, block=(1, 16), dtype=torch.bfloat16),
        unifops.fp8_linear(mixed, codes, scales, block=(1, 16)),
        unifops.fp8_fake_quantize(x, block=(2, None), format="e5m2"),
        unifops.rms_norm(unifops.linear(mixed, weight.T), weight[0]),
    )


def inputs_of(batch, time, grad=False):
    lengths = torch.tensor([time] + [1] * (batch - 1))
    return torch.randn(batch, time, 48, requires_grad=grad), torch.randn(48, 4, requires_grad=grad), lengths


def with_gradients(function, inputs):
    results = function(*inputs)
    leaves = [each for each in inputs if each.requires_grad]
    return results, torch.autograd.grad(sum(each.float().sin().sum() for each in results), leaves)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_runs_the_kernels_at_every_length(backend):
    function = compiled(every_op, backend, dynamic=True)
    function(*inputs_of(3, 5))
    for batch, time in (3, 9), (2, 70), (5, 130):
        inputs = inputs_of(batch, time)
        with unifops.explain() as report, torch.compiler.set_stance("fail_on_recompile"):
            results = function(*inputs)
        assert {call.op: call.ran for call in report.calls} == dict.fromkeys(unifops.OPS, "cpu")
        torch.testing.assert_close(results, every_op(*inputs))


def test_training_runs_the_backward_kernels():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(every_op, counter)
    for time in 5, 7, 66:
        inputs = inputs_of(2, time, grad=True)
        with unifops.explain() as report:
            found = with_gradients(function, inputs)
        torch.testing.assert_close(found, with_gradients(every_op, inputs), rtol=1e-4, atol=1e-3)
        backward = {call.op: call.ran for call in report.calls if "with gradients" in call.circumstances}
        assert backward["causal_conv1d"] == backward["gated_delta"] == backward["rope_attention"] == "cpu"
    assert counter.frame_count == 2  # torch fixes the first length that it sees


@pytest.mark.parametrize("form", PADDINGS)
@pytest.mark.parametrize("name", CALLS)
def test_results_and_gradients_are_the_eager_ones(name, form):
    function, inputs = prepare(name, form, torch.float64 if form == "mask" else torch.float32)
    inputs = [each.requires_grad_() for each in inputs]
    first = slice(1 if name == "attention" else 2)  # a traced cache is larger

    def gradients(run):
        return with_gradients(lambda *arrays: run(*arrays)[first], inputs)

    torch.testing.assert_close(gradients(compiled(function)), gradients(function))


def operator_calls(function, *inputs):
    calls = []

    class Spy(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "unifops":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    def backend(graph, examples):
        def run(*arrays):
            with Spy():
                return graph(*arrays)

        return run

    compiled(function, backend)(*inputs)
    return calls


def decode(q, conv_state, state, cache):
    _, conv_state = unifops.causal_conv1d(q[:, :, 0], q[0, 0].T, state=conv_state, donate=True)
    out, state = unifops.gated_delta(q, q, q, beta=q[..., 0], state=state, qk_l2norm=True, donate=True)
    out, cache = unifops.rope_attention(out, q, q, YARN, cache=cache, grow=False, donate=True)
    return out, conv_state, state, cache


def empty_states(capacity=4):
    cache = unifops.KVCache.empty(2, 3, capacity, 8, like=torch.ones(1))
    return torch.zeros(2, 2, 8), torch.zeros(2, 3, 8, 8), cache


def test_opcheck_passes():
    calls = dict(operator_calls(every_op, *inputs_of(2, 5, grad=True)))
    calls |= operator_calls(decode, torch.randn(2, 1, 3, 8), *empty_states())
    assert len(calls) == len(unifops.OPS) + 3
    for operator, args in calls.items():
        # torch cannot compare float8 before and after a call.
        float8 = any(torch.is_tensor(each) and each.dtype == torch.float8_e4m3fn for each in args)
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        args = [each.detach().requires_grad_(each.requires_grad) if torch.is_tensor(each) else each for each in args]
        torch.library.opcheck(operator, tuple(args), test_utils=checks + ["test_schema"] * (not float8))


def test_decoding_updates_donated_states_in_place():
    counter = CompileCounterWithBackend("inductor")
    step, ours, theirs = compiled(decode, counter), empty_states(), empty_states()
    addresses = [each.data_ptr() for each in (*ours[:2], *ours[2][:2])]
    for _ in range(4):
        q = torch.randn(2, 1, 3, 8)
        (out, *ours), (expected, *theirs) = step(q, *ours), decode(q, *theirs)
        torch.testing.assert_close((out, ours), (expected, theirs))
    assert [each.data_ptr() for each in (*ours[:2], *ours[2][:2])] == addresses
    assert step(q, *ours)[0].isnan().all()  # the cache is full
    assert counter.frame_count == 1


@pytest.mark.parametrize("shared", ["same", "broadcast"])
def test_donated_memory_may_be_shared(shared):
    def states():
        conv_state, state, (keys, _, lengths, _) = empty_states()
        values = keys if shared == "same" else torch.zeros(1).expand(keys.shape)
        return conv_state, state, unifops.KVCache(keys, values, lengths)

    q = torch.randn(2, 2, 3, 8)
    torch.testing.assert_close(compiled(decode)(q, *states()), decode(q, *states()))


def test_donated_keys_and_values_that_overlap_unseen_are_refused():
    conv_state, state, cache = empty_states()
    with pytest.raises(ValueError, match="must not overlap"):
        compiled(decode)(torch.randn(2, 1, 3, 8), conv_state, state, cache._replace(values=cache.keys[:]))


def test_a_growing_cache_does_not_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    step = compiled(lambda q, cache: unifops.rope_attention(q, q, q, YARN, cache=cache, donate=True), counter)
    q = torch.randn(1, 10, 2, 8)
    expected, _ = unifops.rope_attention(q, q, q, YARN)
    _, cache = unifops.rope_attention(*[q[:, :3]] * 3, YARN)
    for at in range(3, 10):
        out, cache = step(q[:, at : at + 1].clone(), cache)
        torch.testing.assert_close(out, expected[:, at : at + 1])
    assert counter.frame_count == 2


def test_values_are_clamped_and_padding_may_be_nan():
    x = torch.tensor([[1.0, 2.0, 3.0], [math.nan] * 3])[..., None]
    out, _ = compiled(unifops.causal_conv1d)(x, torch.ones(1, 2), lengths=torch.tensor([9, -1]))
    assert out[..., 0].tolist() == [[1, 3, 5], [0, 0, 0]]


def test_a_list_of_lengths_may_change():
    function = compiled(lambda x, lengths: unifops.causal_conv1d(x, torch.ones(1, 2), lengths=lengths)[0], dynamic=True)
    function(torch.ones(2, 9, 1), [7, 4])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(torch.ones(2, 4, 1), [3, 2])[..., 0].tolist() == [[1, 2, 2, 0], [1, 2, 0, 0]]


def test_packed_scales_work_in_inference_mode():
    round_trip = compiled(lambda scales: unifops.unpack_ue8m0(unifops.pack_ue8m0(scales), 3))
    with torch.inference_mode():
        assert round_trip(torch.tensor([0.5, 1.0, 2.0**100])).tolist() == [0.5, 1.0, 2.0**100]


def test_use_applies_when_the_graph_runs():
    function, x = compiled(lambda x: unifops.rms_norm(x, x[0])), torch.ones(2, 3, dtype=torch.float64)
    function(x)
    with unifops.use("cpu"), pytest.raises(unifops.DeclinedError, match="float64"):
        function(x)


def test_torch_func_works_inside():
    def total(x):
        return unifops.causal_conv1d(x, torch.ones(3, 2), activation="silu")[0].sum()

    x = torch.randn(1, 4, 3)
    torch.testing.assert_close(compiled(torch.func.grad(total))(x), torch.func.grad(total)(x))


def test_it_may_be_the_first_call():
    script = """
import torch, unifops
torch._dynamo.config.error_on_recompile = True
step = torch.compile(lambda q: unifops.rope_attention(q, q, q, unifops.Rope(4))[0], fullgraph=True, backend="eager")
q = torch.randn(1, 3, 1, 4)
out = step(q)
assert torch.equal(out, unifops.rope_attention(q, q, q, unifops.Rope(4))[0])
unifops.rms_norm(q.numpy(), q.numpy()[0, 0, 0])
with unifops.explain() as report:
    step(q)
assert [call.ran for call in report.calls] == ["cpu"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
