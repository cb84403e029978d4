"""The ready lists of workloads: those with a speed target on a CPU and on a GPU, and the sweep."""

from typing import NamedTuple

from unifops_bench.shapes import parse
from unifops_bench.workloads import Workload


class Row(NamedTuple):
    """`target` is the ratio to the fastest peer that the row should reach, and `least_share` that of the limit."""

    name: str
    workload: Workload
    target: float | None = None
    least_share: float | None = None

    @classmethod
    def of(cls, shape: str) -> "Row":
        return cls(str(workload := parse(shape)), workload)


TARGETS = [
    Row(name, parse(shape), target)
    for name, shape, target in (
        ("conv, 1024 tokens", "conv", 3),
        ("conv, 1 token", "conv time=1", 2),
        ("delta, 1024 tokens", "delta", 2),
        ("delta, 1 token", "delta time=1", 2),
        ("delta, 1 token, 8 rows", "delta time=1 batch=8", 2),
        ("attention, 1024 tokens", "rope_attention", 1.5),
        ("attention, 1024 tokens, bfloat16", "rope_attention dtype=bfloat16", 2),
        ("attention, 1 token, 4096 keys", "rope_attention time=1 past=4095", 2),
        ("attention, 1 token, 4096 keys, bfloat16", "rope_attention time=1 past=4095 dtype=bfloat16", 2),
        ("fp8 dequantize", "fp8_dequantize", 3),
        ("fp8 quantize", "fp8_quantize", 1.5),
        ("fp8 linear, 1 token, 8 weights", "fp8_linear layers=8", 2),
        ("fp8 linear, 64 tokens", "fp8_linear tokens=64", 1),
        ("fp8 linear, 1024 tokens", "fp8_linear tokens=1024", 1),
        ("training, conv", "train_conv", 2),
        ("training, delta", "train_delta key_heads=32", 4),
        ("training, attention", "train_attention", 1),
        ("training, attention, bfloat16", "train_attention dtype=bfloat16", 1),
        ("model, prefill of 512 tokens", "model", 1.8),
        ("model, decode", "model time=1 past=128", 1.3),
        ("model, decode in fp8", "model time=1 past=128 fp8=true width=3072 depth=4 vocabulary=4096", 2),
    )
]

# What is bound by memory is far larger than a GPU's cache.
GPU_TARGETS = [
    Row(name, parse(f"{shape} dtype=bfloat16"), target, least_share)
    for name, shape, target, least_share in (
        ("conv, 8192 tokens", "conv time=8192", None, 0.85),
        ("conv, 1 token, 64 rows", "conv time=1 batch=64", 1, None),
        ("delta, 8192 tokens", "delta time=8192", 2, None),
        ("delta, 8192 tokens, a gate per channel", "delta time=8192 gate=channel key_heads=32", 1, None),
        ("delta, 1 token, 64 rows", "delta time=1 batch=64", 1, None),
        ("attention, 8192 tokens", "rope_attention time=8192", None, None),
        ("attention, 1 token, 65536 keys", "rope_attention time=1 past=65535", 1, None),
        ("fp8 dequantize", "fp8_dequantize rows=16384", None, 0.85),
        ("fp8 quantize", "fp8_quantize rows=16384", None, 0.85),
        ("fp8 linear, 1 token, 8 weights", "fp8_linear layers=8", 1, None),
        ("fp8 linear, 4096 tokens", "fp8_linear tokens=4096", None, None),
        ("training, conv", "train_conv time=8192", 1, None),
        ("training, delta", "train_delta time=8192", 1, None),
    )
]

_HALVES = "dtype=bfloat16, dtype=float16"
_LAYOUTS = "layout=sliced, layout=transposed"
_PADDED = "batch=4 time=256 padding=left, batch=4 time=256 padding=right"
_PREFILL = f"{_HALVES}, {_LAYOUTS}, {_PADDED}, batch=4 time=256 padding=packed, time=64, time=333, threads=1"
_DECODE = f"{_HALVES}, time=2, time=8, threads=1"
_CODINGS = "block=128x128, block=1x32 pow2=true, block=1xall, block=allxall, format=e5m2, dtype=float32, dtype=float16"

# Each base is run as it is, and then with each of its changes alone.
_CHANGES = {
    "conv": f"{_PREFILL}, channels=1536, time=32768 channels=512",
    "conv time=1": f"{_DECODE}, batch=8, batch=64",
    "delta time=512": f"""{_PREFILL}, key_dim=64 value_dim=64, key_dim=96 value_dim=192 heads=16,
        key_dim=256 value_dim=256 heads=8 key_heads=4, key_heads=4, heads=4 key_heads=2,
        gate=channel key_heads=32, l2norm=true, time=32768 heads=2 key_heads=1""",
    "delta time=1": f"""{_DECODE}, batch=8, batch=64, layers=32, key_dim=64 value_dim=64, key_dim=96 value_dim=192,
        key_dim=256 value_dim=256, gate=channel key_heads=32, l2norm=true layout=sliced""",
    "rope_attention": f"""{_PREFILL}, key_dim=64, key_dim=96, key_dim=192 value_dim=128, key_dim=256 rotary_dim=64,
        key_heads=16, key_heads=2, window=128, key_dim=64 sinks=true, time=256 past=2048,
        time=32768 heads=1 key_heads=1 key_dim=64""",
    "rope_attention time=1 past=4095": f"""{_DECODE}, past=127, past=32767 heads=4 key_heads=2, layers=4,
        batch=8 past=1023, batch=64 past=255, key_dim=64, key_dim=96, key_dim=192 value_dim=128,
        key_dim=256 rotary_dim=64, key_heads=16, key_heads=2, window=128, key_dim=64 sinks=true""",
    "attention layout=transposed": f"dtype=bfloat16, {_PADDED}",
    "attention layout=transposed time=1 past=4095": "dtype=bfloat16, layout=contiguous, time=4",
    "apply_rope": f"{_HALVES}, {_LAYOUTS}, time=1 past=4095, key_dim=256 rotary_dim=64",
    "train_conv": "dtype=bfloat16, layout=transposed, channels=1536",
    "train_delta time=512": "dtype=bfloat16, key_dim=64 value_dim=64, heads=4 key_heads=2, batch=8 time=64",
    "train_attention": "key_dim=64, key_heads=1, window=128, batch=16 time=64, time=4096 heads=4 key_heads=2",
    "fp8_quantize rows=1024": f"{_CODINGS}, layout=transposed, rows=1, threads=1",
    "fp8_dequantize rows=1024": f"{_CODINGS}, layout=transposed, threads=1",
    "fp8_fake_quantize rows=1024": "block=1x32 pow2=true, dtype=float32",
    "fp8_linear layers=4": """tokens=2, tokens=8, block=1x32 pow2=true, block=1xall, format=e5m2, dtype=float32,
        threads=1""",
    "fp8_linear tokens=64": "tokens=16, tokens=333, block=allxall, dtype=float32, dtype=float16, rows=576, threads=1",
}
SWEEP = [Row.of(f"{base} {change}") for base, changes in _CHANGES.items() for change in ("", *changes.split(","))]
