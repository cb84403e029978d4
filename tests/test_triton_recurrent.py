"""The Triton kernels of the conv and the delta rule: a sample of the suite, and inputs that aim at their methods."""

import textwrap

import pytest
import torch
from gpu_workloads import blank, conv, delta, launches
from test_triton_interpreted import PRELUDE

import unifops
from unifops.cuda.launch import H200

HELPERS = """
from unittest.mock import patch
from unifops.cuda import delta
from unifops.cuda.launch import A100
from unifops_conformance.cases import batches, conv as conv_cases, delta as delta_cases

torch.manual_seed(0)

def trial_of(op, dtype):
    return Trial(Subject(unifops.registry.load_framework("torch"), "triton"), op, dtype, np.random.default_rng(0))

def always_in_chunks():
    return patch.multiple(delta, _MOST_STEPS=0, _MOST_PACKED_STEPS=0)

def gradients(name, dtype, op, arrays, results, options):
    leaves = {key: each.to(dtype, copy=True).requires_grad_() for key, each in arrays.items()}
    with unifops.use(name):
        returned = op(**leaves, **options)
    weighted = (returned[at] * torch.arange(returned[at].numel()).view_as(returned[at]).sin() for at in results)
    return torch.autograd.grad(sum(each.sum() for each in weighted), list(leaves.values()), materialize_grads=True)

def gradients_match(op, arrays, results=(0, 1), **options):
    found = gradients("triton", torch.float32, op, arrays, results, options)
    for got, right in zip(found, gradients("reference", torch.float64, op, arrays, results, options)):
        torch.testing.assert_close(got.double(), right, rtol=0, atol=2**-16 * max(1, right.abs().max().item()))
"""


@pytest.fixture
def interpreted(python):
    return lambda body: python(PRELUDE + HELPERS + textwrap.dedent(body), TRITON_INTERPRET=1, OPENBLAS_NUM_THREADS=1)


def test_the_conv(interpreted):
    interpreted("""
        conforms(op="causal_conv1d", dtype="float16", case="law/stays_in_bounds/end,law/gradients_agree/packed,silu*")
        conforms(op="causal_conv1d", dtype="float32", case="padding/*no_*,state_with_channels_first/whole")
        with pretend_gpu():
            conforms("cuda", op="causal_conv1d", dtype="bfloat16", case="padding/packed_long,donated/idle_row")

        # Several blocks of channels and groups of taps, and a donated history that more than one tile reads.
        trial = trial_of("causal_conv1d", "float32")
        for time, options in (35, {"width": 6}), (35, {"width": 3, "dilation": 20}), (2, {"width": 3, "dilation": 20}):
            trial(**conv_cases.draw(trial, batches.Batch(1, time), channels=520, **options), donate=True)

        arrays = {"x": torch.randn(1, 30, 300), "weight": torch.randn(300, 6), "state": torch.randn(1, 5, 300)}
        gradients_match(unifops.causal_conv1d, arrays | {"bias": torch.randn(300)}, activation="silu", lengths=[27])
        arrays = {"x": torch.randn(2, 5, 3), "weight": torch.randn(3, 3), "state": torch.randn(2, 18, 3)}
        for results in [0], [1]:
            gradients_match(unifops.causal_conv1d, arrays, results, dilation=9, mask=[[0, 1, 0, 1, 1], [0] * 5])
    """)


