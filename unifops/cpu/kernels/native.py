"""Teaches Numba explicit vectors and raw pointers. Only this and `pipeline` lean on Numba's internals.

A `@primitive` is ordinary Python that runs at compile time. Its arguments are `Value`s, whose operators emit LLVM
instructions, so its `for` and `if` statements unroll and specialise. `@inline` and `@routine` functions are
compiled by Numba, and may call primitives and use the same operators on vectors.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl, lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, models, register_model

from unifops.cpu.kernels.pipeline import jit

Function = TypeVar("Function", bound=Callable[..., Any])
Case = TypeVar("Case")

# For readers only: Numba infers the real types.
Vec: TypeAlias = Any
Scalar: TypeAlias = Any
Floats: TypeAlias = Any
"""A pointer to float32."""
Ints: TypeAlias = Any
"""A pointer to int64."""


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
_SCALARS = {F32: types.float32, F64: types.float64, I1: types.boolean, I32: types.int32, I64: types.int64}


def inline(function: Function) -> Function:
    compiled: Function = jit(function, always_inline=True)
    return compiled


def routine(function: Function) -> Function:
    compiled: Function = jit(function, always_inline=False)
    return compiled


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, llvm: ir.VectorType) -> None:
        self.llvm = llvm
        super().__init__(str(llvm))


class _Pointer(types.CPointer):  # type: ignore[misc]
    """A type of our own, so that `pointer + count` means nothing new in other people's Numba code."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"unifops.{dtype}*"


register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))
register_model(_Pointer)(models.PointerModel)

_builders: list[ir.IRBuilder] = []


def builder() -> ir.IRBuilder:
    """Where the primitive that is being compiled puts its instructions."""
    return _builders[-1]


