"""The torch code that transformers runs on a CPU, called without a model around it."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.integrations import finegrained_fp8, sdpa_attention
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5

from unifops_bench import torch_peers, workloads
from unifops_bench.contenders import Contender, Run, Settings, on_framework, require, require_room_for_scores, tiles
from unifops_bench.suites import Row
from unifops_bench.workloads import Attending, Rotated

_CHUNKED_FROM = 16  # tokens; its models chunk from 2, which is slower
DELTA_RULES = {
    "head": (modeling_qwen3_5.torch_recurrent_gated_delta_rule, modeling_qwen3_5.torch_chunk_gated_delta_rule),
    "channel": (modeling_kimi_linear.recurrent_kimi_delta_attention, modeling_kimi_linear.chunk_kimi_delta_attention),
}


def _conv(work: workloads.Conv) -> Run:
    arrays = {name: each if name == "weight" else each.mT for name, each in work.arrays.items()}
    x, weight, state = on_framework("torch", arrays).values()
    return lambda: modeling_qwen3_5.causal_conv1d_update(x, state, weight, None, "silu").mT


def _delta(work: workloads.Delta) -> Run:
    arrays, rule = work.arrays, DELTA_RULES.get(work.gate, DELTA_RULES["head"])[work.time >= _CHUNKED_FROM]
    if work.gate == "channel":  # Kimi's has no groups of heads
        arrays = arrays | {name: arrays[name].repeat(work.heads // work.key_heads, axis=2) for name in "qk"}
    q, k, v, beta, log_decay, state = on_framework("torch", arrays).values()
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": work.l2norm}
    return lambda: rule(q, k, v, log_decay, beta, **options)[0]


def _rotation(work: Attending | Rotated) -> Callable[..., Any]:
    table = [torch.cat((each, each), dim=-1)[None] for each in torch_peers.angles(work)]
    model = modeling_qwen3_5 if isinstance(work, Rotated) and work.rope.dim < work.key_dim else modeling_qwen3
    return lambda q, k: model.apply_rotary_pos_emb(q, k, *table)


def _apply_rope(work: workloads.ApplyRope) -> Run:
    (x,) = on_framework("torch", {"x": work.arrays["x"].swapaxes(1, 2)}).values()
    rotate, no_keys = _rotation(work), x[:, :0]
    return lambda: rotate(x, no_keys)[0].transpose(1, 2)


def _attention(work: Attending) -> Run:
    if work.sinks or work.out_dim != work.key_dim:
        require_room_for_scores(work, work.batch * work.heads)
    sinks = on_framework("torch", {"sinks": work.arrays["sinks"]}) if work.sinks else {}
    module = SimpleNamespace(num_key_value_groups=work.heads // work.key_heads, training=False, **sinks)
    forward: Any = modeling_gpt_oss.eager_attention_forward if work.sinks else sdpa_attention.sdpa_attention_forward
    mask = torch_peers.additive_mask(work)[None, None] if work.needs_mask or work.sinks else None
    return torch_peers.cached_attention(
        work, _rotation(work), lambda *qkv: forward(module, *qkv, mask, scaling=work.key_dim**-0.5)[0]
    )


def _quantize(work: workloads.Quantize) -> Run:
    require(work.format == "e4m3", "quantizes to e4m3 only")
    config = SimpleNamespace(weight_block_size=tiles(work)[1::2], scale_fmt="ue8m0" if work.pow2 else "float")
    quantizer = finegrained_fp8.Fp8Quantize(SimpleNamespace(quantization_config=config))
    given = on_framework("torch", work.arrays)
    return lambda: quantizer.convert(given)["x"]


def _dequantize(work: workloads.Dequantize) -> Run:
    tiles(work)
    codes, scales = on_framework("torch", work.arrays).values()
    return partial(finegrained_fp8.Fp8Dequantize(None)._dequantize_one, codes, scales, getattr(torch, work.dtype))


_PEERS: dict[str, Callable[[Any], Run]] = {
    "conv": _conv,
    "delta": _delta,
    "apply_rope": _apply_rope,
    "attention": _attention,
    "rope_attention": _attention,
    "fp8_quantize": _quantize,
    "fp8_dequantize": _dequantize,
}


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    transformers.logging.set_verbosity_error()  # it warns that its GPU kernels are missing
    if build := _PEERS.get(row.workload.op):
        yield Contender("transformers", "torch", partial(build, row.workload))
