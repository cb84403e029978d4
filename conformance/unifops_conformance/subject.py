"""The thing under test: one implementation on one framework, called with NumPy arrays and answering in them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import unifops
from unifops.plugin import FLOATS, Framework, Implementation

from . import oracle
from .comparisons import MismatchError, require, require_identical, under_law
from .oracle import Array

if TYPE_CHECKING:
    from .laws import Profile


class UnavailableError(Exception):
    """The framework cannot express a case's input."""


_PAIRS = {
    "causal_conv1d": "out, state",
    "gated_delta": "out, state",
    "fp8_quantize": "codes, scales",
    "rope_attention": "out, cache",
}

_CHECKED = {*oracle.PADDINGS, "cache"}

NOT_RUN = unifops.DeclinedError, UnavailableError


class HostArray(np.ndarray[Any, Any]):
    """An argument that reaches the op as a NumPy array, whatever the framework."""


@dataclass(frozen=True)
class ConfiguredRope(oracle.Rope):
    """A rope that the op gets from ``Rope.from_config``, while the oracle reads the inherited fields."""

    config: Mapping[str, Any] = field(default_factory=dict)
    layer_type: str | None = None


def map_arrays(function: Callable[[Array], Any], argument: Any) -> Any:
    """Apply ``function`` to an array, or to the arrays in a cache or a table."""
    if isinstance(argument, oracle.KVCache | oracle.RopeTable):
        return type(argument)(*(map_arrays(function, part) for part in argument))
    return function(argument) if isinstance(argument, np.ndarray) else argument


def _on_host(array: Array) -> Array:
    return array.view(HostArray) if array.dtype.kind in "ib" else array


