"""A replayed call skips the checks, so nothing that the checks would have noticed may be missing from its key."""

import contextlib
import gc
import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch

import unifops
from unifops.cpu import plans, replay
from unifops_conformance import conform
from unifops_conformance.subject import Subject, map_arrays


@pytest.fixture
def replays(monkeypatch):
    """The results of the calls that were replayed."""
    results, run = [], plans.Plan.__call__

    def spy(plan, *arguments):
        if (result := run(plan, *arguments)) is not None:
            results.append(result)
        return result

    monkeypatch.setattr(plans.Plan, "__call__", spy)
    return results


def thrice(call):
    return [call() for _ in range(3)][-1]


def assert_like_reference(call):
    actual = call()
    with unifops.use("reference"):
        expected = call()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("op", unifops.OPS)
def test_replayed_calls_conform(monkeypatch, replays, framework, op):
    call = Subject.call

    def decoy(array):
        """Other data at another address. Masks and indices stay, to keep the key."""
        return np.zeros_like(array) if array.dtype.name == "float32" and array.ndim > 2 else deepcopy(array)

    def after_two_decoys(subject, op, arguments):
        for _ in range(2):
            decoys = {name: subject.send(map_arrays(decoy, value)) for name, value in arguments.items()}
            with unifops.use("cpu"), contextlib.suppress(ValueError, TypeError):
                getattr(unifops, op)(**decoys)
        return call(subject, op, arguments)

    monkeypatch.setattr(Subject, "call", after_two_decoys)
    report = conform(framework=framework.name, op=op, implementation="cpu", dtype="float32")
    assert report.ok, str(report)
    assert len(replays) > len(report.results) / 2


def test_indices_changed_in_place_are_seen(framework, array, replays):
    x, weight, lengths = array(2, 3, 5), array(5, 4), framework.from_numpy(np.array([1, 2]))
    thrice(lambda: unifops.causal_conv1d(x, weight, lengths=lengths))
    assert replays
    lengths[0] = 3
    assert_like_reference(lambda: unifops.causal_conv1d(x, weight, lengths=lengths)[0])
    lengths[0] = 4
    with pytest.raises(ValueError, match="lengths"):
        unifops.causal_conv1d(x, weight, lengths=lengths)


def test_a_plan_keeps_its_own_indices(framework, array, replays):
    x, rope, positions = array(1, 3, 2, 8), unifops.Rope(8), framework.from_numpy(np.array([[5, 6, 7]]))
    thrice(lambda: unifops.apply_rope(x, rope, positions))
    same = framework.xp.asarray(positions, copy=True)
    positions[...] = 0
    replays.clear()
    assert_like_reference(lambda: unifops.apply_rope(x, rope, same))
    assert replays


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_mask_that_is_not_keyed_is_read_every_time(framework, array, dtype):
    x, weight, mask = array(1, 3, 5), array(5, 4), framework.from_numpy(np.array([[1, 1, 0]], dtype))
    thrice(lambda: unifops.causal_conv1d(x, weight, mask=mask))
    mask[0, 0] = 0
    assert_like_reference(lambda: unifops.causal_conv1d(x, weight, mask=mask)[0])


def test_an_argument_that_is_cast_is_cast_every_time(array):
    x, weight = array(1, 1, 7), array(7, 4)
    for _ in range(4):
        state = array(1, 3, 7, dtype="float16")
        assert_like_reference(lambda state=state: unifops.causal_conv1d(x, weight, state=state)[0])


def test_one_array_given_twice_and_then_two(array, replays):
    q, k, v = array(1, 5, 2, 6), array(1, 5, 2, 6), array(1, 5, 2, 6)
    thrice(lambda: unifops.attention(q, q, q))
    assert replays
    for _ in range(3):
        assert_like_reference(lambda: unifops.attention(q, k, v))


def test_a_donated_state_that_overlaps_an_input_is_left_alone(array, replays):
    weight, memory = array(9, 4), array(1, 8, 9)
    x, apart, shared = memory[:, :4], memory[:, 5:], memory[:, 3:6]
    assert thrice(lambda: unifops.causal_conv1d(x, weight, state=apart, donate=True))[1] is apart
    assert replays
    assert unifops.causal_conv1d(x, weight, state=shared, donate=True)[1] is not shared


