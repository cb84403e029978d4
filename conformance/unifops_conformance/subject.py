"""The thing under test: one implementation on one framework, called with NumPy arrays and answering in them."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import unifops
from unifops.plugin import Framework

from . import oracle
from .comparisons import require, require_identical
from .oracle import Array


class UnavailableError(Exception):
    """The framework cannot express a case's input."""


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


@dataclass(frozen=True)
class Subject:
    framework: Framework
    implementation: str

    def call(self, op: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Run ``op`` and check that it modified nothing but what was donated, and not even that if it raised.

        Returns:
            The result, and a copy of the arguments as they were before the call.
        """
        originals = deepcopy(arguments)
        sent = {name: self.send(argument) for name, argument in arguments.items()}
        kept = dict(originals)
        try:
            with unifops.use(self.implementation):
                result = getattr(unifops, op)(**sent)
            if arguments.get("donate"):
                kept.pop("cache" if "cache" in kept else "state", None)
        finally:
            for name, original in kept.items():
                self._require_unmodified(name, sent[name], original)
        return self.fetch(result), originals

    def send(self, argument: Any) -> Any:
        """Turn a case's argument into what a user of this framework would pass."""
        match argument:
            case HostArray():
                return np.asarray(argument)
            case np.ndarray():
                self._dtype(argument.dtype.name)
                return self.framework.from_numpy(argument)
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
        return self.framework.to_numpy(result)

    def has(self, dtype: str) -> bool:
        return dtype in self.framework.dtypes

    def flushes_subnormals(self) -> bool:
        """Whether the framework's own arithmetic reads them as zero, as XLA's does. The contract allows that."""
        tiny = self.framework.from_numpy(np.full(1, 2.0**-127, np.float32))
        return self.implementation != "cpu" and not self.framework.to_numpy(tiny + tiny).any()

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
