"""The machine's matmul rate and memory bandwidth: the best that any library at hand reaches. unifops has no part."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np

import unifops
from unifops_bench import machine, timing
from unifops_bench.contenders import Run, on_framework, plugin
from unifops_bench.workloads import Workload, normal

Routes = dict[str, tuple[float, Callable[[], object]]]
"""By name, an amount of work and a call that does it."""

_SIDE = 2048
_ROUNDS = 4
_BEYOND_CACHE = 2  # times its size; below this, a good part of the arrays may never leave it


class Rate(NamedTuple):
    per_second: float
    route: str


class Floor(NamedTuple):
    """The least time that a workload could take, and the limit that sets it. Where none applies, 0 and why."""

    seconds: float
    limit: str


class Limits(NamedTuple):
    """`matmul` is in operations, by dtype, and `bandwidth` in bytes.

    With `tensor_cores`, every op may multiply in its input's dtype.
    """

    matmul: dict[str, Rate]
    bandwidth: Rate
    cache_bytes: int
    tensor_cores: bool = False

    def or_better(self, other: "Limits") -> "Limits":
        matmul = {dtype: max(rate, other.matmul[dtype]) for dtype, rate in self.matmul.items()}
        return self._replace(matmul=matmul, bandwidth=max(self.bandwidth, other.bandwidth))

    def floor(self, work: Workload) -> Floor:
        product = work.dtype if self.tensor_cores else work.product_dtype()
        rates = [rate.per_second for dtype, rate in self.matmul.items() if dtype in ("float32", product)]
        multiplying = Floor(work.layers * work.flops() / max(rates), "matmul")
        moving = Floor(work.layers * work.traffic() / self.bandwidth.per_second, "bandwidth")
        if multiplying.seconds > moving.seconds:
            lacks_rate = product == "bfloat16" and "bfloat16" not in self.matmul
            return Floor(0, "not measured") if lacks_rate and machine.multiplies_bfloat16() else multiplying
        return moving if work.layers * work.footprint() > _BEYOND_CACHE * self.cache_bytes else Floor(0, "in cache")


def measure(frameworks: Collection[str]) -> Limits:
    matmul = {"float32": best(_products({"numpy", *frameworks}, "float32"))}
    if "torch" in frameworks and machine.multiplies_bfloat16():
        matmul["bfloat16"] = best(_products({"torch"}, "bfloat16"))
    with ThreadPoolExecutor(unifops.get_num_threads()) as pool:
        return Limits(matmul, best(_streams(frameworks, pool)), machine.cache_bytes())


def best(routes: Routes, turn: timing.Turn = timing.turn) -> Rate:
    turns = timing.interleave({name: run for name, (_, run) in routes.items()}, _ROUNDS, turn)
    return max(Rate(amount / min(turns[name]), name) for name, (amount, _) in routes.items())


def _products(libraries: set[str], dtype: str) -> Routes:
    side = _SIDE * (2 if unifops.get_num_threads() > 8 else 1)
    square, runs = normal(0, side, side, dtype=dtype), dict[str, Run]()
    for name in sorted(libraries & {"numpy", "torch"}):
        a, b, out = on_framework(name, dict.fromkeys("abc", square)).values()
        runs[name] = partial(import_module(name).matmul, a, b.T, out=out)
    if "onnx" in libraries:
        runs["ORT"] = import_module("unifops_bench.onnx_peers").matmul(square, square)
    return {name: (2 * side**3, run) for name, run in runs.items()}


def _streams(libraries: Collection[str], pool: ThreadPoolExecutor) -> Routes:
    size = min(max(8 * machine.cache_bytes(), 1 << 28), machine.memory_bytes() // 8)
    source, target = np.ones((2, size // (4 * _SIDE), _SIDE), np.float32)
    sources, targets = (np.array_split(each, unifops.get_num_threads()) for each in (source, target))
    routes: Routes = {
        "numpy max": (source.nbytes, lambda: list(pool.map(np.max, sources))),
        "numpy matrix times vector": (source.nbytes, lambda: source @ target[0]),
        "numpy copy": (2 * source.nbytes, lambda: list(pool.map(np.copyto, targets, sources))),
    }
    if "torch" in libraries:
        tensor = plugin("torch").from_numpy(source)
        routes["torch sum"] = source.nbytes, tensor.sum
    return routes
