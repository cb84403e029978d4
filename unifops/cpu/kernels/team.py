"""How threads share a kernel's work.

Every thread runs the whole kernel, which asks for tasks in one or more phases:

    @kernel
    def double(worker: Worker, x: Tensor, out: Tensor) -> None:
        values = scratch(worker, x.shape[1])
        for task in tasks(worker, x.shape[0]):
            ...

Each thread starts on its own contiguous share of a phase's tasks and then takes from the others' shares. It has the
same share from call to call, and so finds a state that it wrote last time in its own cache.
A phase ends when its tasks are done, not when all threads have arrived, so a thread may come late or never.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unifops.cpu.kernels.native import Floats, Ints, frame_reader, inline, primitive, results, routine
from unifops.cpu.kernels.system import (
    allocate,
    ask_for_huge_pages,
    atomic_load,
    call_address,
    exchange,
    fetch_add,
    relax,
    release,
    replace_if,
    stack_words,
    swap_float_mode,
)
from unifops.cpu.kernels.tensors import CACHE_LINE, address_of, fill_zeros, floats, integers
from unifops.cpu.target import STRIP

_LINE = CACHE_LINE // 8  # words; also the most phases that a kernel may have
_STACK_SIZE = 1 << 15  # bytes of scratch on the stack, which spare a small call the allocator
_RUNS_LEFT = 8  # a claim takes this part of what is left of a share
_IEEE_MODE = 0x1F80  # XLA's threads flush subnormals, and a result must not depend on which thread made it
_FLUSHING_MODE = _IEEE_MODE | 0x8040
_WORTH_HUGE_PAGES = 1 << 20  # floats
_PATIENCE = 400  # rounds of `relax` before a helper sleeps, about 0.2 ms

# A job's words. A line of finished tasks per phase follows, then a line of claimed tasks for each thread's share.
_ENTRY, _FRAME, _THREADS, _THREAD_NUMBER, _LEFT, _FAILED, _SHARED = range(7)
# A worker's own words.
_SEAT, _PHASE, _VISITED, _CLAIMED, _TASK, _STOP, _MEMORY, _STACK, _STACK_END, _FLOAT_MODE, _OWN_WORDS = range(11)
# The helpers' board.
_JOB, _SEATS = range(2)


class Worker(NamedTuple):
    job: Ints
    own: Ints


def kernel(body: Callable[..., None]) -> Callable[[int], int]:
    """Make an entry point that reads the arguments after `worker` from a frame, as their annotations describe."""
    read_arguments = frame_reader(each.annotation for each in list(inspect.signature(body).parameters.values())[1:])
    compiled = inline(body)

    def entry(ticket: int) -> int:
        job, seat = integers(integers(ticket)[0]), integers(ticket)[1]
        worker = Worker(job, stack_words(_OWN_WORDS))
        fill_zeros(address_of(worker.own), 8 * _OWN_WORDS)
        worker.own[_STACK] = ceil_to(address_of(stack_words((_STACK_SIZE + CACHE_LINE) // 8)), CACHE_LINE)
        worker.own[_STACK_END] = worker.own[_STACK] + _STACK_SIZE
        worker.own[_SEAT] = call_address(job[_THREAD_NUMBER]) if seat < 0 else seat
        worker.own[_FLOAT_MODE] = swap_float_mode(_IEEE_MODE)
        compiled(worker, *read_arguments(job[_FRAME]))
        _leave(worker)
        return 0

    return routine(entry)


@primitive
def ceil_to(count: int, multiple: int) -> int:
    """`count` rounded up to a multiple of a power of two."""
    return (count + multiple - 1) & (0 - multiple)


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def thread_count(worker: Worker) -> int:
    return int(worker.job[_THREADS])


@inline
def flush_subnormals() -> None:
    """For the rest of this kernel, whose products of tiny factors would otherwise be very slow on some processors."""
    swap_float_mode(_FLUSHING_MODE)


@routine
def _next_task(worker: Worker, count: int) -> int:
    own = worker.own
    own[_TASK] += 1
    if own[_TASK] < own[_STOP] or (count and _claim(worker, count)):
        return int(own[_TASK])
    return -1


@inline
def _claim(worker: Worker, count: int) -> bool:
    """Take a run of tasks, or else wait for the phase to end. Runs, because an atomic waits for all earlier stores."""
    job, own = worker
    threads, phase = job[_THREADS], own[_PHASE]
    while own[_VISITED] < threads:
        share = (own[_SEAT] + own[_VISITED]) % threads
        start, stop, taken = (
            count * share // threads,
            count * (share + 1) // threads,
            job + ((2 + share) * _LINE + phase),
        )
        left = stop - start - atomic_load(taken)
        if left > 0:
            size = max(1, left // _RUNS_LEFT)
            own[_TASK] = start + fetch_add(taken, size)
            own[_STOP] = min(own[_TASK] + size, stop)
            if own[_TASK] < stop:
                own[_CLAIMED] += own[_STOP] - own[_TASK]
                return True
        own[_VISITED] += 1
    finished = job + (_LINE + phase)
    fetch_add(finished, own[_CLAIMED])
    while atomic_load(finished) < count:
        relax()
    own[_PHASE], own[_VISITED], own[_CLAIMED] = phase + 1, 0, 0
    return False


@inline
def tasks(worker: Worker, count: int) -> Iterator[int]:
    """One phase: this thread's tasks out of `count`. The loop ends once every thread's are finished."""
    claimed: Iterator[int] = results(_next_task, (worker, count))
    return claimed


@inline
def _scratch_size(count: int) -> int:
    return ceil_to(4 * (count + 2 * STRIP), CACHE_LINE)


@inline
def _allocate(worker: Worker, count: int) -> int:
    address: int = allocate(_scratch_size(count) + 2 * CACHE_LINE)
    if not address:
        worker.job[_FAILED] = 1
        _leave(worker)
        raise MemoryError
    if count >= _WORTH_HUGE_PAGES:
        ask_for_huge_pages(address, 4 * count)
    return address


@routine
def scratch(worker: Worker, count: int) -> Floats:
    """This thread's own `count` zeros, aligned and with room to overrun by two strips. Ask before the first task."""
    address, size = worker.own[_STACK], _scratch_size(count)
    if address + size <= worker.own[_STACK_END]:
        worker.own[_STACK] += size
        fill_zeros(address, size)
        return floats(address)
    address = _allocate(worker, count)
    integers(address)[0], worker.own[_MEMORY] = worker.own[_MEMORY], address
    return floats(ceil_to(address + 8, CACHE_LINE))


