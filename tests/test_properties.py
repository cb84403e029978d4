"""Random shapes, options and masks against the oracle, and what must hold bit for bit on the CPU kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unifops
from unifops_conformance import oracle
from unifops_conformance.subject import Subject
from unifops_conformance.trial import Trial

SIZES = st.sampled_from([1, 2, 7, 16, 24, 33, 64, 96, 128, 130, 256])


def maybe_transposed(draw, array):
    return array.mT.copy().mT if draw(st.booleans()) else array


def conv(draw, trial, batch, time):
    channels, width, dilation = draw(SIZES | st.just(1100)), draw(st.integers(1, 6)), draw(st.integers(1, 3))
    tokens = {"x": maybe_transposed(draw, trial.normal(batch, time, channels))}
    rows = {"state": trial.normal(batch, (width - 1) * dilation, channels)} if draw(st.booleans()) else {}
    options = {"weight": trial.normal(channels, width), "activation": draw(st.sampled_from([None, "silu"]))}
    return tokens | rows, options | {"dilation": dilation}


def delta(draw, trial, batch, time):
    key_heads, key_dim, value_dim = draw(st.integers(1, 2)), draw(SIZES), draw(SIZES)
    heads = key_heads * draw(st.integers(1, 3))
    arrays = {name: trial.normal(batch, time, key_heads, key_dim) for name in "qk"}
    arrays |= {"v": trial.normal(batch, time, heads, value_dim), "beta": trial.uniform(0, 1, batch, time, heads)}
    gate, channels = draw(st.sampled_from(["decay", "log_decay", None])), [key_dim] * draw(st.booleans())
    if gate:
        arrays[gate] = trial.uniform(-1, 0, batch, time, heads, *channels)
    if draw(st.booleans()):
        arrays["state"] = maybe_transposed(draw, trial.normal(batch, heads, key_dim, value_dim, dtype="float32"))
    return arrays, {"qk_l2norm": True}


def attention(draw, trial, batch, time):
    key_heads, dim, value_dim = draw(st.integers(1, 2)), 2 * draw(SIZES), draw(SIZES)
    q = trial.normal(batch, time, key_heads * draw(st.integers(1, 5)), dim)
    arrays = {
        "q": q,
        "k": trial.normal(batch, time, key_heads, dim),
        "v": trial.normal(batch, time, key_heads, value_dim),
    }
    if capacity := draw(st.sampled_from([0, 5, 700])):
        held = (trial.normal(batch, key_heads, capacity, size) for size in (dim, value_dim))
        arrays["cache"] = oracle.KVCache(*held, trial.random.integers(0, capacity + 1, batch))
    rope = oracle.Rope(2 * draw(st.integers(1, dim // 2)), interleaved=draw(st.booleans()))
    return arrays, {"rope": rope, "window": draw(st.none() | st.integers(1, 600))}


STATEFUL = {"causal_conv1d": conv, "gated_delta": delta, "rope_attention": attention}


def new_trial(draw, op, implementation):
    subject = Subject(unifops.frameworks()[draw(st.sampled_from(["numpy", "torch"]))], implementation)
    dtype, seed = draw(st.sampled_from(["float32", "bfloat16", "float16"])), draw(st.integers(0, 99))
    return Trial(subject, op, dtype, np.random.default_rng(seed))


def padded_call(draw, trial):
    batch, time = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 5, 17, 70, 150]))
    arrays, options = STATEFUL[trial.op](draw, trial, batch, time)
    return arrays | {"mask": trial.random.random((batch, time)) < draw(st.sampled_from([0.3, 0.9, 1]))}, options


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@pytest.mark.parametrize("op", STATEFUL)
@settings(max_examples=40)
@given(st.data())
def test_stateful_ops_match_the_oracle(op, implementation, data):
    trial = new_trial(data.draw, op, implementation)
    arrays, options = padded_call(data.draw, trial)
    trial(**arrays, **options, donate=data.draw(st.booleans()))


@pytest.mark.parametrize("implementation", ["cpu", "reference"])
@settings(max_examples=60)
@given(st.data())
def test_fp8_ops_match_the_oracle(implementation, data):
    trial, sizes = new_trial(data.draw, "fp8_quantize", implementation), SIZES | st.sampled_from([300, 2100])
    rows, columns, block = (
        data.draw(SIZES | st.just(300)),
        data.draw(sizes),
        data.draw(st.tuples(*[st.none() | sizes] * 2)),
    )
    coding = {"block": block, "format": data.draw(st.sampled_from(["e4m3", "e5m2"]))}
    codes, scales = trial(x=trial.normal(rows, columns, std=columns**-0.5), pow2=data.draw(st.booleans()), **coding)
    trial.call("fp8_dequantize", codes=codes, scales=scales, dtype=trial.dtype, **coding)
    trial.call(
        "fp8_linear", x=trial.normal(data.draw(st.integers(1, 14)), columns), codes=codes, scales=scales, **coding
    )


@pytest.mark.parametrize("op", STATEFUL)
@settings(max_examples=40)
@given(st.data())
def test_a_row_depends_on_neither_its_batch_nor_the_threads(op, data):
    trial = new_trial(data.draw, op, "cpu")
    arrays, options = padded_call(data.draw, trial)
    real = arrays["mask"][0]

    def alone(name, value):
        if name == "cache":
            return oracle.KVCache(*(part[:1] for part in value[:3]))
        return value[:1] if name == "state" else value[:1, real]

    try:
        unifops.set_num_threads(data.draw(st.integers(2, 7)))
        (out, state), _ = trial.subject.call(op, arrays | options)
        unifops.set_num_threads(1)
        (solo, solo_state), _ = trial.subject.call(
            op, {name: alone(name, each) for name, each in arrays.items()} | options
        )
    finally:
        unifops.set_num_threads(None)
    assert out[0, real].tobytes() == solo.tobytes()
    assert op == "rope_attention" or state[0].tobytes() == solo_state.tobytes()
