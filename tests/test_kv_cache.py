import numpy as np
import pytest

import unifops

ROPE = unifops.Rope(8)


def test_empty_is_like_its_model(framework, array):
    cache = unifops.KVCache.empty(2, 3, 5, 8, 4, like=array(1, dtype="float16"))
    assert (tuple(cache.keys.shape), tuple(cache.values.shape)) == ((2, 3, 5, 8), (2, 3, 5, 4))
    assert cache.keys.dtype == cache.values.dtype == framework.dtypes["float16"]
    assert (cache.lengths.tolist(), cache.offsets) == ([0, 0], None)


@pytest.mark.parametrize("donate", [False, True])
def test_keep_last_makes_a_sliding_window(array, donate):
    q, k, v = array(2, 12, 4, 8), array(2, 12, 2, 8), array(2, 12, 2, 8)
    mask = np.arange(12) >= np.array([[0], [7]])
    expected, _ = unifops.rope_attention(q, k, v, ROPE, window=4, mask=mask)
    cache = unifops.KVCache.empty(2, 2, 4, 8, like=q)
    for t in range(12):
        *step, real = (each[:, t : t + 1] for each in (q, k, v, mask))
        out, cache = unifops.rope_attention(*step, ROPE, cache=cache.keep_last(3), mask=real, grow=False, donate=donate)
        np.testing.assert_allclose(out[:, 0], expected[:, t], atol=1e-6)
    assert (cache.lengths.tolist(), cache.offsets.tolist()) == ([4, 4], [8, 1])


def test_a_donated_cache_moves_a_logarithmic_number_of_times(array):
    q, cache, moves = array(1, 1, 1, 8), None, 0
    for _ in range(2000):
        _, grown = unifops.rope_attention(q, q, q, ROPE, cache=cache, donate=True)
        moves, cache = moves + (cache is None or grown.keys is not cache.keys), grown
    assert cache.lengths.tolist() == [2000]
    assert moves <= 13
