"""Atomics, the stack, and the few calls that kernels make to the C library."""

import mmap

from llvmlite import ir

from unifops.cpu.kernels.native import (
    I8,
    I32,
    I64,
    Ints,
    Scalar,
    Value,
    Variable,
    builder,
    call,
    constant,
    pointer,
    primitive,
)
from unifops.cpu.target import IS_X86, TRIPLE


@primitive
def atomic_load(place: Ints) -> Scalar:
    return Value(builder().load_atomic(place.ir, "acquire", 8))


def _update(operation: str, place: Ints, value: Scalar) -> Scalar:
    return Value(builder().atomic_rmw(operation, place.ir, value.ir, "acq_rel"))


@primitive
def fetch_add(place: Ints, value: Scalar) -> Scalar:
    return _update("add", place, value)


@primitive
def exchange(place: Ints, value: Scalar) -> Scalar:
    return _update("xchg", place, value)


@primitive
def raise_to(place: Scalar, value: Scalar) -> None:
    """Atomic maximum of a float32 that is not negative, and so orders as its bits do."""
    _update("max", pointer(place, I32), value.view(I32))


@primitive
def replace_if(place: Ints, expected: Scalar, value: Scalar) -> Scalar:
    outcome = builder().cmpxchg(place.ir, expected.ir, value.ir, "acq_rel", "acquire")
    return Value(builder().extract_value(outcome, 1))


@primitive
def relax() -> None:
    """Idle for under a microsecond, and let another thread have this core if one is waiting for it."""
    for _ in range(4 if IS_X86 else 0):
        call("llvm.x86.sse2.pause", ir.VoidType())
    call("SwitchToThread" if "windows" in TRIPLE else "sched_yield", I32)


@primitive
def swap_float_mode(mode: Scalar) -> Scalar:
    """Set this thread's rounding and flushing on x86, and return what they were."""
    if not IS_X86:
        return mode
    place = Variable(constant(0, I32))
    call("llvm.x86.sse.stmxcsr", ir.VoidType(), place.place)
    before = place.get()
    place.set(mode.to(I32))
    call("llvm.x86.sse.ldmxcsr", ir.VoidType(), place.place)
    return before.to(I64)


@primitive
def stack_words(count: Scalar) -> Ints:
    return Value(builder().alloca(I64, count.ir))


@primitive
def allocate(size: Scalar) -> Scalar:
    """The address of `size` zero bytes, or 0."""
    return Value(builder().ptrtoint(call("calloc", I8.as_pointer(), size, constant(1, I64)).ir, I64))


@primitive
def ask_for_huge_pages(address: Scalar, size: Scalar) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        call("madvise", I32, address & -mmap.PAGESIZE, size, constant(mmap.MADV_HUGEPAGE, I32))


@primitive
def release(address: Scalar) -> None:
    call("free", ir.VoidType(), pointer(address, I8))


@primitive
def call_address(function: Scalar, *arguments: Scalar) -> Scalar:
    """Call a C function with word-sized arguments. Its result is taken to be an int."""
    kind = ir.FunctionType(I32, [I64] * len(arguments))
    return Value(builder().call(pointer(function, kind).ir, [each.ir for each in arguments]))
