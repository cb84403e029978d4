"""Runs checks in other processes, so that a kernel which crashes or hangs fails one check and no more."""

import faulthandler
import functools
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from importlib.machinery import ModuleSpec
from unittest.mock import patch

from .discovery import framework_named, subjects_at
from .runner import Check, Outcome, Result, Verdict, bindings, checks_of
from .trial import Effort

# The workers share the cores, so none may spin while it waits for work.
_POLITE = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}


@functools.cache
def _checks_here(place: str | None, framework: str, device: str) -> dict[str, Check]:
    subjects = subjects_at(place) if place else bindings([framework_named(framework)], device)[0]
    chosen = (each.on(device) for each in subjects if each.framework.name == framework)
    return {str(check): check for subject in chosen for check in checks_of(subject, Effort())}


def _run_here(where: tuple[str | None, str, str], name: str, effort: Effort, patience: float) -> Verdict:
    check = replace(_checks_here(*where)[name], effort=effort)
    faulthandler.dump_traceback_later(patience, exit=True)
    try:
        return check.run().verdict
    finally:
        faulthandler.cancel_dump_traceback_later()


def _start_here() -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_outlive_no_parent, daemon=True).start()


def _outlive_no_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _new_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_here)


def run_in_workers(checks: Sequence[Check], jobs: int, patience: float) -> Generator[Result]:
    """The results, in order. A check may take ``patience`` seconds."""
    for name, value in _POLITE.items():
        os.environ.setdefault(name, value)
    idle: queue.LifoQueue[ProcessPoolExecutor] = queue.LifoQueue()
    for _ in range(jobs):
        idle.put(_new_worker())

    def run(check: Check) -> Result:
        worker, started = idle.get(), time.monotonic()
        try:
            task = (check.place, check.subject.framework.name, check.subject.device), str(check), check.effort, patience
            verdict = worker.submit(_run_here, *task).result()
            if verdict.outcome is Outcome.FAILED and check.subject.device != "cpu":  # a GPU's fault outlasts its call
                worker.shutdown()
                worker = _new_worker()
            return Result(check, verdict)
        except BrokenProcessPool:
            worker = _new_worker()
            fate = "crashed" if time.monotonic() - started < patience else f"hung for {patience:g} seconds"
            detail = f"the process {fate}, and wrote its stack to stderr; with --jobs 0 a debugger can watch it"
            return Result(check, Verdict(Outcome.FAILED, detail, check.case.law))
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(jobs)
    try:
        # Under this name, a new process does not run the caller's script again.
        with patch.object(sys.modules["__main__"], "__spec__", ModuleSpec("__main__", None)):
            yield from threads.map(run, checks)
    finally:
        threads.shutdown(cancel_futures=True)
        while not idle.empty():
            idle.get().shutdown()
