"""ONNX Runtime's fused nodes, and our graphs. Outputs are bound beforehand, and states are overwritten."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import ndonnx
import numpy as np
import onnxruntime
from onnx import helper

import unifops
import unifops_onnx
from unifops.plugin import HostArray
from unifops_bench import ours, workloads
from unifops_bench.contenders import Contender, Run, Settings, aligned_copy, on_framework, require
from unifops_bench.suites import Row
from unifops_bench.workloads import Arrays, Attending, Conv, Delta, Rotated, Sequences

_CPU = ["CPUExecutionProvider"]
_DOMAIN = "com.microsoft"


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = unifops.get_num_threads(), 4
    return options


@lru_cache(1)
def _session(model: bytes) -> onnxruntime.InferenceSession:
    """Layers share it, or each one's threads would spin against the next one's."""
    return onnxruntime.InferenceSession(model, _options(), providers=_CPU)


def _bound(session: onnxruntime.InferenceSession, arrays: Arrays, results: Arrays, out: HostArray) -> Run:
    binding = session.io_binding()
    for bind, named in ((binding.bind_input, arrays), (binding.bind_output, results)):
        for name, each in named.items():
            bind(name, "cpu", 0, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape, each.ctypes.data)
    # The first call gives its scratch back, so that the second shows how much memory it takes.
    first = [onnxruntime.RunOptions()]
    first[0].add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(keep_alive: object = (arrays, results)) -> HostArray:
        session.run_with_iobinding(binding, first.pop() if first else None)
        return out

    return run


def _node(
    op: str,
    inputs: list[Any],
    like: HostArray,
    states: list[int],
    view: Callable[[HostArray], HostArray] = np.asarray,
    **attributes: Any,
) -> Run:
    """A session of one node. Its first output is shaped `like`; the others overwrite the inputs at `states`."""
    arrays = {f"in{index}": aligned_copy(each) for index, each in enumerate(inputs) if each is not None}
    results = {"out": aligned_copy(like)} | {f"next{index}": arrays[f"in{index}"] for index in states}
    names = [f"in{index}" if each is not None else "" for index, each in enumerate(inputs)]

    def described(named: Arrays) -> list[Any]:
        kind = helper.np_dtype_to_tensor_dtype
        return [helper.make_tensor_value_info(name, kind(each.dtype), each.shape) for name, each in named.items()]

    node = helper.make_node(op, names, list(results), domain=_DOMAIN, **attributes)
    graph = helper.make_graph([node], op, described(arrays), described(results))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return _bound(_session(model), arrays, results, view(results["out"]))


def matmul(a: HostArray, b: HostArray) -> Run:
    """For square matrices, to find the machine's limit."""
    return _node("FusedMatMul", [a, b], a, [])


def _merged_heads(x: HostArray) -> HostArray:
    return x.reshape(*x.shape[:2], -1)


def _conv(work: Conv) -> Run:
    x, weight, state = work.arrays.values()
    inputs = [x.mT, weight[:, None], None, state.mT]
    return _node("CausalConvWithState", inputs, x.mT, [3], np.matrix_transpose, activation="silu")


def _conv_channels_last(work: Conv) -> Run:
    x, weight, state = work.arrays.values()
    return _node("CausalConvWithState", [x, weight[:, None], None, state], x, [3], activation="silu", channels_last=1)


def _packed_conv(work: Conv) -> Run:
    x, weight, state = work.arrays.values()
    inputs = [x[work.real], weight[:, None], work.offsets.astype(np.int32), None, state.mT]
    return _node("VarlenCausalConvWithState", inputs, x[work.real], [4], lambda out: out[None], activation="silu")


def _linear_attention(work: Delta) -> Run:
    require(not work.l2norm, "does not normalise q and k")
    q, k, v, beta, log_decay = (_merged_heads(work.arrays[name]) for name in work.by_token)
    gate, rule = (None, "delta") if work.gate == "none" else (log_decay, "gated_delta")
    heads: dict[str, Any] = {"q_num_heads": work.key_heads, "kv_num_heads": work.heads}
    return _node("LinearAttention", [q, k, v, work.arrays["state"], gate, beta], v, [3], update_rule=rule, **heads)


def _gated_delta_net(work: Delta) -> Run:
    q, k, v, beta, log_decay = (work.arrays[name][work.real] for name in work.by_token)
    inputs = [q, k, v, work.offsets.astype(np.int32), log_decay, beta.astype(np.float32), work.arrays["state"].mT]
    return _node("GatedDeltaNet", inputs, v, [6], lambda out: out[None], qk_l2_norm=int(work.l2norm))


def _rotary_embedding(work: workloads.ApplyRope) -> Run:
    x, positions = work.arrays.values()
    inputs = [_merged_heads(x), positions, *work.table(0)]
    return _node("RotaryEmbedding", inputs, inputs[0], [], num_heads=work.heads, rotary_embedding_dim=work.rope.dim)


