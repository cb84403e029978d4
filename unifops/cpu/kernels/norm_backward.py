"""The RMS norm's gradients, a row at a time. The weight's is summed per band of rows, then over the bands in order."""

import math
from typing import NamedTuple

from unifops.cpu.kernels.matrices import add_line, line
from unifops.cpu.kernels.simd import dot, fma, load, silu_and_slope, splat, store
from unifops.cpu.kernels.team import Worker, ceil_div, ceil_to, kernel, scratch, shared_scratch, tasks
from unifops.cpu.kernels.tensors import Tensor, given, narrow, row, skip, widen
from unifops.cpu.kernels.tile import Matrix
from unifops.cpu.target import LANES

_ELEMENTS = 1 << 15  # per task
_FEWEST_ROWS = 16
_COLUMNS = 256


class Inputs(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor


@kernel
def rms_norm(worker: Worker, inputs: Inputs, d_out: Tensor, d_inputs: Inputs, offset: float, eps: float) -> None:
    rows, size, _, _ = inputs.x.shape
    x, gates, weights, d_x = scratch(worker, size), scratch(worker, size), scratch(worker, size), scratch(worker, size)
    widen(weights, row(inputs.weight), size)
    band, pitch = max(_ELEMENTS // size, _FEWEST_ROWS), ceil_to(size, LANES)
    bands = ceil_div(rows, band)
    partials = Matrix(shared_scratch(worker, max(bands, 1) * pitch), pitch)
    for task in tasks(worker, bands):
        d_weights = line(partials, task)
        for index in range(task * band, min((task + 1) * band, rows)):
            widen(x, row(inputs.x, index), size)
            widen(gates, row(inputs.gate, index), size)
            widen(d_x, row(d_out, index), size)
            inverse = 1 / math.sqrt(dot(x, x, size) / size + eps)
            for at in range(0, size, LANES):
                normed, weight, d_normed = load(x + at) * splat(inverse), load(weights + at) + offset, load(d_x + at)
                if given(inputs.gate):
                    gate, slope = silu_and_slope(load(gates + at))
                    store(gates + at, d_normed * normed * weight * slope)
                    d_normed = d_normed * gate
                store(d_weights + at, fma(d_normed, normed, load(d_weights + at)))
                store(x + at, normed)
                store(d_x + at, d_normed * weight)
            along = splat(-dot(x, d_x, size) / size)
            for at in range(0, size, LANES):
                store(d_x + at, fma(load(x + at), along, load(d_x + at)) * splat(inverse))
            narrow(row(d_inputs.x, index), d_x, size)
            narrow(row(d_inputs.gate, index), gates, size)

    for task in tasks(worker, ceil_div(size, _COLUMNS)):
        first = task * _COLUMNS
        for part in range(1, bands):
            add_line(partials.start + first, line(partials, part) + first, min(_COLUMNS, size - first))
        narrow(skip(row(d_inputs.weight), first), partials.start + first, min(_COLUMNS, size - first))