def _arithmetic(on_floats: str, on_integers: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def emit(self: "Value", other: Any) -> "Value":
        if isinstance(self.type, ir.PointerType):
            return Value(builder().gep(self.ir, [constant(other, I64).ir]))
        left, right = matched(other, self) if reflected else matched(self, other)
        return Value(getattr(builder(), on_floats if left.is_float else on_integers)(left.ir, right.ir))

    return emit


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def emit(self: "Value", other: Any) -> "Value":
        left, right = matched(self, other)
        on_floats = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return Value((on_floats if left.is_float else builder().icmp_signed)(symbol, left.ir, right.ir))

    return emit


class Value:
    """An LLVM scalar, vector or pointer. A scalar or Python number beside a vector is converted and broadcast."""

    def __init__(self, instruction: ir.Value) -> None:
        self.ir, self.type = instruction, instruction.type
        self.lanes = self.type.count if isinstance(self.type, ir.VectorType) else 0
        self.element = self.type.element if self.lanes else self.type
        self.is_float = self.element in (F16, F32, F64)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known at compile time")

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", reflected=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __mod__ = _arithmetic("", "srem")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def to(self, element: ir.Type, *, signed: bool = True) -> Any:
        """The same numbers in another element type."""
        if self.element == element:
            return self
        grows = bits_of(element) > bits_of(self.element)
        if isinstance(element, ir.IntType):
            name = "fptosi" if self.is_float else ("sext" if signed else "zext") if grows else "trunc"
        else:
            name = ("fpext" if grows else "fptrunc") if self.is_float else "sitofp"
        return Value(getattr(builder(), name)(self.ir, vector_of(element, self.lanes)))

    def view(self, element: ir.Type) -> Any:
        """The same bits in another element type."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return Value(builder().bitcast(self.ir, vector_of(element, lanes)))


def bits_of(element: ir.Type) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(element) or int(element.width)


def vector_of(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def constant(number: Any, element: ir.Type, lanes: int = 0) -> Any:
    """A Python number, a list of them or a scalar `Value`, as `lanes` elements. With no lanes, as a scalar."""
    if not isinstance(number, Value):
        numbers = number if isinstance(number, list) or not lanes else [number] * lanes
        return Value(ir.Constant(vector_of(element, lanes), numbers))
    if number.lanes or not lanes:
        return number.to(element)
    single = builder().insert_element(ir.Constant(vector_of(element, 1), ir.Undefined), number.to(element).ir, I32(0))
    return shuffle(Value(single), [0] * lanes)


def matched(*operands: Any) -> list[Any]:
    """The operands in the type of the first vector among them, or else of the first `Value`."""
    model = max((each for each in operands if isinstance(each, Value)), key=lambda each: each.lanes)
    return [constant(each, model.element, model.lanes) for each in operands]


def shuffle(first: Vec, lanes: Iterable[int], second: Vec = None) -> Vec:
    """The given lanes of `first` followed by `second`."""
    picks = list(lanes)
    other = first if second is None else second
    return Value(builder().shuffle_vector(first.ir, other.ir, constant(picks, I32, len(picks)).ir))


def call(name: str, result: ir.Type, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [each.type for each in arguments])
    function = cgutils.get_or_insert_function(builder().module, kind, name)
    return Value(builder().call(function, [each.ir for each in arguments]))


def pointer(address: Any, element: ir.Type) -> Any:
    convert = builder().bitcast if isinstance(address.type, ir.PointerType) else builder().inttoptr
    return Value(convert(address.ir, element.as_pointer()))


def read(address: Any, element: ir.Type, lanes: int = 0) -> Any:
    return Value(builder().load(pointer(address, vector_of(element, lanes)).ir, align=1))


def write(address: Any, value: Any) -> None:
    builder().store(value.ir, pointer(address, value.type).ir, align=1)


def read_masked(address: Any, element: ir.Type, mask: Any) -> Any:
    """Zeros where the mask is false, without touching that memory."""
    zeros = constant(0, element, mask.lanes)
    name = f"llvm.masked.load.v{mask.lanes}{element.intrinsic_name}.p0"
    return call(name, zeros.type, pointer(address, I8), constant(1, I32), mask, zeros)


def write_masked(address: Any, value: Any, mask: Any) -> None:
    name = f"llvm.masked.store.v{mask.lanes}{value.element.intrinsic_name}.p0"
    call(name, ir.VoidType(), value, pointer(address, I8), constant(1, I32), mask)


class Variable:
    """A value that a primitive's loop updates. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        self.place = Value(cgutils.alloca_once_value(builder(), initial.ir))

    def get(self) -> Any:
        return Value(builder().load(self.place.ir))

    def set(self, value: Any) -> None:
        builder().store(value.ir, self.place.ir)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    """A loop at run time."""
    with cgutils.for_range_slice(builder(), *(constant(each, I64).ir for each in (start, stop, step))) as (index, _):
        yield Value(index)


def switch(selector: Any, cases: dict[int, Case]) -> Iterator[Case]:
    """Emit the loop's body once per case, and run the copy that `selector` names."""
    emit = builder()
    end = emit.append_basic_block()
    branch = emit.switch(selector.ir, end)
    for number, case in cases.items():
        branch.add_case(number, block := emit.append_basic_block())
        emit.position_at_end(block)
        yield case
        emit.branch(end)
    emit.position_at_end(end)


@contextmanager
def _emitting(emit: ir.IRBuilder) -> Iterator[None]:
    _builders.append(emit)
    try:
        yield
    finally:
        _builders.pop()


def _wrap(kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.NoneType):
        return None
    if not isinstance(kind, types.BaseTuple):
        return Value(value)
    items = [_wrap(each, builder().extract_value(value, index)) for index, each in enumerate(kind)]
    return kind.instance_class(*items) if isinstance(kind, types.BaseNamedTuple) else tuple(items)


def _numba_type(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_numba_type(each) for each in result], type(result))
    if isinstance(result.type, ir.PointerType):
        return _Pointer(_SCALARS[result.type.pointee])
    return _Vector(result.type) if result.lanes else _SCALARS[result.type]


def _unwrap(context: Any, kind: Any, result: Any) -> ir.Value:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, tuple):
        return context.make_tuple(builder(), kind, [_unwrap(context, *each) for each in zip(kind, result, strict=True)])
    return result.ir


