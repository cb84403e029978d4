"""Times contenders in turns, so that all of them meet the same machine."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

Turn = Callable[[Callable[[], object]], float]

_TURN_SECONDS = 0.02
_SLOW_SECONDS = 0.1
_FAR_BEHIND = 5
_GLANCE_SECONDS, _MOST_GLANCES = 0.01, 30


def turn(run: Callable[[], object]) -> float:
    _settle()
    gc.disable()
    try:
        samples = [_seconds(run)]
        if samples[0] < _SLOW_SECONDS:  # otherwise waking threads and filling caches is a small part of it
            samples, end = [], time.perf_counter() + _TURN_SECONDS
            while not samples or time.perf_counter() < end:
                samples.append(_seconds(run))
    finally:
        gc.enable()
    return statistics.median(samples)


def interleave(runs: Mapping[str, Callable[[], object]], rounds: int, turn: Turn = turn) -> dict[str, list[float]]:
    """The median seconds of each turn. A contender that is both slow and far behind gets only one."""
    turns: dict[str, list[float]] = {name: [] for name in runs}
    names = list(runs)
    for _ in range(rounds):
        for name in names:
            turns[name].append(turn(runs[name]))
        cutoff = max(_SLOW_SECONDS, _FAR_BEHIND * min(map(min, turns.values()), default=0))
        names = [name for name in reversed(names) if min(turns[name]) < cutoff]  # so that none always follows another
    return turns


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _settle() -> None:
    """Wait until the last contender's threads stop spinning."""
    for _ in range(_MOST_GLANCES):
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 10:
            return
