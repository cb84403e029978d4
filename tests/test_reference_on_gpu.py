"""What the reference and `sdpa` allocate and upload on a GPU. Meta tensors stand in for sizes, CPU ones for values."""

import math
import weakref

import pytest
import torch
from pretend_gpu import pretend_gpu
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import unifops
from unifops.reference import constants, slabs
from unifops.registry import load_framework

GIB = 2**30
ROPE = unifops.Rope(8)
TORCH = load_framework("torch")


class Watch(TorchFunctionMode):
    """Counts uploads, and the most bytes that new meta tensors hold at once."""

    def __init__(self):
        super().__init__()
        self.uploads, self.peak, self._live = 0, 0, {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        inputs = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        if torch.is_tensor(result) and result.is_meta:
            self.uploads += any(each.is_cpu for each in inputs)
            storage = result.untyped_storage()
            if all(each.untyped_storage() is not storage for each in inputs):
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage), None)
                self.peak = max(self.peak, sum(self._live.values()))
        return result


@pytest.fixture(autouse=True)
def no_constants_yet(monkeypatch):
    monkeypatch.setattr(constants, "_kept", {})


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).bfloat16()


def test_packed_sequences_take_little_more_than_their_cache():
    q, k = meta(1, 512, 8, 4096), meta(1, 512, 8, 4096)
    with unifops.use("sdpa"), Watch() as watch:
        _, cache = unifops.rope_attention(q, k, k, ROPE, cu_seqlens=meta(65, dtype=torch.int32))
    assert watch.peak < 1.25 * (cache.keys.nbytes + cache.values.nbytes)


@pytest.mark.parametrize("implementation", ["reference", "sdpa"])
@pytest.mark.parametrize(
    ("time", "options", "on_host", "limit"),
    [(1, {}, False, 0.4), (1, {}, True, 0.3), (4, {}, False, 0.7), (1, {"window": 512}, False, 0.15)],
)
def test_decode_takes_a_part_of_the_cache(monkeypatch, implementation, time, options, on_host, limit):
    monkeypatch.setattr(TORCH.xp, "overwritable", lambda *arrays: True)  # all meta tensors are at address 0
    q, k = meta(8, time, 32, 128), meta(8, time, 8, 128)
    cache = unifops.KVCache.empty(8, 8, 32768, 128, like=q)  # 1 GiB
    cache = cache._replace(lengths=[32000] * 8) if on_host else cache
    with unifops.use(implementation), Watch() as watch:
        unifops.rope_attention(q, k, k, ROPE, cache=cache, grow=False, donate=True, **options)
    assert watch.peak < limit * GIB


def assert_as_on_the_cpu(monkeypatch, implementation, small, op, *args, **options):
    def call():
        copies, named = tree_map_only(torch.Tensor, torch.clone, (args, options))
        with unifops.use(implementation):
            return op(*copies, **named)

    expected = call()
    monkeypatch.setattr(slabs, "_SMALL", small)
    monkeypatch.setattr(slabs, "_SLABS", 100)
    with pretend_gpu():
        actual = call()
    if op is unifops.rope_attention:
        actual, expected = ((out, cache.lengths, held(cache)) for out, cache in (actual, expected))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def held(cache):
    return [part[row, :, :length] for part in cache[:2] for row, length in enumerate(cache.lengths)]


@pytest.mark.parametrize("small", [1, 1400, 4000], ids=["one head", "two heads", "two rows"])
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize(
    ("implementation", "rows", "options"),
    [
        ("sdpa", 3, {"mask": torch.tensor([[0, 1, 1, 0], [1, 1, 1, 1], [0, 0, 1, 0]]).bool(), "grow": False}),
        ("sdpa", 1, {"cu_seqlens": torch.tensor([0, 0, 2, 3]), "window": 3}),
        ("reference", 3, {"lengths": torch.tensor([3, 0, 4]), "sinks": normal(6)}),
    ],
)
def test_slabs_of_a_cache(monkeypatch, small, donate, implementation, rows, options):
    lengths = torch.tensor([0, 30, 7])
    unused = (torch.arange(40) >= lengths[:, None])[:, None, :, None]
    keys, values = (normal(3, 3, 40, dim).masked_fill(unused, math.nan) for dim in (8, 6))
    q, k, v = normal(rows, 4, 6, 8), normal(rows, 4, 3, 8), normal(rows, 4, 3, 6)
    v[0, 1, 2, 3] = math.nan
    options = options | {"cache": unifops.KVCache(keys, values, lengths), "donate": donate}
    assert_as_on_the_cpu(monkeypatch, implementation, small, unifops.rope_attention, q, k, v, ROPE, **options)


@pytest.mark.parametrize("options", [{}, {"attn_mask": normal(1, 1, 2, 40)}, {"key_mask": normal(3, 40) > 0}])
def test_slabs_of_the_callers_keys(monkeypatch, options):
    q, k, v = normal(3, 2, 6, 8), normal(3, 40, 3, 8), normal(3, 40, 3, 6)
    assert_as_on_the_cpu(monkeypatch, "reference", 1400, unifops.attention, q, k, v, sinks=normal(6), **options)


def test_a_token_with_no_room_is_not_written():
    x, keys = normal(2, 2, 1, 8), normal(2, 1, 3, 8)
    cache = unifops.KVCache(keys.clone(), keys.clone(), torch.tensor([2, 3]))
    with pretend_gpu(), unifops.use("sdpa"):
        _, after = unifops.rope_attention(x, x, x, None, cache=cache, grow=False, donate=True)
    keys[0, :, 2] = x[0, 0]
    assert after.keys is cache.keys
    assert torch.equal(after.keys, keys)


def with_tables(x):
    with unifops.use("reference"):
        rotated = unifops.apply_rope(x, ROPE)
        return unifops.fp8_fake_quantize(rotated.flatten(0, 2), block=(1, 8), pow2=True)


def uploads():
    with Watch() as watch:
        with_tables(meta(1, 3, 2, 8))
    return watch.uploads


def test_constants_are_uploaded_once():
    assert (uploads(), uploads()) == (3, 0)


def test_constants_from_a_capture_are_not_kept(monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(TORCH.triton, "capturing", lambda array: True)
        uploads()
    assert uploads() == 3
    monkeypatch.setattr(TORCH.triton, "capturing", lambda array: True)
    assert uploads() == 0


def test_constants_from_a_trace_are_not_kept():
    with FakeTensorMode():
        with_tables(meta(1, 3, 2, 8))
    assert uploads() == 3


def test_constants_from_inference_mode_serve_gradients():
    x = normal(1, 3, 2, 8).requires_grad_()
    expected = torch.autograd.grad(with_tables(x).sum(), x)
    with pretend_gpu():
        with torch.inference_mode():
            with_tables(x)
        torch.testing.assert_close(torch.autograd.grad(with_tables(x).sum(), x), expected)
