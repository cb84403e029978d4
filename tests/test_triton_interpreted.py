"""The Triton kernels conform in the interpreter, which must be chosen before triton is imported.

The whole suite takes the interpreter many minutes, so this is a sample; docs/cuda.md has the command for all of it.
"""

import re
import textwrap
from pathlib import Path

import pytest

from unifops.cli import main

PRELUDE = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import numpy as np, torch, unifops
from pretend_gpu import pretend_gpu
from unifops_conformance import Outcome, conform
from unifops_conformance.oracle import KVCache, Rope
from unifops_conformance.subject import Subject
from unifops_conformance.trial import Trial

def conforms(device="cpu", **filters):
    report = conform(framework="torch", implementation="triton", device=device, **filters)
    assert report.ok and report.totals.keys() == {{Outcome.PASSED}}, report
"""


@pytest.fixture
def interpreted(python):
    return lambda source: python(PRELUDE + textwrap.dedent(source), TRITON_INTERPRET=1, OPENBLAS_NUM_THREADS=1)


def test_a_sample_of_the_suite_passes(interpreted):
    interpreted("""
        tokenwise = [op for op in unifops.OPS if op not in ("causal_conv1d", "gated_delta")]
        conforms(op=tokenwise, dtype="float16", case="law/stays_in_bounds/end")
        conforms(op="fp8_quantize,fp8_dequantize", dtype="bfloat16", case="block,not_finite,scale_form")
        conforms(op="fp8_linear", dtype="bfloat16", case="scale_form,tokens/1")
        conforms(op="apply_rope,fp8_fake_quantize", dtype="float32", case="law/gradients_agree,angles*")
        conforms(op="attention", dtype="bfloat16", case="scoring/together,attn_mask/bool,*nan*,span/decode_window")
        conforms(op="rope_attention", dtype="float32", case="scoring/scale,rope/dynamic")
        with pretend_gpu():
            conforms("cuda", op=tokenwise, dtype="bfloat16", case="law/matches_the_oracle")
            conforms("cuda", op="rope_attention", dtype="bfloat16", case="fixed_capacity,law/bad_input*,positions")
    """)


def test_what_the_suite_has_no_case_for(interpreted):
    interpreted("""
        subject, random = Subject(unifops.registry.load_framework("torch"), "triton"), np.random.default_rng(0)
        trial = Trial(subject, "attention", "bfloat16", random)

        # Heads too large for a tile, as in latent attention.
        for time in 1, 40:
            trial(q=trial.normal(1, time, 1, 300), k=trial.normal(1, 70, 1, 300), v=trial.normal(1, 70, 1, 260))

        # Keys shared among programs, beside an idle row and with NaN in every unused slot.
        keys = trial.normal(3, 1, 700, 16)
        keys[0, :, 600:], keys[1, :, 2:], keys[2] = np.nan, np.nan, np.nan
        new = {name: trial.normal(3, 1, 1, 16) for name in "qkv"}
        cache = KVCache(keys, keys.copy(), np.array([600, 2, 0]))
        trial.call("rope_attention", **new, rope=Rope(16), cache=cache, lengths=np.array([1, 1, 0]), donate=True)

        # Every 16-bit number, in both formats: at a scale of 1, so that each tie is met, and at one that overflows.
        every = np.arange(1 << 16, dtype=np.uint16).reshape(256, 256)
        for dtype, format in ("float16", "e4m3"), ("bfloat16", "e5m2"):
            for scale in 1, 3e-39:
                scales = np.full((1, 1), scale, np.float32)
                trial.call("fp8_quantize", x=every.view(dtype), block=(None, None), format=format, scales=scales)

        # A rotated query that float16 cannot hold.
        wide = Trial(subject, "rope_attention", "float16", random)
        shape = 1, 2, 1, 2
        wide(q=wide.array(6e4, *shape), k=wide.normal(*shape, std=1e-4), v=wide.normal(*shape), rope=Rope(2))

        # Tokens that do not fit, which only the device can tell.
        with pretend_gpu(), unifops.use("triton"):
            x = torch.ones(1, 3, 1, 4)
            cache = unifops.KVCache.empty(1, 1, 2, 4, like=x)
            out, cache = unifops.rope_attention(x, x, x, None, cache=cache, grow=False, donate=True)
        assert out.isnan().all(3).flatten().tolist() == [False, False, True] and cache.lengths.tolist() == [2]
    """)


def test_the_interpreter_must_be_chosen_in_time(python):
    printed = python(
        """
        import os, sys, torch, unifops
        x = torch.ones(2)
        unifops.rms_norm(x, x)
        assert "triton" not in sys.modules
        import triton
        os.environ["TRITON_INTERPRET"] = "1"
        try:
            with unifops.use("triton"):
                unifops.rms_norm(x, x)
        except RuntimeError as error:
            print(error)
        """,
        TRITON_INTERPRET=None,
    )
    assert "must be set before triton is imported" in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device cuda:99", "finds .* cuda device"),
        ("--device abacus", "torch knows no device abacus"),
        ("--implementation triton", "triton runs on cuda, and on cpu only with TRITON_INTERPRET=1"),
    ],
)
def test_conform_says_what_is_missing(options, message, capsys):
    assert main(["conform", "--framework", "torch", *options.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
