"""Keeps a cache's capacity the same in processes that each hold some of its rows, without a message."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from unifops.checks import Checker, on_host
from unifops.kv_cache import KVCache, beside
from unifops.padding import read_padding
from unifops.plugin import Array


class Growth(NamedTuple):
    """The capacity that every process can tell is enough, and all rows' new lengths if every process can tell those."""

    capacity: int
    grows: bool
    lengths: Array | None

    def applied(self, xp: Any, cache: KVCache) -> KVCache:
        def widened(part: Array) -> Array:
            rows, heads, slots, dim = part.shape
            if slots >= self.capacity:
                return part
            spare = xp.zeros((rows, heads, self.capacity - slots, dim), dtype=part.dtype, device=part.device)
            return xp.concat((part, spare), axis=2)

        return cache._replace(keys=widened(cache.keys), values=widened(cache.values))


def foresee(check: Checker, like: Array, values: Mapping[str, Any], hidden: set[str]) -> Growth:
    """What a call to `rope_attention` needs. `check` has its whole sizes, and `values` its whole arguments by path.

    Of those in `hidden`, a process knows only its own rows, so the worst is assumed.
    """
    time, capacity, held = check.sizes["time"], check.sizes.setdefault("capacity", 0), values.get("cache.lengths")
    grow = check.flag("grow", values.get("grow", True))
    most = capacity + time if grow or held is None else capacity
    if "cache.lengths" in hidden:
        return Growth(most, most > capacity, None)

    known = hidden.isdisjoint(("lengths", "mask"))
    lengths, mask = (values.get("lengths"), values.get("mask")) if known else (None, None)
    totals = read_padding(check, lengths, mask, None).counts()
    if held is not None:
        held = check.within("cache.lengths", check.indices("cache.lengths", held), "capacity")
        both_on_host = on_host(held) and on_host(totals)
        totals = held + totals if both_on_host else beside(check, like, held) + beside(check, like, totals)
    if not on_host(totals) or check.framework.traces_python():
        totals = check.framework.xp.clip(beside(check, like, totals), 0, most)
    elif grow:
        most = max(capacity, *totals.tolist(), 0)
        if most > capacity and held is not None and values.get("donate"):
            most = max(most, 2 * capacity)  # room to append in place
    return Growth(most, most > capacity, beside(check, like, totals) if known else None)
