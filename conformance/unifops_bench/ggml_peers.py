"""llama.cpp's CPU operators. Its activations are float32 whatever the model's dtype; caches and weights follow that."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import unifops
from unifops.plugin import HostArray
from unifops_bench import ggml, workloads
from unifops_bench.contenders import Contender, Run, Settings, require, require_room_for_scores
from unifops_bench.ggml import Graph, Tensor
from unifops_bench.suites import Row
from unifops_bench.workloads import ROPE_BASE, Attending, Rotated

_HALF_SPLIT = 2  # GGML_ROPE_TYPE_NEOX


def _wide(graph: Graph, array: HostArray) -> Tensor:
    return graph.tensor(array.astype(np.float32, copy=False))


def _run(graph: Graph, out: Tensor, view: Callable[[HostArray], HostArray] = np.asarray) -> Run:
    values, compute = graph.finish(out)
    result = view(values)

    def run() -> HostArray:
        compute()
        return result

    return run


def _conv(graph: Graph, work: workloads.Conv) -> Run:
    """It is given the state already joined to the input, and keeps no new one."""
    x, weight, state = work.arrays.values()
    stream = _wide(graph, np.concatenate([state, x], axis=1).mT)
    return _run(graph, graph.op("silu", graph.op("ssm_conv", stream, _wide(graph, weight))))


def _delta(graph: Graph, work: workloads.Delta) -> Run:
    require(work.key_dim == work.value_dim, "takes one size for keys and values")
    given, groups = work.arrays, work.heads // work.key_heads
    order = np.arange(work.heads).reshape(work.key_heads, groups).T.ravel()  # its head h uses key head h % key_heads
    q, k = (_wide(graph, given[name]) for name in "qk")
    q, k = (graph.op("l2_norm", x, 1e-6) if work.l2norm else x for x in (q, k))
    rest = (given[name].reshape(work.batch, work.time, work.heads, -1) for name in ("v", "log_decay", "beta"))
    inputs = [*(x[:, :, order] for x in rest), given["state"][:, order].mT]
    out = graph.op("gated_delta_net", q, k, *(_wide(graph, x) for x in inputs), 1)
    shape = work.batch, work.time, groups, work.key_heads, work.value_dim
    return _run(graph, out, lambda out_and_state: out_and_state[: given["v"].size].reshape(shape).swapaxes(2, 3))


def _rotated(graph: Graph, work: Rotated, name: str) -> Tensor:
    x, positions = _wide(graph, work.arrays[name]), graph.tensor(np.arange(work.past, work.total, dtype=np.int32))
    return graph.op("rope_ext", x, positions, None, work.rope.dim, _HALF_SPLIT, 0, ROPE_BASE, 1.0, 0.0, 1.0, 0.0, 0.0)


def _apply_rope(graph: Graph, work: workloads.ApplyRope) -> Run:
    return _run(graph, _rotated(graph, work, "x"))


def _attention(graph: Graph, work: Attending) -> Run:
    def heads_first(x: Tensor) -> Tensor:
        return graph.op("permute", x, 0, 2, 1, 3)

    require_room_for_scores(work, 1)
    given = work.arrays
    keys, values = (graph.tensor(given[name][:, :, work.first_seen :]) for name in ("keys", "values"))
    q = _rotated(graph, work, "q") if isinstance(work, Rotated) else _wide(graph, given["q"])
    if isinstance(work, Rotated):
        slots = graph.tensor(np.arange(work.past, work.total) - work.first_seen)
        for cache, new in ((keys, _rotated(graph, work, "k")), (values, _wide(graph, given["v"]))):
            graph.compute(graph.op("set_rows", cache, heads_first(new), slots))
    mask = graph.tensor(np.where(work.visible(), np.float16(0), np.float16(-np.inf)))
    out = graph.op("flash_attn_ext", heads_first(q), keys, values, mask, work.key_dim**-0.5, 0.0, 0.0)
    if work.sinks:
        graph.call("flash_attn_ext_add_sinks", out, _wide(graph, given["sinks"]))
    return _run(graph, out)


def _linear(graph: Graph, work: workloads.Linear) -> Run:
    x, weight = work.dequantized(work.dtype).values()
    return _run(graph, graph.op("mul_mat", graph.tensor(weight), _wide(graph, x)))


_PEERS: dict[str, Callable[[Graph, Any], Run]] = {
    "conv": _conv,
    "delta": _delta,
    "apply_rope": _apply_rope,
    "attention": _attention,
    "rope_attention": _attention,
    "fp8_linear": _linear,
}


def _built(settings: Settings, work: workloads.Workload) -> Run:
    assert settings.ggml
    return _PEERS[work.op](Graph(ggml.load(settings.ggml), unifops.get_num_threads()), work)


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    if (work := row.workload).op in _PEERS:
        narrow = isinstance(work, Attending | workloads.Linear)
        label = "" if work.dtype == "float32" else f", {work.dtype if narrow else 'float32'}"
        yield Contender(f"ggml{label}", "ggml", partial(_built, settings, work))
