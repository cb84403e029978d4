"""A recorded call, made ready to run again on other arrays of the same layouts."""

import struct
from array import array as array_of
from collections.abc import Callable
from operator import add, itemgetter, le
from typing import Any

import numpy as np

from unifops.buffers import extent
from unifops.cpu.frames import Table, View, words
from unifops.cpu.launch import out_of_memory, starter
from unifops.cpu.memory import allocator
from unifops.cpu.tape import Launch, Tape
from unifops.kv_cache import KVCache
from unifops.padding import Tokens
from unifops.plugin import Array, Framework, HostArray, HostBridge

_MOST_KEPT = 4096  # elements of tables and token lists that one plan may hold on to


class UnrepeatableError(Exception):
    """The call did more than allocate and launch, such as cast an argument."""


class Plan:
    """Arrays are known by their slot: the call's arguments in order, what it allocated, and its advancing tables."""

    def __init__(
        self,
        framework: Framework,
        host: HostBridge,
        inputs: list[Array],
        keyed: list[Array],
        lengths: list[int],
        tape: Tape,
        result: Any,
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
        self._lengths, self._longest = lengths, tape.longest
        given = (value for launch in tape.launches for value in launch.arguments)
        advancing: dict[int, Any] = {
            id(each): each.values for each in given if lengths and type(each) is Table and each.advances
        }
        leads = {table: tuple((values - lengths).tolist()) for table, values in advancing.items()}
        self._leads = list(set(leads.values()))
        self._table_slots = {table: len(arrays) + self._leads.index(lead) for table, lead in leads.items()}
        self._launches = [self._launcher(launch, len(arrays) + len(self._leads)) for launch in tape.launches]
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
            if other > donated or other not in self._donated
        ]

    def __call__(self, arrays: list[Array], lengths: list[int]) -> Any:
        """The call's result, or None, with nothing written, if memory is shared in another way or the cache is full."""
        longest = self._longest
        if lengths != self._lengths and not (longest and min(lengths) >= 0 and all(map(le, lengths, longest))):
            return None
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
        for leads in self._leads:
            arrays.append(table := array_of("q", [*map(add, lengths, leads)]))
            addresses.append(table.buffer_info()[0])
        arrays.append(lengths)
        for kernel, start, pack, pick, pieces in self._launches:
            if start(pack(*pick(addresses + pieces))):
                raise out_of_memory(kernel)
        return self._result(arrays)

    def _slot(self, array: Array) -> int:
        if id(array) not in self._slots:
            raise UnrepeatableError
        return self._slots[id(array)]

    def _launcher(self, launch: Launch, slots: int) -> tuple[str, Any, Any, Any, list[Any]]:
        """The frame, cut into the pieces that lie between the addresses of arrays."""
        header, start = starter(launch.kernel, self._host, launch.nanoseconds)
        pieces, order = [header], [slots]
        for value in launch.arguments:
            slot = self._table_slots.get(id(value))
            if isinstance(value, Table) and value.values is not None:
                self._kept.append(values := value.values.copy())  # it may be a view of the caller's indices
                value = Table(values)
            elif isinstance(value, Tokens):
                self._kept += [each for each in (value.order, value.starts) if each is not None]
            packed = words(self._host, value)
            if not isinstance(value, int | float | Table | Tokens | None):
                self._used.add(slot := self._slot(value.base if isinstance(value, View) else value))
            if slot is None:
                pieces[-1] += packed
            else:
                order += slot, slots + len(pieces)
                pieces.append(packed[8:])
        pack = struct.Struct("=" + "q".join(f"{len(piece)}s" for piece in pieces)).pack
        return launch.kernel, start, pack, itemgetter(*order), pieces

    def _builder(self, result: Any) -> Callable[[list[Array]], Any]:
        if result is None:
            return lambda arrays: None
        if isinstance(result, tuple):
            if type(result) is tuple and all(id(part) in self._slots for part in result):
                return itemgetter(*map(self._slot, result))
            kind, parts = type(result), [self._builder(part) for part in result]
            if isinstance(result, KVCache) and self._lengths:
                parts[2] = self._lengths_builder(result.lengths)
            return lambda arrays: tuple.__new__(kind, [part(arrays) for part in parts])
        framework = self._framework
        if id(result) not in self._slots and framework.dtype_names[result.dtype] == "int64":  # a cache's indices
            values = np.array(framework.to_numpy(result))
            return lambda arrays: framework.from_numpy(values.copy())
        return itemgetter(self._slot(result))

    def _lengths_builder(self, after: Array) -> Callable[[list[Array]], Array]:
        counts, from_numpy = (self._framework.to_numpy(after) - self._lengths).tolist(), self._framework.from_numpy
        return lambda arrays: from_numpy(np.array([*map(add, arrays[-1], counts)], np.int64))
