"""Appends a call's keys and values to the cache."""

from unifops.arguments import RopeAttention
from unifops.checks import on_host
from unifops.plugin import Array
from unifops.reference.arrays import Arrays, pad, take
from unifops.reference.sequences import Sequences
from unifops.sizes import smaller


def common_length(args: RopeAttention) -> int | None:
    """The tokens that each row has cached, if all are known to have as many and the call has no padding."""
    past = args.past
    if args.tokens.order is not None or past.may_overflow or args.tokens.batch == 0:
        return None
    if past.keys is None:
        return 0
    lengths = set(past.lengths.tolist()) if on_host(past.lengths) else set()
    return lengths.pop() if len(lengths) == 1 else None


def appended(sequences: Sequences, args: RopeAttention, k: Array, start: int | None) -> tuple[Array, Array]:
    """The cache's keys and values after the call, given the rotated `k` and the `common_length`."""
    arrays, past = sequences.arrays, args.past

    def append(old: Array | None, other: Array | None, new: Array) -> Array:
        if old is None:
            old = arrays.narrow(arrays.full((args.tokens.sequences, new.shape[2], 0, new.shape[3]), 0))
        has_room = other is not None and old.shape[2] == past.capacity and past.capacity > 0
        in_place = has_room and args.donate and _overwritable(arrays, old, other, args.q, k, args.v, args.scoring.sinks)
        if start is not None:
            return _spliced(arrays, old, new, start, past.capacity, in_place)
        if arrays.frugal:
            cache = old if in_place else _copied(arrays, old, past.capacity)
            return _placed(sequences, cache, new, arrays.here(past.lengths))
        if in_place or (has_room and hasattr(arrays.xp, "assigned")):
            return _scattered(sequences, old, new, arrays.here(past.lengths), in_place)
        return _gathered(sequences, old, new, arrays.here(past.lengths), past.capacity)

    return append(past.keys, past.values, k), append(past.values, past.keys, args.v)


def _overwritable(arrays: Arrays, array: Array, *others: Array | None) -> bool:
    if arrays.call.needs_grad or arrays.call.traced or not hasattr(arrays.xp, "overwritable"):
        return False
    return bool(arrays.xp.overwritable(array, *(each for each in others if each is not None)))


def _spliced(arrays: Arrays, old: Array, new: Array, start: int, capacity: int, in_place: bool) -> Array:
    """Every row's tokens go to the same slots."""
    new, stop = arrays.xp.moveaxis(new, 1, 2), start + new.shape[1]
    if in_place:
        old[:, :, start:stop, :] = new
        return old
    before = [old[:, :, :start, :]] if start else []
    after = [old[:, :, stop:, :]] if stop < old.shape[2] else []
    return pad(arrays.framework, arrays.xp.concat([*before, new, *after], axis=2), 2, capacity)


def _copied(arrays: Arrays, old: Array, capacity: int) -> Array:
    """Unlike `pad`, it makes no array but its result."""
    rows, heads, held, dim = old.shape
    cache = arrays.xp.empty((rows, heads, capacity, dim), dtype=old.dtype, device=arrays.device)
    cache[:, :, :held, :], cache[:, :, held:, :] = old, 0
    return cache


def _placed(sequences: Sequences, cache: Array, new: Array, lengths: Array) -> Array:
    """Writes each token to its slot. Padding, and a token with no room, write what the very first slot is to hold."""
    xp = sequences.arrays.xp
    if 0 in cache.shape or 0 in new.shape:
        return cache
    slots, zero = sequences.per_token(lengths) + sequences.rank, sequences.arrays.arange(1)
    taken = xp.logical_and(sequences.real, slots < cache.shape[2])
    opens = xp.logical_and(lengths[0] == 0, sequences.counts[0] > 0)
    first = xp.where(opens, sequences.gather(new, zero, zero), cache[0, :, 0, :])
    key = xp.where(taken, sequences.owner, 0), slice(None), xp.where(taken, slots, 0)
    cache[key] = xp.where(taken[..., None, None], new, first)
    return cache


def _scattered(sequences: Sequences, old: Array, new: Array, lengths: Array, in_place: bool) -> Array:
    """Writes a run of slots in each row. Where there is no token or no room, a slot gets what it already holds."""
    arrays, xp, capacity = sequences.arrays, sequences.arrays.xp, old.shape[2]
    rows, ranks = arrays.arange(old.shape[0])[:, None], arrays.arange(smaller(new.shape[1], capacity))
    slots = lengths[:, None] + ranks
    taken = xp.logical_and(ranks < sequences.counts[:, None], slots < capacity)
    key = rows, slice(None), slots % capacity  # wrapped, so that no slot is written twice
    values = xp.where(taken[..., None, None], sequences.gather(new, rows, ranks), old[key])
    if not in_place:
        return xp.assigned(old, key, values)
    old[key] = values
    return old


def _gathered(sequences: Sequences, old: Array, new: Array, lengths: Array, capacity: int) -> Array:
    """Takes every slot from one pool: the old slots, the new tokens, and zeros for a slot that is not in use."""
    arrays, xp, (rows, heads, held, dim) = sequences.arrays, sequences.arrays.xp, old.shape
    olds, news = rows * heads * held, new.shape[0] * new.shape[1] * heads
    nothing = arrays.narrow(arrays.full((1, dim), 0))
    pool = xp.concat((xp.reshape(old, (olds, dim)), xp.reshape(new, (news, dim)), nothing), axis=0)
    row, head, slot = arrays.arange(rows)[:, None, None], arrays.arange(heads)[:, None], arrays.arange(capacity)
    ranks = slot - lengths[:, None, None]
    fresh = xp.where(ranks < sequences.counts[:, None, None], sequences.position(row, ranks) * heads + head, news)
    return take(xp, pool, xp.where(ranks < 0, (row * heads + head) * held + slot, olds + fresh))
