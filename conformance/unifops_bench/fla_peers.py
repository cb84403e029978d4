"""flash-linear-attention's Triton kernels, which need a GPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
from fla.ops import gated_delta_rule, kda

from unifops_bench import workloads
from unifops_bench.contenders import Contender, Run, Settings, on_framework, require
from unifops_bench.suites import Row
from unifops_bench.workloads import Arrays

NAME = "flash-linear-attention"

_CHUNKED_FROM = 64  # tokens, as in its own layers
_RULES = {
    "head": (gated_delta_rule.fused_recurrent_gated_delta_rule, gated_delta_rule.chunk_gated_delta_rule),
    "channel": (kda.fused_recurrent_kda, kda.chunk_kda),
}


def _conv(work: workloads.Conv) -> Run:
    state = np.pad(work.arrays["state"], ((0, 0), (1, 0), (0, 0))).mT  # channels first, with a slot for every tap
    x, weight, state = on_framework("torch", work.arrays | {"state": state}).values()
    if work.time == 1:
        return lambda: causal_conv1d_update(x, state, weight=weight, activation="silu")[0]
    return lambda: causal_conv1d(x, weight, initial_state=state, output_final_state=True, activation="silu")[0]


def delta(work: workloads.Delta, arrays: Arrays) -> Any:
    trains = isinstance(work, workloads.Training)
    require(work.dtype != "float32" or not (trains or work.time >= _CHUNKED_FROM), "would chunk float32 in TF32")
    rule = _RULES.get(work.gate, _RULES["head"])[trains or work.time >= _CHUNKED_FROM]
    given = {name: arrays[name] for name in ("q", "k", "v", "beta")} | {"g": arrays["log_decay"]}
    states = {"initial_state": arrays.get("state"), "output_final_state": not trains}
    return rule(**given, **states, use_qk_l2norm_in_kernel=work.l2norm)[0]


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    match work := row.workload:
        case workloads.Conv():
            yield Contender(NAME, "torch", partial(_conv, work))
        case workloads.Delta():
            yield Contender(NAME, "torch", lambda: partial(delta, work, on_framework("torch", work.arrays)))
