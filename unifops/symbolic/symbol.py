"""An array in a graph that is being built, with its dtype and shape tracked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from unifops.plugin import Framework, HostArray
from unifops.sizes import Size, value_of

_TESTS = {"less", "less_equal", "equal"}


class Graph(ABC):
    """Adds operations to a graph. Each method returns the `raw` of its result.

    A size is an int or a 0-d int64 `Symbol`. Axes are not negative, and the operands of a function share one dtype.
    """

    framework: Framework
    unrolls = False
    """Whether a loop of known length is better written out."""

    @abstractmethod
    def constant(self, values: HostArray) -> Any: ...

    @abstractmethod
    def size(self, x: "Symbol", axis: int) -> Any: ...

    def require_equal(self, a: Any, b: Any) -> None:  # noqa: B027
        """Told of two ints or `Size`s that a call needs to be equal."""

    @abstractmethod
    def apply(self, function: str, *operands: "Symbol") -> Any:
        """`matmul`, or the array API's elementwise function of this name."""

    @abstractmethod
    def cast(self, x: "Symbol", dtype: str) -> Any: ...

    def stop_gradient(self, x: "Symbol") -> Any:
        return x.raw

    @abstractmethod
    def reshape(self, x: "Symbol", shape: Sequence[Any]) -> Any:
        """`shape` holds ints and `Size`s, as does that of `broadcast`."""

    @abstractmethod
    def broadcast(self, x: "Symbol", shape: Sequence[Any]) -> Any: ...

    @abstractmethod
    def arange(self, count: "Symbol") -> Any: ...

    @abstractmethod
    def transpose(self, x: "Symbol", order: Sequence[int]) -> Any: ...

    @abstractmethod
    def slice(self, x: "Symbol", axis: int, start: Any, stop: Any, step: int) -> Any: ...

    @abstractmethod
    def take(self, x: "Symbol", indices: "Symbol", axis: int) -> Any: ...

    @abstractmethod
    def concat(self, parts: Sequence["Symbol"], axis: int) -> Any: ...

    @abstractmethod
    def reduce(self, function: str, x: "Symbol", axes: Sequence[int], keepdims: bool) -> Any:
        """`sum` or `max`."""

    @abstractmethod
    def cumulative_sum(self, x: "Symbol", axis: int) -> Any: ...

    @abstractmethod
    def argsort(self, x: "Symbol") -> Any:
        """Stable, for one axis of int64."""

    @abstractmethod
    def scan(
        self, step: Callable[..., Sequence["Symbol"]], carry: "Symbol", inputs: Sequence["Symbol"]
    ) -> Sequence[Any]:
        """Like `Framework.scan`, except that `step` takes the raws and both return one flat sequence."""

    @abstractmethod
    def branch(self, condition: "Symbol", *branches: Callable[[], Sequence["Symbol"]]) -> Sequence[Any]:
        """The results of the first of two branches if the condition holds, and else of the second."""

    def custom(
        self,
        domain: str,
        op: str,
        inputs: Sequence["Symbol | None"],
        shapes: Sequence[Sequence[Any]],
        **attributes: Any,
    ) -> Sequence[Any]:
        """A node of one runtime's own, for a graph that becomes ONNX. Its results have the first input's dtype."""
        raise NotImplementedError


