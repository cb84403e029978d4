"""What a conversion does to one tensor. Each job goes by strips, so its memory does not grow with the tensor."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from unifops.checkpoints.scales import SCALE_SUFFIX, Scaled
from unifops.checkpoints.shards import Layout, Stored
from unifops.float8 import E4M3
from unifops.ops.fp8 import fp8_dequantize, fp8_quantize
from unifops.plugin import HostArray

_STRIP = 1 << 20  # elements


@dataclass
class Error:
    """The root mean square of what a weight lost, relative to its own."""

    lost: float = 0.0
    whole: float = 0.0

    def add(self, exact: HostArray, rounded: HostArray) -> None:
        exact = exact.astype(np.float64).ravel()
        change = rounded.astype(np.float64).ravel() - exact
        self.lost += np.einsum("i,i", change, change)  # `dot` would wake BLAS's threads, which then fight the kernels'
        self.whole += np.einsum("i,i", exact, exact)

    def __float__(self) -> float:
        return math.sqrt(self.lost / self.whole) if self.whole else 0.0


@dataclass(frozen=True)
class Copy:
    source: Stored

    def outputs(self) -> dict[str, Layout]:
        return {self.source.name: self.source.layout}

    def run(self, places: Mapping[str, Stored]) -> float:
        source, target = self.source.flat(), places[self.source.name].flat()
        for start in range(0, source.shape[0], _STRIP):
            target[start : start + _STRIP].write(source[start : start + _STRIP].read())
        return 0.0


@dataclass(frozen=True)
class Narrow:
    source: Stored
    block: int
    pow2: bool

    def outputs(self) -> dict[str, Layout]:
        name, shape = self.source.name, self.source.shape
        grid = tuple(size // self.block for size in shape)
        return {name: Layout(E4M3.dtype, shape), name + SCALE_SUFFIX: Layout("float32", grid)}

    def run(self, places: Mapping[str, Stored]) -> float:
        all_codes, all_scales = (places[name] for name in self.outputs())
        block, error = (self.block, self.block), Error()
        for rows, scale_rows in _strips(self.source, self.block):
            values = self.source[rows].read()
            codes, scales = fp8_quantize(values, block=block, pow2=self.pow2)
            restored = fp8_dequantize(codes, scales, block=block)
            if not np.isfinite(restored).all():
                raise self.source.error("holds NaN or infinite values; to copy it as it is, name it with --keep")
            error.add(values, restored)
            all_codes[rows].write(codes)
            all_scales[scale_rows].write(scales)
        return float(error)


@dataclass(frozen=True)
class Widen:
    weight: Scaled

    @property
    def source(self) -> Stored:
        return self.weight.codes

    def outputs(self) -> dict[str, Layout]:
        return {self.source.name: Layout("bfloat16", self.source.shape)}

    def run(self, places: Mapping[str, Stored]) -> float:
        (codes, scales, block), target, error = self.weight, places[self.source.name], Error()
        for matrix, grid, wide in zip(*map(_matrices, (codes, scales, target)), strict=True):
            for rows, scale_rows in _strips(matrix, block[0]):
                strip = matrix[rows].read(), grid[scale_rows].read()
                exact, rounded = (fp8_dequantize(*strip, block=block, dtype=each) for each in ("float32", wide.dtype))
                if not np.isfinite(exact).all():
                    raise codes.error(f"or its scales {scales.name} hold NaN or infinite values")
                error.add(exact, rounded)
                wide[rows].write(rounded)
        return float(error)


Job: TypeAlias = Copy | Narrow | Widen


def _matrices(stack: Stored) -> list[Stored]:
    if len(stack.shape) == 2:
        return [stack]
    return [matrix for index in range(stack.shape[0]) for matrix in _matrices(stack[index])]


def _strips(matrix: Stored, block_rows: int | None) -> Iterator[tuple[slice, slice]]:
    """Rows of the matrix, in whole blocks, and the rows of their scales."""
    (rows, columns), height = matrix.shape, block_rows or 1
    blocks = max(1, _STRIP // (height * columns))
    for first in range(0, -(-rows // height), blocks):
        scale_rows = slice(first, first + blocks) if block_rows else slice(1)
        yield slice(first * height, (first + blocks) * height), scale_rows
