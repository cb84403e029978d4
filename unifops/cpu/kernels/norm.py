"""The RMS norm, a row at a time."""

import math

from unifops.cpu.kernels.simd import dot, load, load_strip, silu, splat, store
from unifops.cpu.kernels.team import Worker, ceil_div, kernel, scratch, tasks
from unifops.cpu.kernels.tensors import Tensor, given, narrow, row, widen
from unifops.cpu.target import LANES, STRIP

_ELEMENTS = 8192  # per task


@kernel
def rms_norm(worker: Worker, x: Tensor, gate: Tensor, out: Tensor, weight: Tensor, offset: float, eps: float) -> None:
    rows, size, _, _ = x.shape
    values, gates, weights = scratch(worker, size), scratch(worker, size), scratch(worker, size)
    widen(weights, row(weight), size)
    band = ceil_div(_ELEMENTS, size)
    for task in tasks(worker, ceil_div(rows, band)):
        for index in range(task * band, min((task + 1) * band, rows)):
            widen(values, row(x, index), size)
            widen(gates, row(gate, index), size)
            for at in range(0, size if given(gate) else 0, STRIP):
                store(gates + at, silu(load_strip(gates + at)))
            factor = splat(1 / math.sqrt(dot(values, values, size) / size + eps))
            for at in range(0, size, LANES):
                normed = load(values + at) * factor * (load(weights + at) + offset)
                store(values + at, normed * load(gates + at) if given(gate) else normed)
            narrow(row(out, index), values, size)