@routine
def shared_scratch(worker: Worker, count: int) -> Floats:
    """Like `scratch`, but the same memory for every thread. A kernel may have one."""
    if not atomic_load(worker.job + _SHARED):
        address = _allocate(worker, count)
        if not replace_if(worker.job + _SHARED, 0, address):
            release(address)
    return floats(ceil_to(atomic_load(worker.job + _SHARED), CACHE_LINE))


@routine
def _leave(worker: Worker) -> None:
    swap_float_mode(worker.own[_FLOAT_MODE])
    while worker.own[_MEMORY]:
        address = worker.own[_MEMORY]
        worker.own[_MEMORY] = integers(address)[0]
        release(address)


_read_header = frame_reader((int, int, int, int, int))


@inline
def _ticket(place: Ints, job: Ints, seat: int) -> int:
    """What a thread enters a kernel with. A negative seat stands for its number in OpenMP's team."""
    place[0], place[1] = address_of(job), seat
    return int(address_of(place))


@routine
def launch(frame: int) -> int:
    """Run a kernel on the arguments that follow the header. Returns whether memory ran out."""
    entry, threads, openmp, thread_number, board_address = _read_header(frame)
    job = integers(ceil_to(address_of(stack_words((3 + threads) * _LINE)), CACHE_LINE))
    fill_zeros(address_of(job), (2 + threads) * CACHE_LINE)
    job[_ENTRY], job[_FRAME], job[_THREADS], job[_THREAD_NUMBER] = entry, frame + 5 * 8, threads, thread_number
    ticket = _ticket(stack_words(2), job, -1 if openmp else 0)
    if threads == 1:
        call_address(entry, ticket)
    elif openmp:
        call_address(openmp, entry, ticket, threads, 0)
    else:
        board = integers(board_address)
        board[_JOB] = address_of(job)
        exchange(board + _SEATS, threads - 1)
        call_address(entry, ticket)
        joined = threads - 1 - exchange(board + _SEATS, 0)
        while atomic_load(job + _LEFT) < joined:
            relax()
    release(job[_SHARED])
    return int(job[_FAILED])


@routine
def serve(frame: int) -> int:
    """Join each job that appears on the board, until none has for a while."""
    board, seat, ticket, idle = integers(integers(frame)[0]), integers(frame)[1], stack_words(2), 0
    while idle < _PATIENCE:
        seats = atomic_load(board + _SEATS)
        if seats and replace_if(board + _SEATS, seats, seats - 1):
            job, idle = integers(board[_JOB]), 0
            call_address(job[_ENTRY], _ticket(ticket, job, seat))
            fetch_add(job + _LEFT, 1)
        else:
            idle += 1
            relax()
    return 0
