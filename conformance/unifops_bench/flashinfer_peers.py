"""FlashInfer's kernels for the delta rule's prefill, RoPE and attention, which need a GPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import flashinfer
import numpy as np
from flashinfer.gdn_prefill import chunk_gated_delta_rule
from torch import Tensor

from unifops_bench import torch_peers, workloads
from unifops_bench.contenders import Contender, Run, Settings, on_framework, require
from unifops_bench.suites import Row
from unifops_bench.workloads import ROPE_BASE, Attending, Rotated


def _delta(work: workloads.Delta) -> Run:
    """It takes packed tokens, the decay itself, and a state with values before keys."""
    require(work.dtype != "float32" and work.gate != "channel", "takes 16-bit input and a gate per head")
    packed = {name: work.arrays[name][work.real] for name in work.by_token}
    arrays = {name: packed[name] for name in "qkv"} | {"g": np.exp(packed["log_decay"])}
    arrays |= {"beta": packed["beta"].astype(np.float32), "initial_state": work.arrays["state"].mT}
    given = on_framework("torch", arrays | {"cu_seqlens": work.offsets})
    return lambda: chunk_gated_delta_rule(**given, output_final_state=True, use_qk_l2norm_in_kernel=work.l2norm)[0][
        None
    ]


def _attention(work: Attending) -> Run:
    require(work.dtype != "float32" and work.batch == 1 and not work.sinks, "is given one 16-bit row, with no sinks")
    options = {"kv_layout": "HND", "window_left": work.window - 1}
    positions = on_framework("torch", {"at": np.arange(work.past, work.total, dtype=np.int32)})["at"]

    def rotate(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(work, Rotated)
        by_token = (each[0].transpose(0, 1) for each in (q, k))
        q, k = flashinfer.apply_rope_pos_ids(*by_token, positions, rotary_dim=work.rope.dim, rope_theta=ROPE_BASE)
        return q.transpose(0, 1)[None], k.transpose(0, 1)[None]

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Any:
        if work.time == 1:
            return flashinfer.single_decode_with_kv_cache(q[0, :, 0], keys[0], values[0], **options)
        return flashinfer.single_prefill_with_kv_cache(q[0].transpose(0, 1), keys[0], values[0], causal=True, **options)

    return torch_peers.cached_attention(work, rotate, attend)


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    match work := row.workload:
        case workloads.Delta():
            yield Contender("FlashInfer", "torch", partial(_delta, work))
        case Attending():
            yield Contender("FlashInfer", "torch", partial(_attention, work))
