"""The reference's shortcuts, at sizes and in circumstances that conformance does not reach."""

import ml_dtypes
import numpy as np
import pytest
import torch

import unifops

FRAMEWORKS = unifops.frameworks()
ROPE = unifops.Rope(8)
pytestmark = pytest.mark.usefixtures("on_the_reference")


@pytest.fixture
def on_the_reference():
    with unifops.use("reference"):
        yield


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def on_the_kernel(op, *args, **options):
    with unifops.use("cpu"):
        return op(*args, **options)


@pytest.mark.parametrize("lengths", [None, [700, 333]])
@pytest.mark.parametrize("dilation", [1, 90])
def test_conv_in_slabs(lengths, dilation):
    x, weight = normal(2, 700, 1000), normal(1000, 4)
    options = {"state": normal(2, 3 * dilation, 1000), "dilation": dilation, "lengths": lengths, "activation": "silu"}
    expected = on_the_kernel(unifops.causal_conv1d, x, weight, **options)
    for actual, wanted in zip(unifops.causal_conv1d(x, weight, **options), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


def test_rope_in_slabs():
    x = normal(2, 701, 50, 12)
    np.testing.assert_allclose(unifops.apply_rope(x, ROPE), on_the_kernel(unifops.apply_rope, x, ROPE), atol=1e-5)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_a_conv_row_has_the_bits_of_its_solo_run(threads):
    x, weight = torch.from_numpy(normal(5, 301, 203)), torch.from_numpy(normal(203, 4))
    with FRAMEWORKS["torch"].with_threads(threads):
        together, _ = unifops.causal_conv1d(x, weight, activation="silu", lengths=[301, 7, 0, 300, 301])
        alone, _ = unifops.causal_conv1d(x[4:], weight, activation="silu")
    assert torch.equal(together[4:], alone)


@pytest.mark.parametrize("name", ["numpy", "torch", "paddle"])
@pytest.mark.parametrize(("format", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)])
def test_a_frameworks_cast_gives_the_codes_of_the_arithmetic(name, format, dtype):
    framework, values = FRAMEWORKS[name], np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    values = values[np.isfinite(values)]
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32([1e-30, 1e9])])

    def codes(last):
        given, one = np.concatenate([x, -x, np.float32([last])])[None], np.ones((1, 1), np.float32)
        given, one = map(framework.from_numpy, (given, one))
        result, _ = unifops.fp8_quantize(given, block=(None, None), format=format, scales=one)
        return framework.to_numpy(result).view(np.uint8)[0, :-1]

    np.testing.assert_array_equal(codes(0), codes(np.nan))


@pytest.mark.parametrize("name", ["numpy", "torch"])
@pytest.mark.parametrize("held", [[3, 3], [5, 2]])
def test_a_donated_cache_is_appended_to_in_place_unless_that_is_unsafe(name, held):
    framework = FRAMEWORKS[name]
    q, both = framework.from_numpy(normal(2, 1, 1, 8)), framework.from_numpy(normal(2, 2, 1, 6, 8))

    def in_place(keys, values):
        cache = unifops.KVCache(keys, values, held)
        expected, _ = unifops.rope_attention(q, q, q, ROPE, cache=cache)
        out, cache = unifops.rope_attention(q, q, q, ROPE, cache=cache, donate=True)
        np.testing.assert_array_equal(out, expected)
        return cache.keys is keys, cache.values is values

    assert in_place(both[0], both[1]) == (True, True)
    assert in_place(both[0], both[0]) == (False, False)
    assert in_place(framework.xp.broadcast_to(both[0, :1], both.shape[1:]), both[1]) == (False, True)


@pytest.mark.parametrize("window", [None, 40])
def test_ragged_decoding_over_long_caches(window):
    q, keys, held = normal(3, 1, 2, 8), normal(3, 2, 900, 8), np.array([800, 30, 500])
    keys = np.where(np.arange(900)[:, None] < held[:, None, None, None], keys, np.nan)
    options = {"cache": unifops.KVCache(keys, keys, held), "lengths": [1, 0, 1], "window": window}
    expected, _ = on_the_kernel(unifops.rope_attention, q, q, q, ROPE, **options)
    np.testing.assert_allclose(unifops.rope_attention(q, q, q, ROPE, **options)[0], expected, atol=1e-5)


def test_a_cache_from_inference_mode_can_be_donated_outside_it():
    q = torch.ones(1, 1, 1, 8)
    with torch.inference_mode():
        cache = unifops.KVCache.empty(1, 1, 4, 8, like=q)
    assert torch.equal(unifops.rope_attention(q, q, q, None, cache=cache, donate=True)[0], q)


@pytest.mark.parametrize(
    ("name", "implementation"), [("numpy", "reference"), ("torch", "reference"), ("mlx", "mx.fast")]
)
@pytest.mark.parametrize("window", [None, 5])
def test_nan_reaches_just_the_queries_that_see_it(name, implementation, window):
    framework, q, (k, v) = FRAMEWORKS[name], normal(1, 140, 4, 8), normal(2, 1, 150, 2, 8)
    q[0, 0, 0, 0] = k[0, 135, 0, 1] = v[0, 12, 1, 2] = np.nan
    with unifops.use(implementation):
        out = unifops.attention(*map(framework.from_numpy, (q, k, v)), window=window)
    np.testing.assert_allclose(out, on_the_kernel(unifops.attention, q, k, v, window=window), atol=1e-5)
