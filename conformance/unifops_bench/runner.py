"""Checks that contenders agree, and times them in turns so that all meet the same machine."""

import importlib
import statistics
import time
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import unifops
from unifops.plugin import Array, HostArray
from unifops_bench import ours
from unifops_bench.workloads import Run, Workload, on_framework

PEER_MODULES = {"torch_peers": ("torch",), "onnx_peers": ("onnx", "onnxruntime")}
_SETTLE_SECONDS = 0.08  # for the last contender's threads to stop spinning
_TURN_SECONDS = 0.05
_AGREEMENT = 0.02  # of the output's norm: rounding to bfloat16 passes, a different computation does not


class Result(NamedTuple):
    """Median seconds per call, by framework for `ours` and by name for `peers`. `left_out` gives reasons."""

    ours: dict[str, float]
    peers: dict[str, float]
    left_out: dict[str, str]


def missing_packages() -> list[str]:
    return [package for needed in PEER_MODULES.values() for package in needed if not find_spec(package)]


def measure(workload: Workload, rounds: int) -> Result:
    inputs, frameworks = workload.inputs(), unifops.frameworks()
    hosted = [name for name, framework in frameworks.items() if framework.host]
    own = {name: ours.TASKS[workload.task](**on_framework(name, inputs)) for name in hosted}
    expected, *others = (_values(run()) for run in own.values())
    if any(not _difference(each, expected) < _AGREEMENT for each in others):
        raise RuntimeError(f"{workload.name}: unifops disagrees with itself across frameworks")

    peers, left_out = {}, {}
    for module, needed in PEER_MODULES.items():
        if not all(map(find_spec, needed)):
            continue
        builders = importlib.import_module(f"unifops_bench.{module}").peers(
            workload.task, inputs, unifops.get_num_threads()
        )
        for name, build in builders:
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
    return framework.to_numpy(array).astype(np.float32).ravel()


def _difference(values: HostArray, expected: HostArray) -> float:
    return float(np.sqrt(np.square(values - expected).sum() / np.square(expected).sum()))


def _interleave(contenders: Mapping[str, Run], rounds: int) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            run()
            end = (now := time.perf_counter()) + _TURN_SECONDS
            while now < end:
                start = now
                run()
                samples[name].append((now := time.perf_counter()) - start)
    return {name: statistics.median(times) for name, times in samples.items()}
