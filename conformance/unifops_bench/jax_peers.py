"""Under `jax.jit`: unifops, and its reference, which stands for the array code that a JAX user would write."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import jax

import unifops
from unifops_bench import ours
from unifops_bench.contenders import Contender, Run, Settings, require_room_for_scores
from unifops_bench.suites import Row
from unifops_bench.workloads import Arrays, Attending, Workload


def _jitted(work: Workload, implementation: str | None) -> Callable[[], Run]:
    def step(carried: Arrays, rest: Arrays) -> tuple[Any, Arrays]:
        arrays = carried | rest
        with unifops.use(implementation) if implementation else nullcontext():
            return work.call(arrays), {name: arrays[name] for name in carried}

    compiled = jax.jit(step, donate_argnums=0)

    def build() -> Run:
        if implementation and isinstance(work, Attending):
            require_room_for_scores(work, work.batch * work.heads)
        rest = ours.arguments("jax", work)
        carried = {name: rest.pop(name) for name in ("state", "keys", "values") if name in rest}

        def run() -> Any:
            nonlocal carried
            out, carried = jax.block_until_ready(compiled(carried, rest))
            return out

        return run

    return build


def contenders(row: Row, settings: Settings) -> Iterator[Contender]:
    yield Contender("unifops on jax.jit", "jax", _jitted(row.workload, None), ours=True)
    yield Contender("our reference under jax.jit", "jax", _jitted(row.workload, "reference"), pads_like_us=True)
