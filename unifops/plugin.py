"""The plugin API: what a framework supplies, and what an implementation of an op looks like.

A `Framework` holds no op's maths and an `Implementation` need not name a framework, so each of
either kind works with all of the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from unifops.buffers import Buffer, OpenMP

Array: TypeAlias = Any
"""An array of any framework."""

HostArray: TypeAlias = NDArray[Any]

Step: TypeAlias = Callable[..., tuple[Array, tuple[Array, ...]]]

OPS = (
    "causal_conv1d",
    "gated_delta",
    "fp8_quantize",
    "fp8_dequantize",
    "fp8_linear",
    "fp8_fake_quantize",
    "apply_rope",
    "attention",
    "rope_attention",
    "linear",
    "rms_norm",
)
FLOATS = ("float32", "bfloat16", "float16", "float64")
INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8")
DTYPES = (*FLOATS, *INTEGERS, "bool", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")


class HostBridge(ABC):
    """Lends a framework's CPU arrays to kernels that work on raw buffers."""

    @abstractmethod
    def buffer(self, array: Array) -> Buffer:
        """The array's own memory, which must stay valid while the array lives."""

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Array]:
        """A function that makes a new contiguous array for a kernel to fill."""

    def address(self, array: Array) -> int:
        return self.buffer(array)[0]

    def mode(self) -> Hashable:
        """The framework's settings that bear on `Framework.describe`. None prevents replay.

        Replay needs `reclaim` to return the array that it is given.
        """
        return None

    def layout(self, array: Array) -> tuple[Hashable, ...] | None:
        """An array's dtype, then all else but its address and values that may bear on a call. None prevents replay."""
        return None

    def reclaim(self, donated: Array) -> Array | None:
        """An array of the same values that a kernel may write into, if that is cheaper than a new one."""
        return None

    def defer(self, call: "Call", arguments: Any) -> Any:
        """Add the CPU kernel to a trace, to be run on the values later. Only asked if `defers` says so."""
        raise NotImplementedError

    def defers(self, call: "Call") -> bool:
        return False

    def held_back(self, call: "Call", arguments: Any) -> str | None:
        """`Implementation.held_back`, for the CPU kernels."""
        return None

    def threads(self) -> tuple[int | None, OpenMP | None]:
        """The framework's thread count, and its OpenMP runtime if kernels should borrow those threads."""
        return None, None


class GPU(NamedTuple):
    """`capability` is 90 for sm_90. `shared_memory` is the most bytes of it that one program can have."""

    capability: int
    processors: int
    shared_memory: int


class TritonBridge(ABC):
    """Says that Triton takes a framework's arrays as they are, and tells a launch what else it needs to know."""

    @abstractmethod
    def buffer(self, array: Array) -> Buffer:
        """Where the array lies on its device, with strides that count elements."""

    @abstractmethod
    def reclaim(self, donated: Array) -> Array | None:
        """The same array, if a kernel may write into it."""

    @abstractmethod
    def gpu(self, array: Array) -> GPU:
        """The device that holds the array."""

    @abstractmethod
    def selected(self, array: Array) -> AbstractContextManager[object]:
        """A context in which Triton launches on the device that holds the array."""

    def capturing(self, array: Array) -> bool:
        """Whether work on the array's device is being captured in a graph instead of being run."""
        return False

    attend: Callable[..., Array] | None = None
    """The framework's fused attention in float32, as `Natives.attend`, which is used wherever it serves."""