def test_a_read_only_state_is_left_alone():
    x, weight, state = (np.ones(shape, np.float32) for shape in ((1, 1, 11), (11, 4), (1, 3, 11)))
    thrice(lambda: unifops.causal_conv1d(x, weight, state=state, donate=True))
    state.flags.writeable = False
    assert unifops.causal_conv1d(x, weight, state=state, donate=True)[1] is not state


def test_results_share_nothing(array, replays):
    q, rope = array(2, 1, 2, 4), unifops.Rope(4)
    k, v = q + 1, q + 2
    _, cache = thrice(lambda: unifops.rope_attention(q, k, v, rope))
    cache.lengths[...] = cache.keys[...] = 0
    _, again = unifops.rope_attention(q, k, v, rope)
    assert len(replays) >= 2
    assert again.lengths.tolist() == [1, 1]
    assert not cache.keys.any()


def test_equal_options_of_another_type_are_checked(array):
    x, weight = array(1, 1, 3), array(3, 2)
    thrice(lambda: unifops.causal_conv1d(x, weight, dilation=1))
    with pytest.raises(TypeError, match="dilation"):
        unifops.causal_conv1d(x, weight, dilation=True)


def test_torch_modes_and_flags_are_seen():
    x, weight = torch.ones(1, 1, 13), torch.nn.Parameter(torch.ones(13, 2))
    with torch.no_grad():
        for _ in range(2):
            thrice(lambda: unifops.causal_conv1d(x, weight))
        assert unifops.causal_conv1d(torch._neg_view(x), weight)[0].sum() == -13
        assert unifops.causal_conv1d(x.to("meta"), weight.to("meta"))[0].is_meta
    assert unifops.causal_conv1d(x, weight)[0].requires_grad


def test_no_array_is_kept_alive(array, replays):
    x, weight = array(1, 2, 17), array(17, 3)
    watched = [weakref.ref(each) for _ in range(3) for each in (x, weight, *unifops.causal_conv1d(x, weight))]
    assert replays
    replays.clear()
    del x, weight
    gc.collect()
    assert not any(each() is not None for each in watched)


def test_old_keys_are_forgotten(monkeypatch, array, replays):
    monkeypatch.setattr(replay, "_MOST_KEYS", 4)
    q = array(1, 1, 1, 19)
    thrice(lambda: unifops.attention(q, q, q))
    for window in range(1, 9):
        unifops.attention(q, q, q, window=window)
    replays.clear()
    unifops.attention(q, q, q)
    assert not replays


@pytest.mark.parametrize("options", [{"donate": True}, {"grow": False}, {"donate": True, "lengths": [1, 0]}])
@pytest.mark.parametrize("scaling", [None, {"rope_type": "dynamic", "factor": 3.0, "max_position_embeddings": 8}])
def test_a_plan_follows_a_cache_as_it_fills(replays, framework, array, options, scaling):
    rope, indices = unifops.Rope(8, scaling=scaling), lambda *values: framework.from_numpy(np.array(values))
    cache = unifops.KVCache(array(2, 2, 30, 8), array(2, 2, 30, 8), indices(3, 0), indices(100, 7))
    for _ in range(27 if "grow" in options else 45):
        q, k, v = (array(2, 1, 2, 8) for _ in "qkv")
        with unifops.explain():  # which replays nothing
            expected, after = unifops.rope_attention(q, k, v, rope, cache=deepcopy(cache), **options)
        out, cache = unifops.rope_attention(q, k, v, rope, cache=cache, **options)
        for actual, right in zip((out, *cache), (expected, *after), strict=True):
            np.testing.assert_array_equal(actual, right, strict=True)
    assert len(replays) > 12 or scaling
    for lengths in ((-1, 20), (20, cache.keys.shape[2] + 1), (20, 30))[: 2 + ("grow" in options)]:
        with pytest.raises(ValueError, match=r"cache\.lengths|capacity"):
            unifops.rope_attention(q, k, v, rope, cache=cache._replace(lengths=indices(*lengths)), **options)