def _register(key: Any, emit: Callable[..., Any], patterns: Sequence[Sequence[Any]]) -> None:
    known: dict[tuple[Any, ...], Any] = {}

    def result_type(kinds: tuple[Any, ...]) -> Any:
        """Found by emitting the code into a function that is then thrown away."""
        draft = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "draft")
        with _emitting(ir.IRBuilder(draft.append_basic_block())):
            blanks = (cpu_target.target_context.get_constant_undef(kind) for kind in kinds)
            return _numba_type(emit(*map(_wrap, kinds, blanks)))

    class Template(AbstractTemplate):  # type: ignore[misc]
        def generic(self, arguments: Sequence[Any], keywords: Any) -> Any:
            kinds = tuple(map(types.unliteral, arguments))
            if key is not emit and not any(isinstance(kind, _Vector | _Pointer) for kind in kinds):
                return None
            if kinds not in known:
                known[kinds] = result_type(kinds)
            return signature(known[kinds], *kinds)

    def lower(context: Any, llvm: ir.IRBuilder, call_signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        with _emitting(llvm):
            return _unwrap(context, call_signature.return_type, emit(*map(_wrap, call_signature.args, values)))

    Template.key = key
    infer_global(key, types.Function(Template))
    for pattern in patterns:
        lower_builtin(key, *pattern)(lower)


def primitive(emit: Function) -> Function:
    _register(emit, emit, [[types.VarArg(types.Any)]])
    return emit


def _register_operator(name: str) -> None:
    patterns = [[_Vector, _Vector], [_Vector, types.Number], [types.Number, _Vector], [_Pointer, types.Integer]]
    apply = getattr(operator, name)
    _register(apply, lambda left, right: apply(left, right), patterns)


for _name in ("add", "sub", "mul", "truediv", "and_", "or_", "lt", "le", "gt", "ge", "eq", "ne"):
    _register_operator(_name)


class _Results(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self, step: Any, arguments: Any) -> None:
        self.step, self.arguments = step, arguments
        super().__init__(f"results({step}, {arguments})", types.int64)


register_model(_Results)(lambda manager, kind: manager.lookup(kind.arguments))


@intrinsic  # type: ignore[untyped-decorator]
def results(typing_context: Any, step: Any, arguments: Any) -> Any:
    """Iterate over `step(*arguments)` until it is negative. Numba's own generators need its runtime."""
    return _Results(step, arguments)(step, arguments), lambda context, llvm, call_signature, values: values[1]


@lower_builtin("iternext", _Results)  # type: ignore[untyped-decorator]
@iternext_impl(RefType.UNTRACKED)  # type: ignore[untyped-decorator]
def _next_result(
    context: Any, llvm: ir.IRBuilder, call_signature: Any, values: Sequence[ir.Value], result: Any
) -> None:
    (kind,) = call_signature.args
    step = context.get_function(kind.step, kind.step.get_call_type(context.typing_context, tuple(kind.arguments), {}))
    value = step(llvm, cgutils.unpack_tuple(llvm, values[0]))
    result.yield_(value)
    result.set_valid(llvm.icmp_signed(">=", value, I64(0)))


def _annotated_type(annotation: Any) -> Any:
    if annotation in (int, bool, float):
        return types.float64 if annotation is float else types.int64
    if hasattr(annotation, "_fields"):
        return types.BaseTuple.from_types([*map(_annotated_type, annotation.__annotations__.values())], annotation)
    return types.Tuple([*map(_annotated_type, annotation.__args__)])


def frame_reader(annotations: Iterable[Any]) -> Callable[[Any], Any]:
    """A primitive that reads a tuple of ints, floats and tuples of those from an address, at 8 bytes each."""
    kind = types.Tuple([*map(_annotated_type, annotations)])

    @primitive
    def read_frame(address: Any) -> Any:
        return _wrap(kind, read(address, cpu_target.target_context.get_value_type(kind)).ir)

    return read_frame
