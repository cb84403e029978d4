"""NumPy has none of the ops, but its BLAS makes a linear layer."""

from collections.abc import Iterator
from functools import partial

from unifops_bench.contenders import Contender, Run, Settings, on_framework
from unifops_bench.suites import Row
from unifops_bench.workloads import Linear


def _linear(work: Linear) -> Run:
    x, weight = on_framework("numpy", work.dequantized("float32")).values()
    return lambda: x @ weight.T


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    if isinstance(row.workload, Linear):
        yield Contender("NumPy matmul, float32", "numpy", partial(_linear, row.workload))