class Framework(ABC):
    """An array library, registered under the `unifops.frameworks` entry point group."""

    name: str
    version = "unknown"
    xp: Any
    """Its array API namespace."""
    dtypes: Mapping[str, Any]
    """The members of `DTYPES` that it has."""
    cpu: Any = None
    """Its CPU device."""
    reinterprets = True
    """Whether `reinterpret` works. Otherwise float8 is cast, which must be exact for the values that it has."""
    differentiates_traces = True
    """Whether the gradient of a traced call may be taken later. If not, `branch` must work in a trace."""
    compile_seconds = 0.0
    """About how long the reference takes to compile for a new shape. `unifops conform` then runs a sample of it."""
    host: HostBridge | None = None
    triton: TritonBridge | None = None
    overrides: Sequence["Implementation"] = ()
    """Implementations on the framework's native ops."""

    def __init__(self) -> None:
        self.dtype_names = {dtype: name for name, dtype in self.dtypes.items()}

    @abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are this framework's arrays."""

    @abstractmethod
    def describe(self, arrays: Sequence[Array]) -> tuple[str, bool, bool]:
        """The device, whether gradients are needed and whether values are traced, for the arrays of one call.

        The device is "cpu" only if every array is there.
        """

    @abstractmethod
    def from_numpy(self, array: HostArray, device: Any = None) -> Array:
        """The same values, sharing memory and keeping strides where that is possible."""

    @abstractmethod
    def to_numpy(self, array: Array) -> HostArray:
        """The same values, with ml_dtypes standing in for the dtypes that NumPy lacks."""

    def enter(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call to a public function, before any of its checks."""
        return function(*args, **kwargs)

    def evaluate(self, maths: Callable[["Call", Any], Any], call: "Call", arguments: Any) -> Any:
        """Run array API code. Arithmetic must keep the dtypes that it is given, and pass infinities and NaN quietly."""
        return maths(call, arguments)

    def readable(self, array: Array) -> bool:
        """Whether indices in this array can be looked at without waiting for a device."""
        return self.describe((array,))[::2] == ("cpu", False)

    def device(self, array: Array) -> Any:
        """What the namespace's `device=` arguments take."""
        return array.device

    def find_device(self, name: str) -> Any:
        """The device that a command's `--device` names, such as "cuda:1", or a LookupError that says why not."""
        if name != "cpu":
            raise LookupError("takes no --device but cpu")
        return self.cpu

    def has_float64(self, device: Any) -> bool:
        return True

    def with_float64(self) -> AbstractContextManager[object]:
        """A context in which float64 works, for a framework that does not always allow it."""
        return nullcontext()

    def with_threads(self, count: int) -> AbstractContextManager[object]:
        """A context in which the framework has this many threads, if `HostBridge.threads` reports a count."""
        return nullcontext()

    def gradients(self, loss: Callable[..., Array], arrays: Sequence[Array]) -> Sequence[Array]:
        """The gradient of the scalar `loss(*arrays)` with respect to each array."""
        raise NotImplementedError(f"{self.name} has no gradients")

    def declines_backward(self, call: "Call") -> str | None:
        """Why `attach` cannot serve a call that needs gradients, or None if it can."""
        return f"cannot give {self.name} a backward pass"

    def attach(self, derivative: "Derivative", arrays: Sequence[Array]) -> tuple[Array, ...]:
        """`derivative.forward(arrays)`, with results that the framework can differentiate."""
        raise NotImplementedError

    def callers_context(self) -> Context | None:
        """On a thread that runs a backward pass for another, that one's context, in which `use` may be in force."""
        return None

    def stages(self, call: "Call") -> bool:
        """Whether a traced call goes into the graph whole, to be dispatched each time that the graph runs."""
        return False

    def stage(self, call: "Call", arguments: Any) -> Any:
        raise NotImplementedError

    def traces_python(self) -> bool:
        """Whether Python itself is being traced, so that even lists and NumPy arrays have no values."""
        return False

    def reinterpret(self, array: Array, dtype: str) -> Array:
        """The same bytes as another one-byte dtype. Only frameworks with float8 dtypes are asked."""
        return array.view(self.dtypes[dtype])

    def stop_gradient(self, array: Array) -> Array:
        return array

    def recompute(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """`step`, with its intermediates computed again by the backward pass instead of being kept for it."""
        return step

    def scan(self, step: Step, carry: Array, inputs: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
        """Run `carry, outputs = step(carry, *slices)` along the inputs' first axis, which is never empty.

        Returns the last carry and each output stacked. A tracing framework overrides this with its own loop.
        """
        results = []
        for slices in zip(*(self.xp.unstack(array) for array in inputs), strict=True):
            carry, outputs = step(carry, *slices)
            results.append(outputs)
        return carry, tuple(self.xp.stack(column) for column in zip(*results, strict=True))

    def branch(self, condition: Array, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """The arrays of one of two functions. `otherwise` must be right even if the condition holds."""
        return then() if condition else otherwise()

    def by_size(self, size: Any, for_one: Callable[[], Any], for_more: Callable[[], Any]) -> Any:
        """The arrays of `for_one` if a size is at most 1, and else those of `for_more`, which is right for any."""
        return for_one() if isinstance(size, int) and size <= 1 else for_more()

    def owns_model(self, model: object) -> bool:
        """Whether this is a model for `patch` and `unpatch` to take."""
        return False

    def patch(self, model: Any) -> None:
        """Put the ops into a model, or raise ValueError with nothing changed."""
        raise NotImplementedError

    def unpatch(self, model: Any) -> None:
        raise NotImplementedError


class Call(NamedTuple):
    """The circumstances of one call to an op. `like` is its first argument and `dtype` that array's dtype."""

    op: str
    framework: Framework
    like: Array
    dtype: str
    device: str
    needs_grad: bool
    traced: bool


class Derivative(NamedTuple):
    """One call to an op, as functions of a list of its arrays.

    Attributes:
        forward: The results, which the framework cannot see into.
        backward: `(arrays, cotangents, wanted)` maps indices of `arrays` to their gradients. A cotangent of None is
            zeros. A wanted gradient that is left out must be taken through `reference`.
        reference: The results, from the framework's own differentiable ops.
    """

    forward: Callable[[Sequence[Array]], tuple[Array, ...]]
    backward: Callable[[Sequence[Array], Sequence[Array | None], Sequence[int]], dict[int, Array]]
    reference: Callable[[Sequence[Array]], tuple[Array, ...]]


Backward: TypeAlias = Callable[[Call, Any, tuple[Array | None, ...], frozenset[str]], Mapping[str, Array]]


@dataclass(frozen=True)
class Implementation:
    """One way to run one op, registered under the `unifops.implementations` entry point group.

    `run` and `declines` take the `Call` and the op's checked record from `unifops.arguments`.
    `declines` gives a reason or None. It has no effects, and gives the same answer to calls that differ only in their
    data. Of those that accept, the highest priority runs.
    """

    op: str
    name: str
    run: Callable[[Call, Any], Any]
    declines: Callable[[Call, Any], str | None] = lambda call, arguments: None
    serves: Callable[[Framework], bool] = lambda framework: True
    priority: int = 0
    held_back: Callable[[Call, Any], str | None] = lambda call, arguments: None
    """A reason to run only when `use` names it, such as being slower for this call."""
    reproducible: bool = False
    """A promise that a row's result has the same bits whatever the thread count and the rest of its batch."""
    backward: Backward | None = None
    """For a `run` that the framework cannot differentiate: `(call, arguments, cotangents, wanted)` gives gradients.

    They are named by their place in the record, such as "q" or "scoring.sinks", and have that array's shape and dtype.
    There is a cotangent for each result of `run`, or None for zeros. The reference supplies any that is left out.
    """
    unavailable: Callable[[str], str | None] = lambda device: None
    """Why it would decline every call on a device such as "cpu" or "cuda". `unifops conform` then skips it there."""


def namespace(base: object, **replacements: Any) -> Any:
    """A module's names, with some replaced or added."""
    return SimpleNamespace(**vars(base) | replacements)
