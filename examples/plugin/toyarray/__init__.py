"""Stands in for your array library: NumPy's array API, on an array type that unifops has never seen."""

from collections.abc import Callable
from typing import Any

import numpy as np


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values)

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "ndim", "size", "dtype", "device", "T", "mT"):
            raise AttributeError(name)
        return _wrapped(getattr(self.values, name))

    def __bool__(self) -> bool:
        return bool(self.values)

    def __getitem__(self, index: Any) -> Any:
        return Array(self.values[_unwrapped(index)])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _lifted(getattr(ufunc, method))(*inputs, **options)


def _wrapped(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_wrapped, value))
    return Array(value) if isinstance(value, np.ndarray | np.generic) else value


def _unwrapped(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_unwrapped, value))
    return value.values if isinstance(value, Array) else value


def _lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    @np.errstate(all="ignore")
    def call(*args: Any, **options: Any) -> Any:
        return _wrapped(function(*_unwrapped(args), **{name: _unwrapped(each) for name, each in options.items()}))

    return call


def __getattr__(name: str) -> Any:
    found = getattr(np, name)
    return _lifted(found) if callable(found) and not isinstance(found, type) else found
