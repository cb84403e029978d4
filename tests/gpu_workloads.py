"""Calls at the sizes of real models, on tensors that have no memory, and what ptxas makes of the kernels they launch.

python tests/gpu_workloads.py ['pattern' ...]
"""

import sys
from fnmatch import fnmatchcase
from functools import partial

import torch

import unifops
from unifops.cuda.launch import A100, H200, recorded
from unifops.cuda.resources import resources
from unifops.plugin import GPU

RTX_4090 = GPU(89, 128, 99 << 10)
BF16, F16, F32, BOOL = torch.bfloat16, torch.float16, torch.float32, torch.bool


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def padding(form, batch, time):
    forms = {"lengths": (batch,), "mask": (batch, time), "cu_seqlens": (9,)}
    return {form: blank(*forms[form], dtype=BOOL if form == "mask" else torch.int32)} if form else {}


def train(op, *arrays, **options):
    floats = [each for each in (*arrays, *options.values()) if torch.is_tensor(each) and each.is_floating_point()]
    leaves = [each.requires_grad_() for each in floats]
    out, _ = op(*arrays, **options)
    torch.autograd.grad(out, leaves, torch.empty_like(out))


def conv(batch, time, dtype=BF16, padded=None, trains=False):
    x, weight = blank(batch, time, 8192, dtype=dtype), blank(8192, 4, dtype=dtype)
    options = {"activation": "silu", **padding(padded, batch, time)}
    if time == 1:
        options |= {"state": blank(batch, 3, 8192, dtype=dtype), "donate": True}
    (partial(train, unifops.causal_conv1d) if trains else unifops.causal_conv1d)(x, weight, **options)


def delta(batch, time, dtype=BF16, padded=None, trains=False, per_channel=False, dim=128):
    q, k, v = (blank(batch, time, heads, dim, dtype=dtype) for heads in (16, 16, 32))
    gate, beta = blank(batch, time, 32, *[dim] * per_channel, dtype=F32), blank(batch, time, 32, dtype=dtype)
    options = {"beta": beta, "log_decay": gate, "qk_l2norm": True, **padding(padded, batch, time)}
    if time == 1:
        options |= {"state": blank(batch, 32, dim, dim, dtype=F32), "donate": True}
    (partial(train, unifops.gated_delta) if trains else unifops.gated_delta)(q, k, v, **options)


def quantize(block, op=unifops.fp8_quantize, dtype=BF16, **options):
    op(blank(4096, 7168, dtype=dtype), block=block, **options)


