"""Lets a call that repeats skip its checks and its dispatch.

A model makes the same few calls for every layer and token, and when decoding, checking one takes longer than its
kernel does. So each call gets a key: its options, the layout of every array, and the values of its indices. The second
call with a key is recorded, and later ones run that plan on their own arrays. A cache's lengths change with every
token, so the key has only their magnitude, and the plan follows them.
"""

import functools
import marshal
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from unifops.cpu.plans import Plan, UnrepeatableError
from unifops.cpu.tape import Tape, recording
from unifops.dispatch import current_scope, explain
from unifops.entry import Parameters, Result, through_framework
from unifops.kv_cache import KVCache
from unifops.plugin import INTEGERS, Array, Framework, HostBridge
from unifops.registry import load_framework, module_of
from unifops.rotary import Rope, RopeTable
from unifops.tracing import untraced

_MOST_KEYS = 512  # per op
_LONGEST_KEY = 512
_FEW_INDICES, _MOST_INDICES = 128, 1024  # a few are quicker to list than to convert
_SEEN_ONCE, _UNREPEATABLE = "seen once", "unrepeatable"
_CONTAINERS = {tuple, list, RopeTable}


class _Keyer:
    """Makes the keys of calls on one framework."""

    def __init__(self, cls: type, framework: Framework, host: HostBridge) -> None:
        self.framework, self.host, self._classes = framework, host, {cls}
        self._constants = {type(None), bool, int, float, str, type, Rope, type(framework.dtypes["float32"])}
        # FP8 codes may be uint8.
        self.index_dtypes = {framework.dtypes.get(name) for name in ("bool", *INTEGERS) if name != "uint8"}
        self._length_dtypes = {framework.dtypes["int32"], framework.dtypes["int64"]}

    def read(self, values: Iterable[Any], key: list[Any], arrays: list[Array], lengths: list[int]) -> bool:
        """Add `values` to `key`, and their arrays and cache lengths to those. False if they cannot have a key."""
        classes, layout_of, index_dtypes = self._classes, self.host.layout, self.index_dtypes
        for value in values:
            cls = type(value)
            if cls in classes:
                if (layout := layout_of(value)) is None:
                    return False
                key.append(layout)
                arrays.append(value)
                if layout[0] in index_dtypes and not self._read_indices(value, key):
                    return False
            elif cls in self._constants:
                key += cls, value
            elif cls in _CONTAINERS:
                key += cls, len(value)
                if len(key) + len(value) > _LONGEST_KEY or not self.read(value, key, arrays, lengths):
                    return False
            elif cls is KVCache:
                if not self.read(self._without_lengths(value, key, lengths), key, arrays, lengths):
                    return False
            elif self.framework.owns(cls):
                classes.add(cls)  # for the next call
                return False
            elif isinstance(value, np.dtype):  # each has a class of its own
                key += cls, value
            elif not (cls is np.ndarray and value.dtype.kind in "biu" and self._read_indices(value, key)):
                return False
        return True

    def _without_lengths(self, cache: KVCache, key: list[Any], lengths: list[int]) -> Iterable[Any]:
        """What is left to read of a cache. Lengths in any unusual form are, and become part of the key."""
        keys, values, held, offsets = cache
        layout = self.host.layout(held) if type(held) in self._classes else None
        if layout is None or layout[0] not in self._length_dtypes or held.ndim != 1:
            key.append(KVCache)
            return cache
        lengths += held.tolist()
        key += KVCache, layout, max(lengths, default=0).bit_length()
        return keys, values, offsets

    def _read_indices(self, values: Any, key: list[Any]) -> bool:
        count = math.prod(values.shape)
        if count > _MOST_INDICES:
            return False
        if count > _FEW_INDICES and type(values) is not np.ndarray:
            values = self.framework.to_numpy(values)
        data = values.tobytes() if type(values) is np.ndarray else marshal.dumps(values.tolist())
        key += values.dtype, *values.shape, data
        return True


_keyers: dict[str | None, _Keyer | None] = {None: None}
_modules: dict[type, str] = {}


@untraced
def _module_with_keyer(cls: type) -> str | None:
    if cls not in _modules:
        if (module := module_of(cls)) is None:
            return None
        framework = load_framework(module)
        _keyers.setdefault(module, _Keyer(cls, framework, framework.host) if framework.host else None)
        _modules[cls] = module
    return _modules[cls]


def replayable(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    op = through_framework(function)
    plans: dict[Hashable, Any] = {}
    first_name = function.__code__.co_varnames[0]

    @functools.wraps(op)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        keyer = _keyers[_module_with_keyer(type(args[0] if args else kwargs.get(first_name)))]
        if keyer is None or (mode := keyer.host.mode()) is None:
            return op(*args, **kwargs)
        choice, reports = current_scope()
        parts: list[Any] = [keyer, mode, choice, *kwargs]
        arrays: list[Array] = []
        lengths: list[int] = []
        if reports or not keyer.read((*args, *kwargs.values()), parts, arrays, lengths):
            return op(*args, **kwargs)

        plan = plans.get(key := tuple(parts))
        if type(plan) is Plan:
            result: Result | None = plan(arrays, lengths)
            if result is not None:
                return result
        elif plan is _SEEN_ONCE:
            result, plans[key] = _record(keyer, arrays, lengths, functools.partial(op, *args, **kwargs))
            return result
        if plan is not _UNREPEATABLE:
            if len(plans) >= _MOST_KEYS:
                plans.clear()
            plans[key] = _SEEN_ONCE
        return op(*args, **kwargs)

    return call


def _record(
    keyer: _Keyer, arrays: list[Array], lengths: list[int], run: Callable[[], Result]
) -> tuple[Result, Plan | str]:
    token = recording.set(tape := Tape())
    try:
        with explain() as report:
            result = run()
    finally:
        recording.reset(token)
    if [decision.ran for decision in report.calls] != ["cpu"] or keyer.framework.describe(arrays)[1]:  # or gradients
        return result, _UNREPEATABLE
    keyed = [array for array in arrays if array.dtype in keyer.index_dtypes]
    try:
        return result, Plan(keyer.framework, keyer.host, arrays, keyed, lengths, tape, result)
    except UnrepeatableError:
        return result, _UNREPEATABLE
