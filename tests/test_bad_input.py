"""Bad input gets an error that names the op, the argument, what was expected and what came, and starts no kernel."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import unifops
from unifops import KVCache, Rope, RopeTable
from unifops.cpu import launch


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def cache(lengths, offsets=None, capacity=4):
    return KVCache(ones(2, 2, capacity, 8), ones(2, 2, capacity, 8), lengths, offsets)


HEADS = {"q": ones(2, 3, 4, 8), "k": ones(2, 3, 2, 8), "v": ones(2, 3, 2, 8)}
CODES = {"codes": ones(4, 8, dtype=ml_dtypes.float8_e4m3fn), "scales": ones(4, 2), "block": (1, 4)}
GOOD = {
    "causal_conv1d": {"x": ones(2, 3, 6), "weight": ones(6, 4)},
    "gated_delta": {"q": ones(2, 3, 2, 8), "k": ones(2, 3, 2, 8), "v": ones(2, 3, 4, 5), "beta": ones(2, 3, 4)},
    "fp8_quantize": {"x": ones(4, 8), "block": (1, 4)},
    "fp8_fake_quantize": {"x": ones(4, 8), "block": (1, 4)},
    "fp8_dequantize": CODES,
    "fp8_linear": {"x": ones(3, 8), **CODES},
    "pack_ue8m0": {"scales": ones(4)},
    "unpack_ue8m0": {"packed": ones(2, dtype="int32"), "count": 5},
    "apply_rope": {"x": ones(2, 3, 4, 8), "rope": Rope(8)},
    "attention": HEADS,
    "rope_attention": {**HEADS, "rope": Rope(8)},
}
PACKED = {"x": ones(1, 3, 6)}
BAD = {
    "causal_conv1d": [
        ({"x": [[[1.0]]]}, "x must be an array of a framework that has a unifops plugin, got list"),
        ({"x": ones(3, 6)}, "x must be (batch, time, channels), got (3, 6)"),
        ({"x": ones(2, 3, 6, dtype="int32")}, "x must be float32, bfloat16, float16 or float64, got int32"),
        ({"x": ones(2, 3, 6, dtype="complex64")}, "complex64"),
        ({"weight": ones(4, 6)}, "weight must be (channels=6, width), got (4, 6)"),
        ({"weight": ones(6, 0)}, "width of weight must be at least 1"),
        ({"weight": None}, "weight must be a"),
        ({"bias": ones(5)}, "bias must be (channels=6), got (5,)"),
        ({"state": ones(2, 4, 6)}, "state must be (sequences=2, history=3, channels=6), got (2, 4, 6)"),
        ({"activation": "gelu"}, "activation must be None or 'silu', got 'gelu'"),
        ({"dilation": 0}, "dilation must be from 1"),
        ({"dilation": 1.5}, "dilation must be an integer, got 1.5"),
        ({"dilation": True}, "dilation must be an integer, got True"),
        ({"dilation": 10**30}, "dilation must be from 1"),
        ({"donate": "no"}, "donate must be True or False"),
        ({"lengths": [1, 4]}, "lengths must be from 0 to time=3, got 4"),
        ({"lengths": [-1, 0]}, "lengths must be from 0 to time=3, got -1"),
        ({"lengths": [1, 2**70]}, "lengths must be integers"),
        ({"lengths": [1]}, "lengths must be (batch=2), got (1,)"),
        ({"lengths": [1.0, 2.0]}, "lengths must be integers, got float64"),
        ({"lengths": 2}, "lengths must be a list, or an array of NumPy or"),
        ({"mask": [[1, 1, 2], [1, 0, 0]]}, "mask must be bool, or only 0 and 1, got 2"),
        ({"mask": [[1, 1, math.nan], [1, 0, 0]]}, "mask must be bool, or only 0 and 1, got nan"),
        ({"mask": [[1, 1, 1], [1]]}, "mask must be a rectangular list"),
        ({"mask": ones(2, 2, dtype="bool")}, "mask must be (batch=2, time=3), got (2, 2)"),
        ({"lengths": [1, 1], "mask": ones(2, 3)}, "at most one of lengths, mask and cu_seqlens, got lengths and mask"),
        ({"cu_seqlens": [0, 3]}, "batch must be 1 when cu_seqlens is given, got 2"),
        (PACKED | {"cu_seqlens": []}, "of cu_seqlens must be at least 1"),
        (PACKED | {"cu_seqlens": [1, 3]}, "cu_seqlens[0] must be 0, got 1"),
        (PACKED | {"cu_seqlens": [0, 2, 1]}, "cu_seqlens must be non-decreasing, got 2 and then 1"),
        (PACKED | {"cu_seqlens": [0, 4]}, "cu_seqlens must be from 0 to time=3, got 4"),
        (PACKED | {"cu_seqlens": [0, 1, 3], "state": ones(1, 3, 6)}, "state must be (sequences=2"),
    ],
    "gated_delta": [
        ({"k": ones(2, 3, 2, 7)}, "k must be (batch=2, time=3, key_heads=2, key_dim=8), got (2, 3, 2, 7)"),
        ({"v": ones(2, 3, 4, 5, dtype="float16")}, "v must be float32, got float16"),
        ({"v": ones(2, 3, 3, 5)}, "value_heads of v must be a positive multiple of key_heads=2, got 3"),
        ({"beta": ones(2, 3, 2)}, "beta must be (batch=2, time=3, value_heads=4)"),
        ({"beta": 0.5}, "beta must be a"),
        ({"decay": ones(2, 3, 4), "log_decay": ones(2, 3, 4)}, "at most one of log_decay and decay, got both"),
        ({"log_decay": ones(2, 3, 4, 5)}, "log_decay must be (batch=2, time=3, value_heads=4, key_dim=8)"),
        ({"state": ones(2, 4, 5, 8)}, "state must be (sequences=2, value_heads=4, key_dim=8, value_dim=5)"),
        ({"scale": math.inf}, "scale must be finite in float32, got inf"),
        ({"scale": 10**400}, "scale must be finite"),
        ({"scale": "1"}, "scale must be a number"),
    ],
    "fp8_quantize": [
        ({"x": ones(8)}, "x must be (..., rows, columns), got (8,)"),
        ({"block": 128}, "block must be a pair"),
        ({"block": (0, 4)}, "block must be at least 1, got 0"),
        ({"format": "e3m4"}, "format must be 'e4m3' or 'e5m2', got 'e3m4'"),
        ({"scales": ones(4, 1)}, "scales must be (4, 2) for blocks of 1 x 4 in (4, 8), got (4, 1)"),
    ],
    "fp8_fake_quantize": [({"block": (1, 4, 4)}, "block must be a pair")],
    "fp8_dequantize": [
        ({"codes": ones(4, 8)}, "codes must be float8_e4m3fn, float8_e5m2 or uint8, got float32"),
        ({"codes": ones(4, 8, dtype="uint8")}, "format must be 'e4m3' or 'e5m2' when codes are uint8"),
        ({"format": "e5m2"}, "format must be 'e4m3' or None for float8_e4m3fn codes"),
        ({"scales": ones(4, 2, dtype="int32")}, "scales must be (4, 1) packed as int32"),
        ({"dtype": "int8"}, "dtype must be float32, bfloat16, float16 or float64"),
        ({"dtype": None}, "dtype must be"),
    ],
    "fp8_linear": [
        ({"x": ones(3, 7)}, "codes must be (out_features, in_features=7), got (4, 8)"),
        ({"bias": ones(8)}, "bias must be (out_features=4)"),
    ],
    "pack_ue8m0": [
        ({"scales": ones(4) * 0.007}, "scales must be powers of two"),
        ({"scales": ones(4) * 0}, "scales must be powers of two"),
        ({"scales": -ones(4)}, "scales must be powers of two"),
    ],
    "unpack_ue8m0": [({"count": 9}, "count must be from 0 to 8, got 9")],
    "apply_rope": [
        ({"rope": Rope(16)}, "rope.dim must be at most the head size, dim=8, got 16"),
        ({"rope": (1, 2)}, "rope must be a unifops.Rope or RopeTable, got tuple"),
        ({"positions": ones(3, 2, 3, dtype="int64")}, "positions must be (batch=2, time=3)"),
        ({"positions": ones(2, 3)}, "positions must be integers"),
        ({"rope": RopeTable(ones(1, 3, 4), ones(1, 3, 4)), "positions": [0, 1, 2]}, "positions must be None"),
        ({"rope": RopeTable(ones(1, 3, 8), ones(1, 3, 8))}, "one column per rotated pair"),
        ({"rope": RopeTable(ones(1, 2, 4), ones(1, 2, 4))}, "rope.cos must be"),
    ],
    "attention": [
        ({"q": ones(2, 3, 3, 8)}, "heads of q must be a positive multiple of key_heads=2, got 3"),
        ({"v": ones(2, 4, 2, 8)}, "v must be (batch=2, keys=3"),
        ({"window": 0}, "window must be at least 1"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"softcap": 1e-50}, "softcap must be positive"),
        ({"sinks": ones(2)}, "sinks must be (heads=4)"),
        ({"key_mask": ones(2, 4, dtype="bool")}, "key_mask must be (batch=2, keys=3)"),
        ({"attn_mask": ones(2, 4, 3, 3)}, "attn_mask must be"),
    ],
    "rope_attention": [
        ({"cache": (1, 2, 3)}, "cache must be a unifops.KVCache, got tuple"),
        ({"cache": cache([5, 0])}, "cache.lengths must be from 0 to capacity=4, got 5"),
        ({"cache": cache([0])}, "cache.lengths must be (sequences=2)"),
        ({"cache": cache([0, 0], [0, -1])}, "cache.offsets must be at least 0, got -1"),
        ({"cache": cache([2, 0]), "grow": False, "donate": True}, "capacity must be at least 5 when grow is False"),
        ({"rope": None, "positions": [0, 1, 2]}, "positions must be None when rope is None"),
    ],
}


def send(framework, value):
    if isinstance(value, KVCache | RopeTable):
        return value._make(send(framework, part) for part in value)
    return framework.from_numpy(value) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(("op", "change", "message"), [(op, *row) for op, rows in BAD.items() for row in rows])
def test_is_refused(monkeypatch, framework, op, change, message):
    good, bad = ({name: send(framework, value) for name, value in each.items()} for each in (GOOD[op], change))
    for _ in range(3):  # a plan for the good call must not take the bad one
        getattr(unifops, op)(**good)
    monkeypatch.setattr(launch, "load", lambda kernel: pytest.fail(f"{kernel} was started"))
    with pytest.raises((ValueError, TypeError), match=f"^{op}: .*{re.escape(message)}"):
        getattr(unifops, op)(**good | bad)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((ones(1, 2, 3), torch.ones(3, 4)), "weight must be an array of numpy like x, got torch.Tensor"),
        ((torch.ones(1, 2, 3), ones(3, 4)), "weight must be an array of torch like x, got numpy.ndarray"),
        ((torch.ones(1, 2, 3), torch.ones(3, 4, device="meta")), "weight must be on cpu like x, got meta"),
        ((torch.ones(1, 2, 3), torch.ones(3, 4).to_sparse()), "must be dense"),
        ((np.ma.ones((1, 2, 3)), ones(3, 4)), "x must be an array of a framework"),
        ((ones(1, 2, 3, dtype=">f4"), ones(3, 4)), "x must be float32, bfloat16, float16 or float64, got >f4"),
    ],
)
def test_unsuitable_arrays_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        unifops.causal_conv1d(*arguments)


def test_freed_storage_is_refused():
    x, weight = torch.ones(1, 2, 3), torch.ones(3, 4)
    for _ in range(3):
        unifops.causal_conv1d(x, weight)
    weight.untyped_storage().resize_(0)  # as FSDP does to a sharded parameter
    with pytest.raises(ValueError, match="freed storage"):
        unifops.causal_conv1d(x, weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 7}, "dim must be even"),
        ({"dim": 10**12}, "dim must be from 2 to 65536"),
        ({"base": 0}, "base must be positive"),
        ({"scaling": "yarn"}, "scaling must be a dict"),
        ({"scaling": {"rope_type": "ntk"}}, "got 'ntk'"),
        ({"scaling": {"factor": 2}}, "scaling['rope_type'] must be"),
        ({"scaling": {"rope_type": "linear"}}, "scaling['factor'] must be given"),
        ({"scaling": {"rope_type": "linear", "factor": 2, "fator": 3}}, "unknown ['fator']"),
        ({"scaling": {"rope_theta": 5e5}}, "scaling['rope_theta'] must be equal to base=10000.0"),
        ({"scaling": {"mrope_section": [2, 2, 2]}}, "sum to dim / 2 = 4"),
    ],
)
def test_a_bad_rope_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=f"^Rope: .*{re.escape(message)}"):
        Rope(**{"dim": 8} | arguments)
