"""Measures in a child process. Libraries fix their thread counts as they load, and a peer may crash."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import unifops
from unifops.checks import either
from unifops_bench import ggml, limits, runner
from unifops_bench.contenders import Settings, plugin
from unifops_bench.limits import Limits
from unifops_bench.results import AT_THE_LIMIT, Result
from unifops_bench.suites import Row

_THREAD_VARIABLES = (
    *(f"{library}_NUM_THREADS" for library in ("UNIFOPS", "OMP", "OPENBLAS", "MKL")),
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",  # JAX
)
_MOST_RECHECKS = 4
_DIED = "the process died: a contender crashed, or memory ran out"


@dataclass
class Survey:
    threads: int
    versions: dict[str, str]
    limits: Limits
    gpu: str | None = None


def measure(rows: Sequence[Row], threads: int, settings: Settings) -> Iterator[Survey | Result]:
    """The machine's limits on this many threads, and then each row's result. Raises ValueError for bad settings."""
    waiting, done, survey, rechecks = list(rows), [], None, _MOST_RECHECKS
    while waiting:
        with _child(threads) as child:
            if survey is None:
                yield (survey := child.submit(_survey, settings).result())
            while waiting:
                row = waiting.pop(0)
                try:
                    result = child.submit(runner.measure, row, settings).result()
                except Exception as error:  # the other rows go on, in a new process
                    reason = _DIED if isinstance(error, BrokenExecutor) else repr(error)
                    yield Result(row.name, str(row.workload), threads, row.target, errors=[reason])
                    break
                result.floor = survey.limits.floor(row.workload)
                done.append((row.workload, result))
                if rechecks and _doubts_limit(result):
                    rechecks -= 1
                    survey.limits = survey.limits.or_better(child.submit(_limits, settings).result())
                    for workload, each in done:
                        each.floor = survey.limits.floor(workload)
                yield result


def _doubts_limit(result: Result) -> bool:
    """A limit taken at a bad moment is too low, and would flatter us."""
    return result.verdict == AT_THE_LIMIT or any((result.share(each) or 0) > 1 for each in result.entries)


@contextmanager
def _child(threads: int) -> Iterator[ProcessPoolExecutor]:
    before = os.environ.copy()
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            yield child
    finally:
        os.environ.clear()
        os.environ.update(before)


def _survey(settings: Settings) -> Survey:
    frameworks = [plugin(name) for name in ("numpy", *settings.frameworks)]
    known = sorted({each.name for at in frameworks for op in unifops.OPS for each in unifops.implementations(op, at)})
    if settings.implementation not in (None, *known):
        raise ValueError(f"--implementation must be {either(known)}, got {settings.implementation!r}")
    versions = {"unifops": unifops.__version__} | {each.name: each.version for each in frameworks}
    if "transformers" in runner.libraries(settings):
        versions["transformers"] = version("transformers")
    if settings.ggml:
        versions["ggml"] = ggml.load(settings.ggml).ggml_version().decode()
    with runner.on_device(settings):
        if gpu := runner.gpu_of(settings):
            modules = filter(find_spec, ("triton", *runner.libraries(settings)))
            versions |= {name: str(import_module(name).__version__) for name in modules}
        return Survey(unifops.get_num_threads(), versions, _limits(settings), gpu and gpu.name())


def _limits(settings: Settings) -> Limits:
    with runner.on_device(settings):
        return gpu.measure_limits() if (gpu := runner.gpu_of(settings)) else limits.measure(settings.frameworks)
