"""The delta rule in ExecuTorch's runtime: as we lower it, and as its own custom operator."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (registers the operator)
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime

import unifops
import unifops_torch
from unifops_bench import ours
from unifops_bench.contenders import Contender, Run, Settings, on_framework, require
from unifops_bench.suites import Row
from unifops_bench.workloads import Arrays, Delta


class _Step(torch.nn.Module):
    def __init__(self, step: Callable[[Arrays], Any]) -> None:
        super().__init__()
        self.step = step

    def forward(self, arrays: Arrays) -> Any:
        return self.step(arrays)


def _in_runtime(step: Callable[[Arrays], Any], arrays: Arrays, shapes: Any = None) -> Run:
    exported = torch.export.export(_Step(step), (arrays,), dynamic_shapes=shapes)
    portable_lib._unsafe_reset_threadpool(unifops.get_num_threads())
    program = Runtime.get().load_program(unifops_torch.to_executorch(exported).buffer)
    method, inputs = program.load_method("forward"), list(arrays.values())
    return lambda keep_alive=program: method.execute(inputs)[0].numpy()  # type: ignore[misc]


def _lowered(work: Delta) -> Run:
    """Time is dynamic, unless it is the one token of a decoding step."""
    arrays, time = on_framework("torch", ours.padded(work)), torch.export.Dim("time", max=max(work.time, 3))
    shapes = [{name: {1: time} if name in work.by_token else None for name in arrays}]
    dynamic = work.time > 1 and work.padding == "none"
    return _in_runtime(lambda given: (work.call(given), given["state"]), arrays, shapes if dynamic else None)


def _custom(work: Delta) -> Run:
    require(work.dtype == "float32" and not work.l2norm, "takes float32, and does not normalise q and k")
    q, k = (np.repeat(work.arrays[name], work.heads // work.key_heads, axis=2) for name in "qk")
    v, beta, decay = work.arrays["v"], work.arrays["beta"], np.exp(work.arrays["log_decay"])
    by_token = {"q": q * work.key_dim**-0.5, "k": k, "v": v, "decay": decay, "beta": beta}
    arrays = {name: each.swapaxes(1, 2) for name, each in by_token.items()} | {"state": work.arrays["state"]}
    run = _in_runtime(lambda given: torch.ops.llama.gated_delta_rule(*given.values()), on_framework("torch", arrays))
    return lambda: run().swapaxes(1, 2)


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    if isinstance(work := row.workload, Delta) and work.layout == "contiguous" and not settings.implementation:
        yield Contender("unifops on executorch", "executorch", partial(_lowered, work), ours=True)
        yield Contender("ExecuTorch gated_delta_rule", "executorch", partial(_custom, work))
