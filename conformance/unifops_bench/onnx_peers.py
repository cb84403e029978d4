"""ONNX Runtime's fused nodes at their best: outputs are bound beforehand, and states are updated in place."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ndonnx
import numpy as np
import onnxruntime
from onnx import helper

import unifops
import unifops_onnx
from unifops.plugin import HostArray
from unifops_bench import ours
from unifops_bench.workloads import Inputs, Run, aligned_copy, on_framework, rope_table

_CPU = ["CPUExecutionProvider"]
_DOMAIN = "com.microsoft"


def _node(
    op: str, threads: int, inputs: list[HostArray | None], out: HostArray, states: list[int], **options: Any
) -> Run:
    """A session of one node. Its first output is shaped like `out`; the others overwrite the inputs at `states`."""
    arrays = {f"in{index}": aligned_copy(each) for index, each in enumerate(inputs) if each is not None}
    results = {"out": aligned_copy(out)} | {f"next{index}": arrays[f"in{index}"] for index in states}
    names = [f"in{index}" if each is not None else "" for index, each in enumerate(inputs)]

    def described(named: dict[str, HostArray]) -> list[Any]:
        kind = helper.np_dtype_to_tensor_dtype
        return [helper.make_tensor_value_info(name, kind(each.dtype), each.shape) for name, each in named.items()]

    node = helper.make_node(op, names, list(results), domain=_DOMAIN, **options)
    graph = helper.make_graph([node], op, described(arrays), described(results))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return _bound(onnxruntime.InferenceSession(model, _settings(threads), providers=_CPU), arrays, results)


def _settings(threads: int) -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    return settings


def _bound(session: onnxruntime.InferenceSession, arrays: Inputs, results: Inputs) -> Run:
    binding = session.io_binding()
    for bind, named in ((binding.bind_input, arrays), (binding.bind_output, results)):
        for name, each in named.items():
            bind(name, "cpu", 0, each.dtype, each.shape, each.ctypes.data)

    def run(keep_alive: object = arrays) -> Any:
        session.run_with_iobinding(binding)
        return results["out"]

    return run


def _our_graph(task: str, inputs: Inputs, threads: int, fused: bool) -> Run:
    """With dynamic batch, time and capacity. Only a fused node may overwrite its state."""

    def step(**arrays: Any) -> dict[str, Any]:
        out, carried = ours.STEPS[task](**arrays)
        return {"out": out} | {f"next_{name}": each for name, each in carried.items()}

    def argument(name: str, array: HostArray) -> ndonnx.Array:
        dynamic = {"weight": {}, "state": {0: "batch"}, "keys": {0: "batch", 2: "capacity"}}
        names = dynamic.get("keys" if name == "values" else name, {0: "batch", 1: "time"})
        return ndonnx.argument(
            shape=tuple(names.get(at, size) for at, size in enumerate(array.shape)),
            dtype=getattr(ndonnx, array.dtype.name),
        )

    arrays, (out, carried) = on_framework("numpy", inputs), ours.STEPS[task](**on_framework("numpy", inputs))
    arguments = {name: argument(name, each) for name, each in arrays.items()}
    with unifops.explain() as report:
        session = unifops_onnx.session(step, arguments, fused=fused, sess_options=_settings(threads), providers=_CPU)
    states = {
        f"next_{name}": arrays[name] if report.calls[0].ran == "fused" else each for name, each in carried.items()
    }
    return _bound(session, arrays, {"out": out} | states)


def _merged_heads(x: HostArray) -> HostArray:
    return x.reshape(*x.shape[:2], -1)


def _conv(threads: int, x: HostArray, weight: HostArray, state: HostArray) -> Run:
    x, inputs = x.mT, [x.mT, weight[:, None], None, state.mT]
    run = _node("CausalConvWithState", threads, inputs, x, [3], activation="silu")
    return lambda: run().mT


def _conv_channels_last(threads: int, x: HostArray, weight: HostArray, state: HostArray) -> Run:
    inputs = [x, weight[:, None], None, state]
    return _node("CausalConvWithState", threads, inputs, x, [3], activation="silu", channels_last=1)


def _packed_conv(threads: int, x: HostArray, weight: HostArray, state: HostArray) -> Run:
    inputs = [x[0], weight[:, None], np.array([0, x.shape[1]], np.int32), None, state.mT]
    return _node("VarlenCausalConvWithState", threads, inputs, x[0], [4], activation="silu")


def _linear_attention(threads: int, **given: HostArray) -> Run:
    q, k, v = (_merged_heads(given[name]) for name in "qkv")
    heads = {"q_num_heads": given["q"].shape[2], "kv_num_heads": given["v"].shape[2]}
    inputs: list[HostArray | None] = [q, k, v, given["state"], given["log_decay"], given["beta"]]
    return _node("LinearAttention", threads, inputs, v, [3], update_rule="gated_delta", **heads)


def _gated_delta_net(threads: int, **given: HostArray) -> Run:
    inputs = [given["q"], given["k"], given["v"], None, given["log_decay"], given["beta"], given["state"].mT]
    return _node("GatedDeltaNet", threads, inputs, given["v"], [6])


def _attention(
    threads: int, q: HostArray, k: HostArray, v: HostArray, keys: HostArray, values: HostArray, held: HostArray
) -> Run:
    total = keys.shape[2]
    lengths = np.array([total - 1], np.int32), np.array(total, np.int32)
    inputs: list[HostArray | None] = [*map(_merged_heads, (q, k, v)), keys, values, *lengths, *rope_table(total)]
    heads = {"num_heads": q.shape[2], "kv_num_heads": k.shape[2]}
    return _node("GroupQueryAttention", threads, inputs, _merged_heads(q), [3, 4], do_rotary=1, **heads)


_PEERS: dict[str, dict[str, Callable[..., Run]]] = {
    "conv": {
        "ORT CausalConvWithState": _conv,
        "ORT CausalConvWithState, channels last": _conv_channels_last,
        "ORT VarlenCausalConvWithState": _packed_conv,
    },
    "delta": {"ORT LinearAttention": _linear_attention, "ORT GatedDeltaNet": _gated_delta_net},
    "attention": {"ORT GroupQueryAttention": _attention},
}


def _takes(task: str, inputs: Inputs) -> bool:
    return task in _PEERS and next(iter(inputs.values())).dtype == np.float32


def contenders(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    for kind in ("fused", "portable") if _takes(task, inputs) else ():
        yield f"onnx, {kind}", partial(_our_graph, task, inputs, threads, kind == "fused")


def peers(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    for name, build in _PEERS[task].items() if _takes(task, inputs) else ():
        yield name, partial(build, threads, **inputs)
