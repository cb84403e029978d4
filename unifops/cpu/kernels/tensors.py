"""Strided arrays of any dtype.

A dtype is a run-time value, looked at once per row, so one compiled kernel serves every mix of them.
Kernels `widen` rows into float32 scratch, work there, and `narrow` the results out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from unifops.cpu.frames import ITEM_SIZE_BITS, KINDS
from unifops.cpu.kernels.codecs import codecs
from unifops.cpu.kernels.native import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    Floats,
    Ints,
    Scalar,
    Value,
    Variable,
    builder,
    call,
    constant,
    loop,
    pointer,
    primitive,
    read,
    routine,
    switch,
    write,
)
from unifops.cpu.kernels.simd import first_lane, load, minimum, store, where
from unifops.cpu.target import LANES
from unifops.plugin import FLOATS

FLOAT32, BFLOAT16, INT32 = KINDS["float32"], KINDS["bfloat16"], KINDS["int32"]
CACHE_LINE = 64


class Tensor(NamedTuple):
    """Axes past the array's rank have size and stride 0. A stride is in units of `unit` bytes."""

    address: int
    kind: int
    unit: int
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]


class Row(NamedTuple):
    """Elements `step` bytes apart."""

    address: int
    kind: int
    step: int


@primitive
def given(tensor: Tensor | Row) -> bool:
    return tensor.kind != 0


@primitive
def row(tensor: Tensor, *indices: int) -> Row:
    """The elements along the first axis that `indices` leave open."""
    offset = sum(index * stride for index, stride in zip(indices, tensor.strides, strict=False))
    return Row(tensor.address + tensor.unit * offset, tensor.kind, tensor.unit * tensor.strides[len(indices)])


@primitive
def skip(source: Row, count: int) -> Row:
    return source._replace(address=source.address + count * source.step)


@primitive
def item_size(source: Tensor | Row) -> int:
    return source.kind & ITEM_SIZE_BITS


@primitive
def is_dense(source: Row) -> bool:
    return source.step == item_size(source)


@primitive
def floats(address: Scalar) -> Floats:
    return pointer(address, F32)


@primitive
def doubles(address: Scalar) -> Any:
    return pointer(address, F64)


@primitive
def integers(address: Scalar) -> Ints:
    return pointer(address, I64)


@primitive
def address_of(place: Floats | Ints) -> Scalar:
    return Value(builder().ptrtoint(place.ir, I64))


@primitive
def integer_at(source: Row, index: int) -> Scalar:
    return read(skip(source, index).address, I64)


@primitive
def float_at(source: Row, index: int) -> Scalar:
    result = Variable(constant(0.0, F32))
    for codec in switch(source.kind, codecs(*FLOATS)):
        result.set(first_lane(codec.load(skip(source, index).address, 1)))
    return result.get()


@primitive
def prefetch(source: Row, count: int) -> None:
    """Start fetching a dense row into the second-level cache."""
    end = source.address + where(is_dense(source), count * source.step, 0)
    for address in loop(source.address & -CACHE_LINE, end, CACHE_LINE):
        prefetch_line(address)


@primitive
def prefetch_line(address: Scalar, level: int = 2) -> None:
    for_reading, locality, as_data = (constant(option, I32) for option in (0, 4 - level, 1))
    call("llvm.prefetch.p0", ir.VoidType(), pointer(address, I8), for_reading, locality, as_data)


def _whole_vectors(elements: Row, count: Scalar) -> Scalar:
    """How many elements can move a vector at a time. The rest go lane by lane, so no access strays past a row."""
    return where(is_dense(elements), count & -LANES, 0)


def reader(*dtypes: str) -> Callable[[Floats, Row, int], None]:
    """A routine that converts `count` elements of a row to float32, and zeroes the rest of the last vector."""

    @primitive
    def emit(target: Floats, source: Row, count: Scalar) -> None:
        whole = _whole_vectors(source, count)
        for codec in switch(source.kind, codecs(*dtypes)):
            for at in loop(0, whole, LANES):
                store(target + at, codec.load(codec.at(source.address, at), LANES))
            for at in loop(whole, count, LANES):
                lanes = pointer(Variable(constant(0, codec.element, LANES)).place, codec.element)
                for lane in loop(0, minimum(count - at, LANES)):
                    write(lanes + lane, read(skip(source, at + lane).address, codec.element))
                store(target + at, codec.load(lanes, LANES))

    return routine(lambda target, source, count: emit(target, source, count))


def writer(*dtypes: str) -> Callable[[Row, Floats, int], None]:
    """A routine that rounds `count` float32 values into a row."""

    @primitive
    def emit(target: Row, source: Floats, count: Scalar) -> None:
        whole = _whole_vectors(target, count)
        for codec in switch(target.kind, codecs(*dtypes)):
            for at in loop(0, whole, LANES):
                write(codec.at(target.address, at), codec.encode(load(source + at)))
            for at in loop(whole, count, LANES):
                lanes = pointer(Variable(codec.encode(load(source + at))).place, codec.element)
                for lane in loop(0, minimum(count - at, LANES)):
                    write(skip(target, at + lane).address, read(lanes + lane, codec.element))

    return routine(lambda target, source, count: emit(target, source, count))


widen, narrow = reader(*FLOATS, "bool"), writer(*FLOATS)


@primitive
def fill_zeros(address: Scalar, size: Scalar) -> None:
    call("llvm.memset.p0.i64", ir.VoidType(), pointer(address, I8), constant(0, I8), size, constant(0, I1))


@primitive
def _move(target: Scalar, source: Scalar, size: Scalar) -> None:
    call("llvm.memmove.p0.p0.i64", ir.VoidType(), pointer(target, I8), pointer(source, I8), size, constant(0, I1))


@primitive
def _copy_each(target: Row, source: Row, count: Scalar) -> None:
    for element in switch(item_size(target), {1: I8, 2: I16, 4: I32, 8: I64}):
        for at in loop(0, count):
            write(skip(target, at).address, read(skip(source, at).address, element))


@routine
def copy_row(target: Row, source: Row, count: int) -> None:
    """Copy bit for bit between rows of one dtype. A source that was not given copies as zeros, to a dense target."""
    size = item_size(target)
    if not given(source):
        fill_zeros(target.address, count * size)
    elif is_dense(target) and is_dense(source):
        _move(target.address, source.address, count * size)
    else:
        _copy_each(target, source, count)