class Subject:
    registered = True
    """Whether it is an implementation that unifops dispatches to, and not an adapter."""
    device = "cpu"

    def __init__(self, framework: Framework, implementation: str) -> None:
        self.framework, self.implementation = framework, implementation
        with framework.with_float64():
            self.dtypes = tuple(filter(self.has, FLOATS))

    def __str__(self) -> str:
        return f"{self.framework.name}/{self.implementation}{f'@{self.device}' * (self.device != 'cpu')}"

    def on(self, device: str) -> Self:
        """The same subject, given arrays on this device.

        Raises:
            LookupError: The framework has no such device.
        """
        if device == self.device:
            return self
        self.framework.find_device(device)
        moved = copy(self)
        moved.device = device
        return moved

    def profiles(self, of_every_op: Sequence["Profile"]) -> list["Profile"]:
        """What it can be asked to compute."""
        return [each for each in of_every_op if self._registered(each.op)]

    def reproducible(self, op: str) -> bool:
        return any(each.reproducible for each in self._registered(op))

    @property
    def shares_memory(self) -> bool:
        """Whether the op is handed the very memory that a case laid out, and not a copy."""
        return self.device == "cpu" and self._wraps_numpy

    @cached_property
    def _wraps_numpy(self) -> bool:
        array = np.zeros(2, np.float32)[1:]
        with suppress(Exception):  # every check will show the error
            sent = self.framework.from_numpy(array)
            array += 1
            return not self.framework.compile_seconds and bool(self.framework.to_numpy(sent).any())
        return False

    @property
    def has_strides(self) -> bool:
        return not self.framework.compile_seconds  # a compiler picks its own layouts

    @property
    def has_gradients(self) -> bool:
        return type(self.framework).gradients is not Framework.gradients

    def framework_threads(self) -> int | None:
        return self.framework.host.threads()[0] if self.framework.host else None

    def invoke(self, op: str, arguments: dict[str, Any]) -> Any:
        """Run ``op`` on the framework's own arrays."""
        with unifops.use(self.implementation, fallback=not self._registered(op)):
            return getattr(unifops, op)(**arguments)

    def gradients(self, loss: Callable[..., Any], arrays: list[Any]) -> list[Any]:
        return list(self.framework.gradients(loss, arrays))

    def require_refusal(self, op: str, what: str, arguments: dict[str, Any]) -> None:
        """Values are checked only on the host, so that is where indices are left, and the scales to be packed."""
        subject = self if op in unifops.OPS else self.on("cpu")
        if subject.device != "cpu":
            arguments = arguments | {name: map_arrays(_on_host, arguments[name]) for name in _CHECKED & {*arguments}}
        error = subject._refusal(op, what, arguments)
        require(op in str(error), f"the error for {what} does not name {op}: {error}")

    def call(self, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Run ``op`` and check that it modified nothing but what was donated, and not even that if it raised.

        Returns:
            The result, and a copy of the arguments as they were before the call.
        """
        originals = deepcopy(arguments)
        sent = {name: self.send(argument) for name, argument in arguments.items()}
        kept = dict(originals)
        try:
            result = self.invoke(op, sent)
            if arguments.get("donate"):
                kept.pop("cache" if "cache" in kept else "state", None)
        finally:
            with under_law("No argument is modified."):
                for name, original in kept.items():
                    self._require_unmodified(name, sent[name], original)
        if names := _PAIRS.get(op):
            is_pair = type(result) is tuple and len(result) == 2
            require(is_pair, f"got {type(result).__name__}, expected a tuple ({names})")
        return self.fetch(result), originals

    def send(self, argument: Any) -> Any:
        """Turn a case's argument into what a user of this framework would pass."""
        match argument:
            case HostArray():
                return np.asarray(argument)
            case np.ndarray():
                self._dtype(argument.dtype.name)
                return self._view(argument) if self._needs_view(argument) else self._placed(argument)
            case np.dtype():
                return self._dtype(argument.name)
            case oracle.KVCache():
                return unifops.KVCache(*map(self.send, argument))
            case oracle.RopeTable(cos, sin, interleaved):
                return unifops.RopeTable(self.send(cos), self.send(sin), interleaved=interleaved)
            case ConfiguredRope():
                return unifops.Rope.from_config(argument.config, layer_type=argument.layer_type)
            case oracle.Rope(dim, base, interleaved, scaling):
                return unifops.Rope(dim, base=base, interleaved=interleaved, scaling=scaling)
        return argument

    def fetch(self, result: Any) -> Any:
        """Bring a result back to NumPy, checking that it is made of this framework's arrays."""
        if isinstance(result, unifops.KVCache):
            return oracle.KVCache._make(None if part is None else self.fetch(part) for part in result)
        if isinstance(result, tuple):
            return tuple(map(self.fetch, result))
        require(self.framework.owns(type(result)), f"got {type(result)}, expected an array of {self.framework.name}")
        if self.device != "cpu":
            found = self.framework.device(result)
            require(found == self.framework.find_device(self.device), f"got an array on {found}, not {self.device}")
        return self.framework.to_numpy(result)

    def has(self, dtype: str) -> bool:
        return dtype in self.framework.dtypes

    def flushes_subnormals(self) -> bool:
        """Whether the framework's own arithmetic reads them as zero, as XLA's does. The contract allows that."""
        tiny = self._placed(np.full(1, 2.0**-127, np.float32))
        return self.implementation != "cpu" and not self.framework.to_numpy(tiny + tiny).any()

    def _registered(self, op: str) -> list[Implementation]:
        known = unifops.implementations(op, self.framework) if op in unifops.OPS else ()
        return [each for each in known if each.name == self.implementation]

    def _refusal(self, op: str, what: str, arguments: dict[str, Any]) -> Exception:
        with under_law("Bad input raises ValueError or TypeError before anything is written."):
            try:
                self.call(op, arguments)
            except (ValueError, TypeError) as error:
                return error
            raise MismatchError(f"{op} accepted {what}")

    def _placed(self, array: Array) -> Any:
        device = None if self.device == "cpu" else self.framework.find_device(self.device)
        return self.framework.from_numpy(array, device)

    def _needs_view(self, array: Array) -> bool:
        return not (array.flags.c_contiguous or self.shares_memory) and self.has_strides and array.dtype.name in FLOATS

    def _view(self, array: Array) -> Any:
        """For a framework that copies what it is given: a transpose or a slice of its own making."""
        if array.flags.f_contiguous:
            return self._placed(array.mT.copy()).mT
        beside, size = np.full_like(array, np.nan), array.shape[-1]
        return self._placed(np.concatenate([beside, array, beside], axis=-1))[..., size : 2 * size]

    def _dtype(self, name: str) -> Any:
        if not self.has(name):
            raise UnavailableError(f"has no {name}")
        return self.framework.dtypes[name]

    def _require_unmodified(self, name: str, sent: Any, original: Any) -> None:
        if isinstance(original, oracle.KVCache | oracle.RopeTable):
            for part, value in original._asdict().items():
                self._require_unmodified(f"{name}.{part}", getattr(sent, part), value)
        elif isinstance(original, np.ndarray):
            now = sent if isinstance(original, HostArray) else self.framework.to_numpy(sent)
            # JAX may have narrowed 64-bit integers on the way in.
            require_identical(f"modified argument {name}", now.astype(original.dtype), original)
