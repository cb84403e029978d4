"""Lends JAX's CPU arrays to the kernels: at once in an eager call, and through a callback under a transformation."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from unifops.buffers import Buffer
from unifops.plugin import Call, HostBridge
from unifops_jax import staging
from unifops_jax.records import split
from unifops_numpy import aligned_empty

_WORTH_RECLAIMING = 1 << 16  # bytes
_WORTH_A_CALLBACK = 1 << 19

# XLA reuses the memory only if nothing else can see it, and after all that reads it has run.
_handed_over = jax.jit(lambda array: array, donate_argnums=0)


@functools.lru_cache(256)
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[: len(shape)][::-1]


class JaxHost(HostBridge):
    def address(self, array: jax.Array) -> int:
        return array.block_until_ready().unsafe_buffer_pointer()

    def buffer(self, array: jax.Array) -> Buffer:
        return self.address(array), array.dtype.name, array.shape, _row_major(array.shape), array.dtype.itemsize

    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], jax.Array]:
        def allocate() -> jax.Array:
            with jax.ensure_compile_time_eval():  # constants inside a traced function are still worked on at once
                return jax.device_put(aligned_empty(shape, np.dtype(dtype)), may_alias=True)  # type: ignore[no-any-return]

        return allocate

    def reclaim(self, donated: jax.Array) -> jax.Array | None:
        owned = _handed_over(donated) if donated.nbytes >= _WORTH_RECLAIMING else None
        return None if isinstance(owned, jax.core.Tracer) else owned

    def defers(self, call: Call) -> bool:
        return jax.device_count() == 1  # a callback would gather sharded arrays onto one device

    def held_back(self, call: Call, arguments: Any) -> str | None:
        if (
            call.traced
            and sum(array.size * array.dtype.itemsize for array in split(call, arguments)[1]) < _WORTH_A_CALLBACK
        ):
            return "is slower than XLA's own code for so small a call"
        return None

    def defer(self, call: Call, arguments: Any) -> Any:
        return staging.staged(call, arguments)
