"""Measures one workload: prepares the contenders, checks that they agree, and times them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import unifops
from unifops.plugin import Array, HostArray
from unifops_bench import memory, ours, timing
from unifops_bench.contenders import CannotError, Contender, Run, Settings, plugin, require
from unifops_bench.results import Entry, Result
from unifops_bench.suites import Row
from unifops_bench.workloads import FLOAT8, Model, Quantize, Sequences, Training, Workload

# Of the output's norm: rounding passes, and a different computation does not.
_AGREEMENT = {"float32": 0.003, "float16": 0.01, "bfloat16": 0.02}
GPU_PEERS = ("fla", "flashinfer")


def gpu_of(settings: Settings) -> Any:
    """The `gpu` module, which needs torch, or None for a run on the CPU."""
    return None if settings.device == "cpu" else import_module("unifops_bench.gpu")


def on_device(settings: Settings) -> AbstractContextManager[object]:
    return gpu.selected(settings.device) if (gpu := gpu_of(settings)) else nullcontext()


def measure(row: Row, settings: Settings) -> Result:
    with on_device(settings):
        return _measure(row, settings)


def _measure(row: Row, settings: Settings) -> Result:
    work = replace(row.workload)  # a copy, so that the arrays that it caches go with it
    result = Result(row.name, str(work), unifops.get_num_threads(), row.target, least_share=row.least_share)
    if isinstance(work, Model) and "transformers" not in libraries(settings):
        result.left_out["unifops on torch"] = "a model needs torch and transformers, on the CPU"
        return result
    if isinstance(work, Training) and "torch" not in settings.frameworks:
        result.left_out["unifops on torch"] = "training needs torch"
        return result
    contenders = {
        each.name: each
        for each in _contenders(row._replace(workload=work), settings)
        if each.ours or any(text.lower() in each.name.lower() for text in settings.peers)
    }
    framework = _standard(work)
    build = contenders["unifops on torch"].build if framework == "torch" else partial(ours.eager, framework, work)
    expected = _values(work, build()(), framework, pads_like_us=True)
    runs: dict[str, Run] = {}
    with unifops.use(settings.implementation) if settings.implementation else nullcontext():
        for name, contender in contenders.items():
            try:
                runs[name] = _checked(contender, work, expected, settings)
            except (CannotError, unifops.DeclinedError) as error:
                result.left_out[name] = _one_line(error)
            except Exception as error:  # such as torch.compile on a machine with no compiler
                if contender.ours:
                    result.errors.append(f"{name}: {_one_line(error)}")
                else:
                    result.left_out[name] = _one_line(error)
        gpu = gpu_of(settings)
        peaks = {name: None if settings.graph else (gpu or memory).peak_bytes(run) for name, run in runs.items()}
        for name, turns in timing.interleave(runs, settings.rounds, (gpu or timing).turn).items():
            who, saved = contenders[name], getattr(runs[name], "saved_bytes", lambda: None)()
            result.entries.append(Entry(name, who.framework, who.ours, turns, peaks[name], saved))
    return result


def libraries(settings: Settings) -> list[str]:
    """Each has a module here, named `<library>_peers`, with a function `contenders`."""
    if settings.device != "cpu":
        return [*settings.frameworks, *filter(find_spec, GPU_PEERS)]
    transformers = ["transformers"] if "torch" in settings.frameworks and find_spec("transformers") else []
    return [*settings.frameworks, *transformers, *(name for name in ("ggml", "executorch") if getattr(settings, name))]


def _standard(work: Workload) -> str:
    """The framework on which we make the output that all must match."""
    return "torch" if isinstance(work, Model | Training) else "numpy"


def _contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    if isinstance(row.workload, Model):
        yield from import_module("unifops_bench.models").contenders(row.workload)
        return
    if isinstance(row.workload, Training):
        yield from import_module("unifops_bench.training").contenders(row.workload, libraries(settings))
        return
    for name in settings.frameworks:
        if plugin(name).host:
            yield Contender(f"unifops on {name}", name, partial(ours.eager, name, row.workload), ours=True)
    for library in libraries(settings):
        try:
            peers = import_module(f"unifops_bench.{library}_peers")
        except ImportError as error:  # such as a version that lacks a function
            yield Contender(library, "torch", partial(require, False, repr(error)))  # type: ignore[arg-type]
        else:
            yield from peers.contenders(row, settings)


def _checked(contender: Contender, work: Workload, expected: HostArray, settings: Settings) -> Run:
    layers = [contender.build() for _ in range(work.layers)]
    run = layers[0] if work.layers == 1 else lambda: [layer() for layer in layers][-1]
    values = _values(work, run(), contender.framework, contender.ours or contender.pads_like_us)
    difference = np.linalg.norm(values - expected) / np.linalg.norm(expected)
    roundings = work.depth if isinstance(work, Model) else 1  # each layer's are independent, so they add in squares
    if not difference < _AGREEMENT[work.dtype] * roundings**0.5:
        raise ArithmeticError(f"differs from unifops on {_standard(work)} by {difference:.1%}")
    return gpu_of(settings).captured(run) if settings.graph else run


def _values(work: Workload, out: Array, framework: str, pads_like_us: bool) -> HostArray:
    """An output's values at the real tokens."""
    values = out if isinstance(out, np.ndarray) else plugin(framework).to_numpy(out)
    if isinstance(work, Quantize):
        values = values.view(FLOAT8[work.format])
    if isinstance(work, Sequences) and work.padding != "none" and values.shape[:2] != (1, work.tokens):
        values = values.reshape(work.batch, work.time, -1)[ours.real_positions(work) if pads_like_us else work.real]
    return values.astype(np.float32, order="C").ravel()


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__
