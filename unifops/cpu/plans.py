"""A recorded call, made ready to run again on other arrays of the same layouts."""

import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from unifops.cpu.frames import Table, View, words
from unifops.cpu.launch import run
from unifops.cpu.memory import allocator, extent
from unifops.cpu.tape import Launch, Tape
from unifops.padding import Tokens
from unifops.plugin import Array, Framework, HostArray, HostBridge

_MOST_KEPT = 4096  # elements of tables and token lists that one plan may hold on to


class UnrepeatableError(Exception):
    """The call did more than allocate and launch, such as cast an argument."""


class Plan:
    """Arrays are known by their slot: the call's arguments in order, and then what it allocated."""

    def __init__(
        self, framework: Framework, host: HostBridge, inputs: list[Array], keyed: list[Array], tape: Tape, result: Any
    ) -> None:
        """`keyed` are the inputs whose values, too, will be the same in every call."""
        self._framework, self._host, self._address = framework, host, host.address
        arrays = inputs + tape.allocations
        buffers = [host.buffer(array) for array in arrays]
        self._slots = {id(array): slot for slot, array in enumerate(arrays)}
        self._twins = [(at, self._slots[id(each)]) for at, each in enumerate(inputs) if self._slots[id(each)] != at]
        self._allocators = [allocator(host, tuple(shape), dtype) for _, dtype, shape, _, _ in buffers[len(inputs) :]]
        self._kept: list[HostArray] = []
        self._used = {self._slot(array) for array in keyed}
        self._launches = [self._launcher(launch, len(arrays)) for launch in tape.launches]
        # Values may have been read from an array that no kernel gets, or from one given twice that could be a mask.
        unread = len(self._used) < len(self._slots) or any(inputs[at].ndim == 2 for at, _ in self._twins)
        if unread or not all(map(self._address, inputs)) or sum(each.size for each in self._kept) > _MOST_KEPT:
            raise UnrepeatableError

        self._result, self._donated = self._builder(result), [*map(self._slot, tape.donations)]
        # A donated input meets another when their addresses differ by an amount in this range.
        spans = [[edge - buffer[0] for edge in extent(buffer)] for buffer in buffers[: len(inputs)]]
        self._apart = [
            (donated, other, spans[donated][0] - end, spans[donated][1] - start)
            for donated in self._donated
            for other, (start, end) in enumerate(spans)
            if other != donated
        ]

    def __call__(self, arrays: list[Array]) -> Any:
        """The call's result, or None, with nothing written, if these arrays share memory in another way."""
        addresses = [*map(self._address, arrays)]
        if 0 in addresses:  # its storage was freed
            return None
        for one, other in self._twins:
            if arrays[one] is not arrays[other]:
                return None
        for donated, other, low, high in self._apart:
            if low < addresses[other] - addresses[donated] < high:
                return None
        for donated in self._donated:
            self._host.reclaim(arrays[donated])
        for allocate in self._allocators:
            arrays.append(array := allocate())
            addresses.append(self._address(array))
        for kernel, nanoseconds, pack, pick, pieces in self._launches:
            run(kernel, self._host, nanoseconds, pack(*pick(addresses + pieces)))
        return self._result(arrays)

    def _slot(self, array: Array) -> int:
        if id(array) not in self._slots:
            raise UnrepeatableError
        return self._slots[id(array)]

    def _launcher(self, launch: Launch, slots: int) -> tuple[str, int, Any, Any, list[Any]]:
        """The frame, cut into the pieces that lie between the addresses of arrays."""
        pieces, order = [b""], [slots]
        for value in launch.arguments:
            if isinstance(value, Table) and value.values is not None:
                self._kept.append(values := value.values.copy())  # it may be a view of the caller's indices
                value = Table(values)
            elif isinstance(value, Tokens):
                self._kept += [each for each in (value.order, value.starts) if each is not None]
            packed = words(self._host, value)
            if isinstance(value, int | float | Table | Tokens | None):
                pieces[-1] += packed
            else:
                self._used.add(slot := self._slot(value.base if isinstance(value, View) else value))
                order += slot, slots + len(pieces)
                pieces.append(packed[8:])
        pack = struct.Struct("=" + "q".join(f"{len(piece)}s" for piece in pieces)).pack
        return launch.kernel, launch.nanoseconds, pack, itemgetter(*order), pieces

    def _builder(self, result: Any) -> Callable[[list[Array]], Any]:
        if result is None:
            return lambda arrays: None
        if isinstance(result, tuple):
            if type(result) is tuple and all(id(part) in self._slots for part in result):
                return itemgetter(*map(self._slot, result))
            make, parts = getattr(result, "_make", tuple), [self._builder(part) for part in result]
            return lambda arrays: make([part(arrays) for part in parts])
        framework = self._framework
        if id(result) not in self._slots and framework.dtype_names[result.dtype] == "int64":  # a cache's lengths
            values = np.array(framework.to_numpy(result))
            return lambda arrays: framework.from_numpy(values.copy())
        return itemgetter(self._slot(result))
