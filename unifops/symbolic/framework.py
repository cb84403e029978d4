"""The framework that ops see while their arguments are `Symbol`s."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from unifops.plugin import Array, Framework, HostArray, Step
from unifops.sizes import Axis, Size, value_of
from unifops.symbolic.namespace import Namespace
from unifops.symbolic.symbol import Graph, Symbol

Reading: TypeAlias = tuple[Any, Sequence[int | str | None], HostArray | None]
"""An array's `raw`, its shape, and its values if it is a constant.

An unknown size is None, or a name that all axes of that size share.
"""


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to all that is in these tuples, named tuples and dicts."""
    if isinstance(tree, dict):
        return {name: map_leaves(function, part) for name, part in tree.items()}
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)(map_leaves(function, part) for part in tree)
    return function(tree)


class Symbolic(Framework):
    """Stands in for `outer` during one call."""

    reinterprets = False

    def __init__(self, outer: Framework, graph: Graph) -> None:
        self.name, self.version, self.overrides = outer.name, outer.version, outer.overrides
        self.dtypes, self.xp, self.graph = {name: name for name in outer.dtypes}, Namespace(graph), graph
        self.differentiates_traces, self._outer = outer.differentiates_traces, outer
        self._axes: dict[Hashable, Size] = {}
        graph.framework = self
        super().__init__()

    def wrapped(self, arguments: Any, dtype_class: type, read: Callable[[Any], Reading]) -> Any:
        """A call's arguments, with a `Symbol` for each array of `outer` and a name for each of its dtypes."""

        def name(dtype: Any) -> str:
            return self._outer.dtype_names.get(dtype, str(dtype))

        def wrap(value: Any) -> Any:
            if isinstance(value, dtype_class):
                return name(value)
            return self._symbol(name(value.dtype), *read(value)) if self._outer.owns(type(value)) else value

        return map_leaves(wrap, arguments)

    def _symbol(self, dtype: str, raw: Any, shape: Sequence[int | str | None], values: HostArray | None) -> Symbol:
        def unknown(name: Hashable, axis: int) -> Size:
            size = Size({Axis(lambda: result.derived(self.graph.size(result, axis), (), "int64")): 1})
            return self._axes.setdefault(name or object(), size)

        sizes = [size if isinstance(size, int) else unknown(size, axis) for axis, size in enumerate(shape)]
        result = Symbol(self.graph, raw, dtype, sizes, values)
        return result

    def owns(self, cls: type) -> bool:
        return cls is Symbol

    def describe(self, arrays: Sequence[Array]) -> tuple[str, bool, bool]:
        return "graph", False, True

    def readable(self, array: Symbol) -> bool:
        return array.values is not None

    def traces_python(self) -> bool:
        return bool(self._axes)  # no value can be checked against a size that is unknown

    def from_numpy(self, array: HostArray, device: Any = None) -> Array:
        return self.xp.asarray(array)

    def to_numpy(self, array: Symbol) -> HostArray:
        assert array.values is not None
        return array.values

    def stop_gradient(self, array: Symbol) -> Symbol:
        return array.derived(self.graph.stop_gradient(array))

    def scan(self, step: Step, carry: Symbol, inputs: Sequence[Symbol]) -> tuple[Array, tuple[Array, ...]]:
        count = inputs[0].shape[0]
        if count == 1 or (self.graph.unrolls and isinstance(count, int)):
            return super().scan(step, carry, inputs)
        outputs: list[Symbol] = []

        def flat_step(state: Any, *slices: Any) -> Sequence[Symbol]:
            wrapped = (x.derived(raw, x.shape[1:]) for x, raw in zip(inputs, slices, strict=True))
            following, outputs[:] = step(carry.derived(state), *wrapped)
            return following, *outputs

        last, *stacks = self.graph.scan(flat_step, carry, inputs)
        stacked = (x.derived(raw, (count, *x.shape)) for x, raw in zip(outputs, stacks, strict=True))
        return carry.derived(last), tuple(stacked)

    def by_size(self, size: Any, for_one: Callable[[], Any], for_more: Callable[[], Any]) -> Any:
        if not isinstance(size, Size):
            return super().by_size(size, for_one, for_more)
        return self.branch(value_of(size) <= 1, for_one, for_more)

    def branch(self, condition: Symbol, then: Callable[[], Any], otherwise: Callable[[], Any]) -> tuple[Symbol, ...]:
        models: list[Symbol] = []

        def general() -> Sequence[Symbol]:
            models[:] = otherwise()
            return models

        raws = self.graph.branch(condition, then, general)
        return tuple(model.derived(raw) for model, raw in zip(models, raws, strict=True))