def test_the_delta_rule(interpreted):
    interpreted("""
        conforms(op="gated_delta", dtype="float16", case="padding/*no_*,donated/idle_row,l2norm*,option/l2norm")
        conforms(op="gated_delta", dtype="bfloat16", case="law/gradients_agree/packed,strong_decay,no_decay")
        with always_in_chunks(), pretend_gpu():
            conforms("cuda", op="gated_delta", dtype="bfloat16", case="padding/packed,idle_state*,row_of_padding")

        # Each size of chunk and each way to take keys, over several bands and blocks of columns.
        for target, dtype, dims, per_channel in [
            (delta.gpu, "bfloat16", (70, 35), False),
            (delta.gpu, "float16", (130, 4), False),
            (lambda call: A100, "bfloat16", (130, 9), False),
            (lambda call: A100, "float32", (33, 17), False),
            (delta.gpu, "bfloat16", (33, 5), True),
            (delta.gpu, "float32", (300, 4), True),
        ]:
            trial, batch = trial_of("gated_delta", dtype), batches.Batch(1, 72, mask=np.arange(72)[None] % 12 != 5)
            arguments = delta_cases.draw(trial, batch, heads=(1, 1), dims=dims, per_channel=per_channel)
            with patch.object(delta, "gpu", target):
                trial(**arguments, donate=True)

        # One key, rewritten by every token: an output is a sum of 64 writes that all but cancel.
        for dtype in "bfloat16", "float32":
            trial = trial_of("gated_delta", dtype)
            key = np.repeat(trial.normal(1, 1, 1, 16), 128, axis=1)
            beta = trial.uniform(0.8, 1.2, 1, 128, 1, dtype="float32")
            trial(q=key, k=key, v=trial.normal(1, 128, 1, 32), beta=beta, scale=1.0, qk_l2norm=True)

        # A finite token that overflows leaves earlier outputs alone.
        k, v = torch.randn(2, 1, 40, 1, 8)
        k[0, 30], v[0, 30] = 1e30, 1e30
        with unifops.use("triton"):
            out, state = unifops.gated_delta(k, k, v, beta=torch.full((1, 40, 1), 0.1))
        early, _ = unifops.gated_delta(k[:, :30], k[:, :30], v[:, :30], beta=torch.full((1, 30, 1), 0.1))
        torch.testing.assert_close(out[:, :30], early)
        assert not state.isfinite().all()

        # Gradients at gates that no logarithm or quotient could take, and with either cotangent missing.
        for name, gate, results in [
            ("decay", torch.rand(1, 70, 2) * 2 - 1, [0, 1]),
            ("decay", torch.rand(1, 35, 1, 20) * 2 - 1, [0, 1]),
            ("log_decay", torch.rand(1, 70, 1) * -0.1, [1]),
            ("log_decay", torch.rand(1, 20, 1, 20) * -30, [0]),
        ]:
            gate[:, [3, 17]] = 0 if name == "decay" else -torch.inf
            (q, k), heads = torch.randn(2, *gate.shape[:2], 1, 20), gate.shape[:3]
            arrays = {"q": q, "k": k, "v": torch.randn(*heads, 5), "beta": torch.rand(heads), name: gate}
            state = torch.randn(1, heads[2], 20, 5)
            gradients_match(unifops.gated_delta, arrays | {"state": state}, results, qk_l2norm=True)

        # Tokens more than 2^31 elements apart, in memory that is otherwise never touched.
        far = torch.empty(2**31 + 2**28, dtype=torch.bfloat16).as_strided((1, 18, 1, 8), (0, 2**27, 8, 1))
        near = far.copy_(torch.randn(far.shape)).contiguous()
        with unifops.use("triton"):
            for run in (
                lambda x: unifops.gated_delta(x, x, x, beta=x[..., 0], qk_l2norm=True),
                lambda x: unifops.causal_conv1d(x[:, :, 0], near[0, :8, 0, :4]),
            ):
                torch.testing.assert_close(run(far), run(near), rtol=0, atol=0)
    """)


@pytest.mark.parametrize("op", [conv, delta])
@pytest.mark.parametrize(("batch", "time"), [(70_000, 1), (70_000, 20), (1, 5_000_000)])
def test_grids_are_within_cudas_limits(op, batch, time):
    found = launches(lambda: op(batch, time, trains=True), H200)
    assert found
    assert all(each.grid[0] < 2**31 and max(each.grid[1:], default=1) < 2**16 for each in found)


def test_one_sequence_has_a_program_for_nearly_every_multiprocessor():
    assert min(each.grid[0] for each in launches(lambda: delta(1, 8192, trains=True), H200)) >= 128


def test_keys_too_long_for_registers_are_declined():
    k = blank(1, 1, 1, 5000, dtype=torch.float32)
    with pytest.raises(RuntimeError, match="takes keys of up to 4096 channels, not 5000"):
        launches(lambda: unifops.gated_delta(k, k, k, beta=k[..., 0]), H200)
