"""Checks a call's arguments. Every error names the op, the argument, what was expected and what came."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from unifops.plugin import FLOATS, INTEGERS, Array, Call, Framework, HostArray
from unifops.registry import framework_of
from unifops.sizes import Size, differ

Indices: TypeAlias = Any
"""Integers or flags: a list, a NumPy array or an array of the call's framework."""

_FLAGS = ("bool", *INTEGERS, *FLOATS)
_SMALLEST, _LARGEST = 2.0**-126, 2.0**128 - 2.0**104  # numbers end up in float32 arithmetic


def either(words: Collection[str]) -> str:
    *rest, last = words
    return f"{', '.join(rest)} or {last}" if rest else last


def on_host(indices: Indices) -> bool:
    """Whether the values that `Checker.indices` returned can be looked at."""
    return type(indices) is np.ndarray


class Checker:
    """The checks of one call.

    Axes go by name. The first array with an axis fixes its size, in `sizes`, and later ones must agree.
    The first array of all fixes the framework, and the dtype of the result.
    """

    __slots__ = ("_arrays", "_names", "dtype", "framework", "op", "sizes")

    framework: Framework
    dtype: str

    def __init__(self, op: str) -> None:
        self.op = op
        self.sizes: dict[str, int] = {}
        self._names: list[str] = []
        self._arrays: list[Array] = []

    def wrong_value(self, name: str, expected: str, got: object) -> ValueError:
        return ValueError(f"{self.op}: {name} must be {expected}, got {got}")

    def wrong_type(self, name: str, expected: str, got: object) -> TypeError:
        return TypeError(f"{self.op}: {name} must be {expected}, got {got}")

    def array(self, name: str, value: Array, axes: Sequence[str] | None, dtypes: Collection[str] = FLOATS) -> str:
        """Check an array of the call's framework, and return the name of its dtype."""
        arrays = self._arrays
        if not arrays or type(value) is not type(arrays[0]):
            self._check_framework(name, value)
        dtype = self.framework.dtype_names.get(value.dtype)
        if dtype is None or dtype not in dtypes:
            raise self.wrong_type(name, either(dtypes), dtype or value.dtype)
        if axes is not None:
            self.shape(name, value.shape, axes)
        if not arrays:
            self.dtype = dtype
        arrays.append(value)
        self._names.append(name)
        return dtype

    def _check_framework(self, name: str, value: Array) -> None:
        framework = framework_of(value)
        if not self._arrays:
            if framework is None:
                raise self.wrong_type(name, "an array of a framework that has a unifops plugin", _kind(value))
            self.framework = framework
        elif framework is not self.framework:
            raise self.wrong_type(name, f"an array of {self.framework.name} like {self._names[0]}", _kind(value))

    def shape(self, name: str, shape: Sequence[int], axes: Sequence[str]) -> None:
        sizes = self.sizes
        fixed = len(sizes)
        known_sizes = tuple(map(sizes.setdefault, axes, shape))
        if len(shape) != len(axes) or (known_sizes != shape and differ(known_sizes, shape)):
            known = dict(list(sizes.items())[:fixed])
            expected = ", ".join(f"{axis}={known[axis]}" if axis in known else axis for axis in axes)
            raise self.wrong_value(name, f"({expected})", tuple(shape))

    def broadcast_shape(self, name: str, shape: Sequence[int], axes: Sequence[str]) -> None:
        """Like `shape`, except that the batch axis may have size 1."""
        at = axes.index("batch")
        if len(shape) == len(axes) and shape[at] == 1:
            axes = [*axes[:at], "batch or 1", *axes[at + 1 :]]
        self.shape(name, shape, axes)

    def grouped_heads(self, name: str, many: str, few: str) -> None:
        """Check that the heads on axis `many` divide evenly among those on axis `few`."""
        count, groups = self.sizes[many], self.sizes[few]
        if not (count and groups) or count % groups != 0:
            raise self.wrong_value(f"{many} of {name}", f"a positive multiple of {few}={groups}", count)

    def not_empty(self, name: str, axis: str) -> None:
        if self.sizes[axis] == 0:
            raise self.wrong_value(f"{axis} of {name}", "at least 1", 0)

    def cast(self, array: Array, dtype: str) -> Array:
        target = self.framework.dtypes[dtype]
        return array if array.dtype == target else self.framework.xp.astype(array, target)

    def indices(self, name: str, value: Indices, *, flags: bool = False) -> Indices:
        """Integers (int64) or flags (bool), as a NumPy array wherever they are on the host.

        Traced values and those on a device stay arrays of the call's framework, and go unchecked.
        """
        framework = self.framework
        if framework.traces_python():
            if not framework.owns(type(value)):
                value = framework.from_numpy(value, framework.device(self._arrays[0]))
        elif isinstance(value, list | tuple | range | np.ndarray):
            return self._host_indices(name, value, flags)
        elif not framework.owns(type(value)):
            raise self.wrong_type(name, f"a list, or an array of NumPy or {framework.name}", _kind(value))
        elif framework.readable(value):
            return self._host_indices(name, framework.to_numpy(value), flags)
        self.array(name, value, None, _FLAGS if flags else INTEGERS)
        return self.cast(value, "bool" if flags else "int64")

    def _host_indices(self, name: str, value: Indices, flags: bool) -> HostArray:
        try:
            values = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self.wrong_value(name, "a rectangular list of numbers", f"one that is not ({error})") from None
        if not flags:
            if values.dtype.kind not in "iu" and values.size:  # an empty list has no dtype of its own
                raise self.wrong_type(name, "integers", values.dtype)
            return values.astype(np.int64, copy=False)
        if values.dtype.kind == "b":
            return values
        if values.dtype.name not in _FLAGS:
            raise self.wrong_type(name, "bool, or numbers that are 0 or 1", values.dtype)
        result = values.astype(bool)
        if (stray := values != result).any():
            raise self.wrong_value(name, "bool, or only 0 and 1", values[stray][0])
        return result

    def within(self, name: str, values: Indices, axis: str) -> Indices:
        """Check that `values` lie from 0 to the size of `axis`, or clamp them there if they cannot be looked at."""
        limit = self.sizes[axis]
        if not on_host(values):
            return self.framework.xp.clip(values, 0, limit)
        for value in values.tolist():
            if not 0 <= value <= limit:
                raise self.wrong_value(name, f"from 0 to {axis}={limit}", value)
        return values

    def integer(self, name: str, value: object, low: int, high: int | None = None) -> int:
        if type(value) is not int:
            if isinstance(value, Size):
                return value  # type: ignore[return-value]
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise self.wrong_type(name, "an integer", repr(value))
            value = int(value)
        if value < low or (high is not None and value > high):
            raise self.wrong_value(name, f"at least {low}" if high is None else f"from {low} to {high}", value)
        return value

    def number(self, name: str, value: Any, *, positive: bool = False) -> float:
        kind = type(value)
        if kind is not float and (kind is bool or not issubclass(kind, numbers.Real)):
            raise self.wrong_type(name, "a number", repr(value))
        if not (_SMALLEST if positive else -_LARGEST) < value < _LARGEST:
            raise self.wrong_value(name, "positive and finite in float32" if positive else "finite in float32", value)
        return float(value)

    def flag(self, name: str, value: object) -> bool:
        if value is True or value is False:
            return value
        if not (isinstance(value, np.bool_ | int) and value in (0, 1)):
            raise self.wrong_type(name, "True or False", repr(value))
        return bool(value)

    def call(self) -> Call:
        """The circumstances of the call, once all its arrays have been checked."""
        framework, arrays = self.framework, self._arrays
        device, needs_grad, traced = framework.describe(arrays)
        if device != "cpu":
            first = framework.device(arrays[0])
            for name, array in zip(self._names, arrays, strict=True):
                if framework.device(array) != first:
                    raise self.wrong_value(name, f"on {first} like {self._names[0]}", framework.device(array))
        return Call(self.op, framework, arrays[0], self.dtype, device, needs_grad, traced)


def _kind(value: object) -> str:
    cls = type(value)
    return cls.__name__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__name__}"