def quantized(block, scales=F32):
    down, across = (-(-size // (step or size)) for size, step in zip((4096, 7168), block, strict=True))
    across = -(-across // 4) if scales is torch.int32 else across
    return blank(4096, 7168, dtype=torch.float8_e4m3fn), blank(down, across, dtype=scales)


def dequantize(block, scales=F32):
    unifops.fp8_dequantize(*quantized(block, scales), block=block, dtype="bfloat16")


def fp8_linear(tokens, block=(128, 128), dtype=BF16, scales=F32):
    unifops.fp8_linear(blank(tokens, 7168, dtype=dtype), *quantized(block, scales), block=block)


def odd_sizes(tokens, dtype):
    codes, scales = unifops.fp8_quantize(blank(1000, 1001, dtype=dtype), block=(128, 128))
    unifops.fp8_linear(blank(tokens, 1001, dtype=dtype), codes, scales, block=(128, 128))


def linear(tokens, dtype=BF16):
    unifops.linear(blank(tokens, 7168, dtype=dtype), blank(4096, 7168, dtype=dtype), blank(4096, dtype=dtype))


def rms_norm(*shape):
    unifops.rms_norm(blank(*shape), blank(shape[-1]), gate=blank(*shape))


def apply_rope(rope):
    unifops.apply_rope(blank(2, 4096, 32, 128), rope, blank(2, 4096, dtype=torch.int64))


def rope_attention(batch, time, heads=(32, 8), dim=128, dtype=BF16, padded=None, rope=None, sinks=False, **options):
    q, k, v = (blank(batch, time, count, dim, dtype=dtype) for count in (*heads, heads[1]))
    options |= padding(padded, batch, time) | ({"sinks": blank(heads[0])} if sinks else {})
    if time < 16:
        options |= {"cache": unifops.KVCache.empty(batch, heads[1], 8192, dim, like=q), "grow": False, "donate": True}
    unifops.rope_attention(q, k, v, rope or unifops.Rope(dim), **options)


def attention(time, dim=128, value_dim=128, mask=None, **options):
    q, k, v = blank(4, time, 32, dim), blank(4, 4096, 8, dim), blank(4, 4096, 8, value_dim)
    masks = {"attn_mask": blank(4, 1, time, 4096, dtype=mask)} if mask else {"key_mask": blank(4, 4096, dtype=BOOL)}
    unifops.attention(q, k, v, **masks, **options)


DYNAMIC = unifops.Rope(128, scaling={"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 4096})

# Between them, these launch every kernel.
USUAL = {
    "conv/prefill": partial(conv, 1, 8192, trains=True),
    "conv/decode": partial(conv, 8, 1),
    "delta/prefill": partial(delta, 1, 8192, trains=True),
    "delta/decode": partial(delta, 8, 1),
    "quantize/1x128": partial(quantize, (1, 128)),
    "quantize/tensor": partial(quantize, (None, None)),
    "dequantize/128x128": partial(dequantize, (128, 128)),
    "fp8_linear/decode": partial(fp8_linear, 1),
    "fp8_linear/prefill": partial(fp8_linear, 4096),
    "rms_norm/heads": partial(rms_norm, 4096, 32, 128),
    "apply_rope/dynamic": partial(apply_rope, DYNAMIC),
    "rope_attention/prefill": partial(rope_attention, 1, 4096),
    "rope_attention/decode": partial(rope_attention, 8, 1),
}
OTHERS = {
    "conv/packed": partial(conv, 1, 8192, padded="cu_seqlens", trains=True),
    "conv/mask/float32": partial(conv, 4, 1000, F32, "mask", trains=True),
    "delta/packed": partial(delta, 1, 8192, padded="cu_seqlens", trains=True),
    "delta/mask/float16": partial(delta, 4, 1000, F16, "mask"),
    "delta/float32": partial(delta, 1, 8192, F32, trains=True),
    "delta/per_channel": partial(delta, 1, 8192, trains=True, per_channel=True),
    "delta/per_channel/float32": partial(delta, 1, 8192, F32, per_channel=True),
    "delta/per_channel/256": partial(delta, 1, 8192, trains=True, per_channel=True, dim=256),
    "delta/4": partial(delta, 1, 8192, trains=True, dim=4),
    "delta/64/mask": partial(delta, 4, 1000, padded="mask", trains=True, dim=64),
    "delta/256": partial(delta, 1, 8192, trains=True, dim=256),
    "delta/256/decode": partial(delta, 8, 1, padded="lengths", dim=256),
    "delta/per_channel/decode": partial(delta, 8, 1, per_channel=True),
    "quantize/128x128": partial(quantize, (128, 128), pow2=True),
    "quantize/128x128/float32": partial(quantize, (128, 128), dtype=F32, format="e5m2"),
    "quantize/1x32": partial(quantize, (1, 32), pow2=True),
    "quantize/rows": partial(quantize, (1, None)),
    "quantize/columns": partial(quantize, (None, 1)),
    "quantize/fake": partial(quantize, (128, 128), unifops.fp8_fake_quantize),
    "dequantize/packed": partial(dequantize, (1, 128), torch.int32),
    "fp8_linear/64": partial(fp8_linear, 64, dtype=F16),
    "fp8_linear/1x32": partial(fp8_linear, 4096, (1, 32), scales=torch.uint8),
    "fp8_linear/rows": partial(fp8_linear, 4096, (1, None)),
    "fp8_linear/float32/decode": partial(fp8_linear, 1, dtype=F32),
    "fp8_linear/float32/prefill": partial(fp8_linear, 4096, dtype=F32),
    "fp8_linear/odd/decode": partial(odd_sizes, 1, BF16),
    "fp8_linear/odd/float32": partial(odd_sizes, 999, F32),
    "fp8_linear/column_scales": partial(fp8_linear, 1, (None, 1)),
    "linear/decode": partial(linear, 1),
    "linear/prefill": partial(linear, 4096),
    "linear/float32": partial(linear, 4096, F32),
    "rms_norm/model": partial(rms_norm, 4096, 7168),
    "apply_rope/interleaved": partial(apply_rope, unifops.Rope(64, interleaved=True)),
    "rope_attention/packed/float16": partial(rope_attention, 1, 4096, dtype=F16, padded="cu_seqlens"),
    "rope_attention/mask/qwen2": partial(rope_attention, 4, 1000, (28, 4), padded="mask"),
    "rope_attention/phi3": partial(rope_attention, 1, 4096, (32, 32), 96),
    "rope_attention/siglip": partial(rope_attention, 1, 1001, (16, 16), 72),
    "rope_attention/float32/phi2": partial(rope_attention, 1, 1001, (32, 32), 80, dtype=F32, window=512),
    "rope_attention/gpt_oss": partial(rope_attention, 1, 4096, (64, 8), 64, sinks=True, window=128),
    "rope_attention/gemma2": partial(rope_attention, 1, 4096, (16, 8), 256, softcap=50, window=1024),
    "rope_attention/qwen3_5": partial(rope_attention, 1, 4096, (16, 2), 256, rope=unifops.Rope(64)),
    "rope_attention/qwen3_5/decode": partial(rope_attention, 1, 1, (16, 2), 256, rope=unifops.Rope(64)),
    "rope_attention/speculation": partial(rope_attention, 8, 4, padded="lengths"),
    "rope_attention/float32/window": partial(rope_attention, 1, 4096, dtype=F32, window=1024),
    "rope_attention/float32/decode": partial(rope_attention, 8, 1, dtype=F32),
    "attention/key_mask": partial(attention, 4096),
    "attention/additive": partial(attention, 4096, mask=BF16),
    "attention/flags": partial(attention, 4096, mask=BOOL),
    "attention/softcap": partial(attention, 4096, softcap=30),
    "attention/latent/decode": partial(attention, 1, 576, 512),
    "attention/latent": partial(attention, 4096, 192, 128),
}


def launches(workload, gpu):
    with unifops.use("triton"), recorded(gpu) as found:
        workload()
    return found


def main(patterns):
    failed = False
    print(f"{'':32}{'':24}{'registers':>16}{'spilled':>9}{'shared':>9}")
    for name, workload in (USUAL | OTHERS).items():
        for gpu in A100, RTX_4090, H200:
            label = f"{name}/sm_{gpu.capability}"
            for launch in launches(workload, gpu) if any(fnmatchcase(label, each) for each in patterns) else ():
                registers, spilled, shared, _ = resources(launch, gpu)
                failed |= (bad := spilled > 0 or shared > gpu.shared_memory)
                print(f"{label:38}{launch.kernel:28}{registers:6}{spilled:9}{shared:9}{'  FAILED' * bad}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))