def _attention(work: Attending) -> Run:
    require(work.out_dim == work.key_dim, "takes one size for keys and values")
    given, rotated = work.arrays, isinstance(work, Rotated)
    cache = [given["keys"], given["values"]]
    new = [given["k"], given["v"]] if rotated else [each[:, :, work.past :].swapaxes(1, 2) for each in cache]
    lengths = [(work.past + work.lengths - 1).astype(np.int32), np.array(work.total, np.int32)]
    table = work.table(0) if isinstance(work, Rotated) else (None, None)
    inputs = [*map(_merged_heads, (given["q"], *new)), *cache, *lengths, *table, None, None, given.get("sinks")]
    like = _merged_heads(given["q"])
    inputs += [*[None] * 4, work.lengths.astype(np.int32)] if work.padding != "none" else []
    options: dict[str, Any] = {"num_heads": work.heads, "kv_num_heads": work.key_heads, "do_rotary": int(rotated)}
    return _node("GroupQueryAttention", inputs, like, [3, 4], local_window_size=work.window or -1, **options)


_HALVES = ("float16", "bfloat16")
_GROUP_QUERY = ("GroupQueryAttention", _attention, ("float16",))
# By op: each node, with the dtypes that it has besides float32.
_NODES: dict[str, list[tuple[str, Callable[[Any], Run], tuple[str, ...]]]] = {
    "conv": [
        ("CausalConvWithState", _conv, ()),
        ("CausalConvWithState, channels last", _conv_channels_last, ()),
        ("VarlenCausalConvWithState", _packed_conv, _HALVES),
    ],
    "delta": [("LinearAttention", _linear_attention, ()), ("GatedDeltaNet", _gated_delta_net, _HALVES)],
    "apply_rope": [("RotaryEmbedding", _rotary_embedding, ("float16",))],
    "attention": [_GROUP_QUERY],
    "rope_attention": [_GROUP_QUERY],
}


def _widened(work: Sequences) -> Any:
    """The same values in float32, as the user of a node that lacks the dtype would export the model."""
    wide = replace(work, dtype="float32")
    vars(wide)["arrays"] = {
        name: each.astype(np.float32) if each.dtype == work.dtype else each for name, each in work.arrays.items()
    }
    return wide


def _our_graph(work: Sequences, fused: bool) -> Callable[[], Run]:
    """With dynamic batch, time and capacity. Only a fused node may overwrite its state."""
    carried = [name for name in ("state", "keys", "values") if name in work.arrays and work.op != "attention"]

    def step(**arrays: Any) -> dict[str, Any]:
        return {"out": work.call(arrays)} | {f"next_{name}": arrays[name] for name in carried}

    def argument(name: str, array: HostArray) -> ndonnx.Array:
        rows = "rows" if work.padding == "packed" else "batch"
        axes = {"weight": [], "sinks": [], "cu_seqlens": ["offsets"], "state": [rows], "held": [rows]}
        axes |= {each: [rows, "", "capacity"] for each in ("keys", "values")}
        axes |= {each: ["batch", "keys"] for each in ("k", "v", "key_mask") if work.op == "attention"}
        names = dict(enumerate(axes.get(name, ["batch", "time"])))
        shape = tuple(names.get(at) or size for at, size in enumerate(array.shape))
        return ndonnx.argument(shape=shape, dtype=getattr(ndonnx, array.dtype.name))

    @cache
    def exported() -> tuple[onnxruntime.InferenceSession, bool]:
        require(work.dtype != "bfloat16", "ndonnx has no bfloat16")
        arguments = {name: argument(name, each) for name, each in ours.padded(work).items()}
        with unifops.explain() as report:
            session = unifops_onnx.session(step, arguments, fused=fused, sess_options=_options(), providers=_CPU)
        return session, report.calls[0].ran == "fused"

    def build() -> Run:
        (session, in_place), arrays = exported(), on_framework("numpy", ours.padded(work))
        results = {f"next_{name}": arrays[name] if in_place else aligned_copy(arrays[name]) for name in carried}
        out = aligned_copy(ours.eager("numpy", work)())
        return _bound(session, arrays, {"out": out} | results, out)

    return build


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    if not isinstance(work := row.workload, Sequences):
        return
    # A graph has no layouts, and the portable one is too slow for a sweep.
    if not settings.implementation and work.layout == "contiguous":
        for kind in ("fused", "portable") if row.target else ("fused",):
            yield Contender(f"unifops on onnx, {kind}", "onnx", _our_graph(work, kind == "fused"), ours=True)
    for name, build, dtypes in _NODES[work.op]:
        if work.dtype in ("float32", *dtypes):
            yield Contender(f"ORT {name}", "onnx", partial(build, work))
        else:
            yield Contender(f"ORT {name}, float32", "onnx", partial(build, _widened(work)))
