"""Checks that contenders agree, and times them in turns so that all meet the same machine."""

import importlib
import statistics
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np

import unifops
from unifops.plugin import Array, HostArray
from unifops_bench import ours
from unifops_bench.workloads import Run, Workload, on_framework

WITH_PEERS = ("torch", "onnx", "paddle", "mlx", "jax")
"""Each has a module here with `peers`, and with `contenders` if unifops has ways to run there besides an eager call."""

_SETTLE_SECONDS = 0.08  # for the last contender's threads to stop spinning
_TURN_SECONDS = 0.05
_TOO_SLOW_SECONDS = 0.3  # a contender this slow gets one turn
_AGREEMENT = 0.02  # of the output's norm: rounding to bfloat16 passes, a different computation does not


class Result(NamedTuple):
    """Median seconds per call, by framework for `ours` and by name for `peers`. `left_out` gives reasons."""

    ours: dict[str, float]
    peers: dict[str, float]
    left_out: dict[str, str]


def measure(workload: Workload, rounds: int, frameworks: Collection[str]) -> Result:
    inputs, step, threads = workload.inputs(), ours.STEPS[workload.task], unifops.get_num_threads()
    modules = [importlib.import_module(f"unifops_bench.{name}_peers") for name in WITH_PEERS if name in frameworks]
    hosted = [name for name, framework in unifops.frameworks().items() if framework.host and name in frameworks]
    own = {name: ours.repeated(step, on_framework(name, inputs)) for name in hosted}
    for module in filter(lambda module: hasattr(module, "contenders"), modules):
        own |= {name: build() for name, build in module.contenders(workload.task, inputs, threads)}
    expected = _values(step(**on_framework("numpy", inputs))[0])
    for name, run in own.items():
        if not _difference(_values(run()), expected) < _AGREEMENT:
            raise RuntimeError(f"{workload.name}: unifops on {name} disagrees with unifops on numpy")

    peers, left_out = {}, {}
    for name, build in (each for module in modules for each in module.peers(workload.task, inputs, threads)):
        try:
            run = build()
            difference = _difference(_values(run()), expected)
        except Exception as error:  # such as torch.compile on a machine with no compiler
            left_out[name] = f"failed: {str(error).strip().splitlines()[0]}"
            continue
        if difference < _AGREEMENT:
            peers[name] = run
        else:
            left_out[name] = f"differs from unifops by {difference:.0%}"

    seconds = _interleave(own | peers, rounds)
    return Result({name: seconds[name] for name in own}, {name: seconds[name] for name in peers}, left_out)


def _values(array: Array) -> HostArray:
    (framework,) = (each for each in unifops.frameworks().values() if each.owns(type(array)))
    values = framework.to_numpy(array)
    return (values.view(ml_dtypes.float8_e4m3fn) if values.dtype == np.uint8 else values).astype(np.float32).ravel()


def _difference(values: HostArray, expected: HostArray) -> float:
    return float(np.sqrt(np.square(values - expected).sum() / np.square(expected).sum()))


def _interleave(contenders: Mapping[str, Run], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            if min(samples[name], default=0) > _TOO_SLOW_SECONDS:
                continue
            time.sleep(_SETTLE_SECONDS)
            run()
            end = (now := time.perf_counter()) + _TURN_SECONDS
            while now < end:
                start = now
                run()
                samples[name].append((now := time.perf_counter()) - start)
    return {name: statistics.median(times) for name, times in samples.items()}
