"""One `unifops bench`, from its arguments to its files."""

import os
import shlex
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

import unifops
from unifops.checks import either
from unifops.options import writable
from unifops_bench import chart, runner, shapes, worker
from unifops_bench.contenders import MODULES, Settings, installed
from unifops_bench.report import LEGEND, Report, details
from unifops_bench.suites import GPU_TARGETS, SWEEP, TARGETS, Row

_WRITERS: dict[str, Callable[[Report], str]] = {"json": Report.json, "markdown": Report.markdown, "chart": chart.svg}


def run(arguments: Namespace) -> int:
    report, interrupted = Report(shlex.join(["unifops", *sys.argv[1:]]), ranked=arguments.sweep), False
    try:
        rows, settings, files = _rows(arguments), _settings(arguments), _files(arguments)
        if arguments.list:
            print(*map(_listed, rows), "\nOps and defaults, for --shape:", shapes.defaults(), sep="\n")
            return 0
        _measure(rows, arguments.threads or unifops.get_num_threads(), settings, report)
    except (ValueError, ArgumentTypeError) as error:
        print(f"unifops bench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        interrupted = True
    if report.results:
        for option, path in files.items():
            path.write_text(_WRITERS[option](report), encoding="utf-8")
    if len(report.results) > 1:
        print(f"\n{report.summary()}")
    return 130 if interrupted else int(any(each.errors for each in report.results))


def _listed(row: Row) -> str:
    return f"{row.name:<44}{row.workload}" if row.name != str(row.workload) else row.name


def _rows(arguments: Namespace) -> list[Row]:
    targets = TARGETS if arguments.device == "cpu" else GPU_TARGETS
    ready = SWEEP if arguments.sweep else [] if arguments.shape and not arguments.filters else targets
    texts = [text.lower().replace("_", " ") for text in arguments.filters or [""]]
    rows = [row for row in ready if any(text in row.name.replace("_", " ") for text in texts)]
    if ready and not rows:
        raise ValueError("\n  ".join(["no workload matches. There are:", *(row.name for row in ready)]))
    for row in map(Row.of, arguments.shape):
        if reason := shapes.too_large(row.workload):
            raise ValueError(f"{row.name} {reason}")
        rows.append(row)
    # The targets are for the default implementation against every peer.
    return [Row(*row[:2]) for row in rows] if arguments.implementation or any(arguments.peer) else rows


def _settings(arguments: Namespace) -> Settings:
    frameworks = tuple(dict.fromkeys(arguments.framework or installed()))
    if unknown := [name for name in frameworks if name not in installed()]:
        raise ValueError(f"--framework takes {either(installed())}, got {', '.join(map(repr, unknown))}")
    rounds = arguments.rounds or (3 if arguments.sweep else 7)
    settings = Settings(frameworks, rounds, arguments.implementation, tuple(arguments.peer), arguments.ggml)
    if (device := arguments.device) == "cpu":
        if arguments.graph:
            raise ValueError("--graph needs a GPU, such as --device cuda")
        return settings._replace(executorch=arguments.executorch)
    if device.partition(":")[0] != "cuda":
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    if "torch" not in frameworks or (arguments.framework and len(frameworks) > 1) or arguments.ggml:
        raise ValueError(f"--device {device} needs torch, and takes no other --framework and no --ggml")
    implementation = arguments.implementation or "triton"
    return settings._replace(frameworks=("torch",), implementation=implementation, device=device, graph=arguments.graph)


def _files(arguments: Namespace) -> dict[str, Path]:
    files = {option: writable(path) for option in _WRITERS if (path := getattr(arguments, option))}
    if "chart" in files and files["chart"].suffix.lower() != ".svg":
        raise ValueError(f"--chart must end in .svg, got {files['chart']}")
    if len({path.resolve() for path in files.values()}) < len(files):
        raise ValueError("--json, --markdown and --chart must be different files")
    return files


def _measure(rows: list[Row], threads: int, settings: Settings, report: Report) -> None:
    by_threads: dict[int, list[Row]] = {}
    for row in rows:
        by_threads.setdefault(row.workload.threads or threads, []).append(row)
    with tqdm(total=len(rows), unit="workload", leave=False, disable=None) as progress:
        for count, group in by_threads.items():
            for item in worker.measure(group, count, settings):
                if isinstance(item, worker.Survey):
                    opening = "" if report.surveys else f"{_opening(settings)}\n"
                    progress.write(f"{opening}\n{report.conditions(item)}")
                    report.surveys.append(item)
                else:
                    progress.write(f"\n{details(item)}")
                    report.results.append(item)
                    progress.update()
                sys.stdout.flush()


def _opening(settings: Settings) -> str:
    if settings.device != "cpu":
        absent = [name for name in runner.GPU_PEERS if name not in runner.libraries(settings)]
        without = [f"This run is without {', '.join(absent)}, so a faster peer may be missing."] * bool(absent)
        return "\n".join([LEGEND, f'unifops runs under use("{settings.implementation}").', *without])
    absent = [name for name in MODULES if name not in settings.frameworks] + ([] if settings.ggml else ["ggml"])
    load = os.getloadavg()[0] if hasattr(os, "getloadavg") else 0
    caveats = {
        f"This run is without {', '.join(absent)}, so a faster peer may be missing.": absent,
        "The 'all' extra installs every framework.": len(installed()) < len(MODULES),
        "OPENBLAS_CORETYPE is set, which may slow NumPy and lower the limits.": "OPENBLAS_CORETYPE" in os.environ,
        f"The load average is {load:.1f}: other work may disturb these figures.": load > (os.cpu_count() or 1) / 2,
    }
    return "\n".join([LEGEND, *(text for text, applies in caveats.items() if applies)])
