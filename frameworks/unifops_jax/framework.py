"""What the ops need to know about JAX."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from unifops import KVCache, RopeTable
from unifops.plugin import DTYPES, Call, Framework, HostArray, Step
from unifops_jax.host import JaxHost
from unifops_jax.records import Skeleton, split

_DTYPES = {name: np.dtype(getattr(jnp, name)) for name in DTYPES}

jax.export.register_namedtuple_serialization(KVCache, serialized_name="unifops.KVCache")
# Its pairing is an option, not data.
jax.tree_util.register_pytree_node(
    RopeTable, lambda table: (table[:2], bool(table.interleaved)), lambda flag, angles: RopeTable._make((*angles, flag))
)
jax.export.register_pytree_node_serialization(
    RopeTable,
    serialized_name="unifops.RopeTable",
    serialize_auxdata=lambda flag: bytes([flag]),
    deserialize_auxdata=any,
)


class _Dtypes(Mapping[str, Any]):
    """While 64-bit types are off there is no float64, and "int64" means the widest integer that there is."""

    def __getitem__(self, name: str) -> Any:
        if name == "float64" and not jax.enable_x64.value:
            raise KeyError(name)
        return jax.dtypes.canonicalize_dtype(_DTYPES[name])

    def __iter__(self) -> Iterator[str]:
        return (name for name in _DTYPES if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Namespace:
    int64, logistic = int, staticmethod(lax.logistic)

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def assigned(array: jax.Array, key: Any, values: jax.Array) -> jax.Array:
        return array.at[key].set(values)

    def cos(self, x: jax.Array) -> jax.Array:
        return self._once(jnp.cos(x))

    def sin(self, x: jax.Array) -> jax.Array:
        return self._once(jnp.sin(x))

    def _once(self, x: jax.Array) -> jax.Array:
        """XLA takes a sine to be cheap, and would compute it again for every head. It keeps a quotient."""
        return self.divide(x, jnp.ones_like(x))

    @staticmethod
    def take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
        """Indices are in range. By default JAX would check, and XLA then fuses far worse."""
        return jnp.take(x, indices, axis, mode="clip")

    @staticmethod
    def divide(x: jax.Array, divisor: jax.Array) -> jax.Array:
        """Exactly. XLA would multiply by the reciprocal of a divisor that it knows to be constant or broadcast."""
        return x / lax.optimization_barrier(jnp.broadcast_to(divisor, x.shape))  # type: ignore[no-any-return]


@functools.lru_cache(128)  # a program holds on to scores of memory maps, of which a process may have only so many
def _compiled(maths: Callable[[Call, Any], Any], skeleton: Skeleton) -> Callable[..., Any]:
    def run(*arrays: jax.Array) -> Any:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            return skeleton.run(maths, *arrays)

    return jax.jit(run)


class JAX(Framework):
    name = "jax"
    version = jax.__version__
    xp = _Namespace()
    dtypes = _Dtypes()
    compile_seconds = 0.5
    host = JaxHost()

    def __init__(self) -> None:
        self.dtype_names = {dtype: name for name, dtype in _DTYPES.items()}

    def owns(self, cls: type) -> bool:
        return issubclass(cls, jax.Array | jax.core.Tracer) or cls.__name__ == "ArrayImpl"

    def describe(self, arrays: Sequence[jax.Array]) -> tuple[str, bool, bool]:
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return jax.default_backend(), False, True
        places = {device for array in arrays for device in array.devices()}
        kinds = {device.platform for device in places}
        return max(kinds) + " devices" * (len(places) > 1), False, False

    def device(self, array: jax.Array) -> None:
        """JAX moves what it makes to where the operands are."""

    def evaluate(self, maths: Callable[[Call, Any], Any], call: Call, arguments: Any) -> Any:
        # Op by op, an eager call would compile each of hundreds of steps, and its scan afresh every time.
        skeleton, arrays = split(call, arguments)
        return _compiled(maths, skeleton)(*arrays)

    def from_numpy(self, array: HostArray, device: Any = None) -> jax.Array:
        return jax.device_put(np.array(array))  # type: ignore[no-any-return]  # `jnp.asarray` compiles per shape

    def to_numpy(self, array: jax.Array) -> HostArray:
        return np.asarray(array)

    def with_float64(self) -> AbstractContextManager[object]:
        return jax.enable_x64(True)  # type: ignore[no-any-return]

    def gradients(self, loss: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return list(jax.jit(jax.grad(loss, range(len(arrays))))(*arrays))

    def stop_gradient(self, array: jax.Array) -> jax.Array:
        return lax.stop_gradient(array)

    def recompute(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return jax.checkpoint(step, prevent_cse=False)

    def scan(self, step: Step, carry: jax.Array, inputs: Sequence[jax.Array]) -> tuple[Any, tuple[Any, ...]]:
        return lax.scan(lambda state, slices: step(state, *slices), carry, tuple(inputs))
