"""Under `jax.jit`: unifops, and its reference, which stands for the array code that a JAX user would write."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax

import unifops
from unifops_bench import ours
from unifops_bench.workloads import Inputs, Run, on_framework


def _jitted(task: str, inputs: Inputs, implementation: str | None) -> Run:
    def step(**arrays: Any) -> Any:
        with unifops.use(implementation) if implementation else nullcontext():
            return ours.STEPS[task](**arrays)

    # Only the last layer is returned, and XLA would drop the others.
    def every_layer(x: Any, layers: Any) -> Any:
        return jax.lax.optimization_barrier([step(x=x, layers=[layer])[0] for layer in layers]), {}

    carried = [name for name in ("state", "keys", "values") if name in inputs]
    compiled = (
        jax.jit(every_layer) if task == "linear" else jax.jit(lambda kept, rest: step(**kept, **rest), donate_argnums=0)
    )

    def call(**arrays: Any) -> Any:
        if task == "linear":
            return jax.block_until_ready(compiled(**arrays)[0])[-1], {}
        return jax.block_until_ready(compiled({name: arrays.pop(name) for name in carried}, arrays))

    return ours.repeated(call, on_framework("jax", inputs))


def contenders(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    yield "jax.jit", partial(_jitted, task, inputs, None)


def peers(task: str, inputs: Inputs, threads: int) -> Iterator[tuple[str, Callable[[], Run]]]:
    yield "our reference under jax.jit", partial(_jitted, task, inputs, "reference")
