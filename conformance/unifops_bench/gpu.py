"""Timing, memory and limits on a CUDA device, whose calls return before their work is done."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from unifops_bench import contenders, limits
from unifops_bench.contenders import Run, plugin
from unifops_bench.limits import Limits, Routes

_TURN_SECONDS = 0.05
_SIDE = 8192
_STREAM_BYTES = 1 << 30
_WARM_UPS = 3


@contextmanager
def selected(name: str) -> Iterator[None]:
    """Contenders' inputs go to this device. Raises ValueError if it is not there."""
    try:
        device = plugin("torch").find_device(name)
    except LookupError as error:
        raise ValueError(f"--device {name}: torch {error}") from None
    token = contenders.device.set(device)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        contenders.device.reset(token)


def name() -> str:
    return torch.cuda.get_device_name()


def turn(run: Callable[[], object]) -> float:
    """The mean of calls that are queued back to back, since a wait after each would be most of a short one."""
    return _seconds(run, math.ceil(_TURN_SECONDS / _seconds(run, 1)))


def _seconds(run: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def peak_bytes(run: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def captured(run: Run) -> Run:
    """The call as a CUDA graph. This raises if it waits for the device."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UPS):
            run()
    with torch.cuda.graph(graph, stream=side):
        out = run()

    def replay(inputs: Run = run) -> torch.Tensor:  # the graph holds only their addresses
        graph.replay()
        return out  # type: ignore[no-any-return]

    return replay


def measure_limits() -> Limits:
    device, matmul = contenders.device.get(), {}
    for dtype in ("float32", "bfloat16", "float16"):
        a, b = torch.randn(2, _SIDE, _SIDE, dtype=getattr(torch, dtype), device=device)
        matmul[dtype] = limits.best({"torch": (2 * _SIDE**3, partial(torch.matmul, a, b.T))}, turn)
    source, target = torch.randn(2, _STREAM_BYTES // 4, device=device)
    streams: Routes = {
        "torch copy": (2 * _STREAM_BYTES, partial(target.copy_, source)),
        "torch sum": (_STREAM_BYTES, source.sum),
    }
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return Limits(matmul, limits.best(streams, turn), cache_bytes, tensor_cores=True)