def broadcast_shapes(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    def merged(sizes: Sequence[Any]) -> Any:
        wide = [size for size in sizes if isinstance(size, Size) or size != 1]
        return min(wide, key=lambda size: isinstance(size, Size), default=1)

    return tuple(map(merged, zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def _operator(function: str, *, reflected: bool = False) -> Callable[["Symbol", Any], Any]:
    return lambda x, other: x.apply(function, *((other, x) if reflected else (x, other)))


class Symbol:
    """`dtype` is a name. `values` are kept for a constant."""

    device = None

    def __init__(self, graph: Graph, raw: Any, dtype: str, shape: Sequence[Any], values: HostArray | None = None):
        self.graph, self.raw, self.dtype, self.values = graph, raw, dtype, values
        self.shape, self.ndim = tuple(shape), len(shape)

    @property
    def unifops_framework(self) -> Framework:
        return self.graph.framework

    def derived(self, raw: Any, shape: Sequence[Any] | None = None, dtype: str | None = None) -> "Symbol":
        return Symbol(self.graph, raw, dtype or self.dtype, self.shape if shape is None else shape)

    def astype(self, dtype: str) -> "Symbol":
        return self if dtype == self.dtype else self.derived(self.graph.cast(self, dtype), dtype=dtype)

    def as_float(self) -> "Symbol":
        return self.astype("float64")

    def reshape(self, shape: Sequence[Any]) -> "Symbol":
        return self if tuple(shape) == self.shape else self.derived(self.graph.reshape(self, shape), shape)

    def transpose(self, order: Sequence[int]) -> "Symbol":
        return self.derived(self.graph.transpose(self, order), [self.shape[axis] for axis in order])

    def matched(self, *operands: Any) -> list["Symbol"]:
        """Arrays, sizes and numbers in one dtype. A 0-d array gives way like a number does."""
        values = [value_of(each) for each in operands]
        arrays = [each for each in values if isinstance(each, Symbol)]
        dtype = np.result_type(
            *[each.dtype for each in arrays if each.ndim] or [each.dtype for each in arrays] or values
        )
        constant = self.graph.framework.from_numpy
        return [x.astype(dtype.name) if isinstance(x, Symbol) else constant(np.array(x, dtype)) for x in values]

    def apply(self, function: str, *operands: Any) -> "Symbol":
        arrays = self.matched(*operands)
        shape, dtype = broadcast_shapes(*(x.shape for x in arrays)), "bool" if function in _TESTS else arrays[0].dtype
        return self.derived(self.graph.apply(function, *arrays), shape, dtype)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __and__, __or__, __pow__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("pow")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __eq__ = _operator("equal")

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return ~self.apply("equal", self, other)

    def __invert__(self) -> "Symbol":
        return self.apply("logical_not", self)

    def __neg__(self) -> "Symbol":
        return self.apply("negative", self)

    def __abs__(self) -> "Symbol":
        return self.apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("unifops: an array in a graph has no value yet")

    def __matmul__(self, other: "Symbol") -> "Symbol":
        left, right = self if self.ndim > 1 else self[None, :], other
        shape = *broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]
        product = self.derived(self.graph.apply("matmul", left, right), shape)
        return product if self.ndim > 1 else product[..., 0, :]

    @property
    def mT(self) -> "Symbol":  # noqa: N802
        return self.transpose([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def __getitem__(self, key: Any) -> "Symbol":
        """Slices of an unknown size must lie within it, as the array API demands of all."""
        keys = list(key) if isinstance(key, tuple) else [key]
        at = next((index for index, each in enumerate(keys) if each is ...), len(keys))
        keys[at : at + 1] = [slice(None)] * (self.ndim - sum(each is not None and each is not ... for each in keys))
        result, axis, shape = self, 0, []
        for each in keys:
            if each is None:
                shape.append(1)
                continue
            result = result._sliced(axis, each if isinstance(each, slice) else slice(each, each + 1 or None))
            shape += result.shape[axis : axis + isinstance(each, slice)]
            axis += 1
        return result.reshape(shape)

    def _sliced(self, axis: int, key: slice) -> "Symbol":
        size = self.shape[axis]
        if not any(isinstance(each, Size) for each in (size, key.start, key.stop)):
            start, stop, step = key.indices(size)
        else:
            bounds = key.start or 0, size if key.stop is None else key.stop
            (start, stop), step = (each + size if each < 0 else each for each in bounds), key.step or 1
        count = 1 if key.stop is None and key.start == -1 else -((start - stop) // step)
        if count == size:
            return self
        shape = *self.shape[:axis], count, *self.shape[axis + 1 :]
        return self.derived(self.graph.slice(self, axis, start, stop, step), shape)
