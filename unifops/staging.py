"""A checked call as a flat list of arrays and scalars, which a compiled graph can hold and run later."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, get_args

from unifops.arguments import RECORDS
from unifops.cpu.replay import replayable
from unifops.dispatch import dispatch
from unifops.float8 import FORMATS, Format
from unifops.kv_cache import KVCache
from unifops.plugin import Array, Call, Framework
from unifops.registry import framework_of
from unifops.rotary import Rope

_AS_TEXT: dict[Any, Callable[[str], Any]] = {Format: FORMATS.__getitem__, Rope: Rope.from_json}
_LEAVES = Array, bool, int, float, str, *_AS_TEXT
_CACHE = tuple(f"past.{name}" for name in KVCache._fields)


class Stage:
    """One op's calls.

    Attributes:
        kinds: For each place in the list, its dotted path in the op's record and its type: `Array`, bool, int, float or
            str. Any value may be None.
    """

    def __init__(self, op: str) -> None:
        self.op, self._build = op, _builder(RECORDS[op])
        self.kinds = {path: kind for path, kind in _leaves(RECORDS[op]) if path != "donate"}
        self._cache = [list(self.kinds).index(path) for path in _CACHE if path in self.kinds]
        self._run = replayable(lambda like, donate, cache, values: self._dispatch(like, donate, cache, values))

    def values(self, arguments: Any) -> list[Any]:
        flat = _flattened(arguments)
        return [flat.get(path) for path in self.kinds]

    def record(self, values: Sequence[Any], *, traced: bool, donate: bool = False) -> tuple[Call, Any]:
        """The inverse of `values`. Indices come to the host if that is where the kernels will read them."""
        like, flat = values[0], dict(zip(self.kinds, values, strict=True))
        framework = framework_of(like)
        assert framework is not None
        device, _, _ = framework.describe((like,))
        if device == "cpu" and not traced:
            flat |= {path: framework.to_numpy(value) for path, value in flat.items() if _is_indices(framework, value)}
        call = Call(self.op, framework, like, framework.dtype_names[like.dtype], device, False, traced)
        return call, self._build(flat | {"donate": donate})

    def run(self, values: Sequence[Any], donate: bool) -> tuple[Array, ...]:
        rest = list(values)
        for at in 0, *self._cache:
            rest[at] = None
        # As a cache, its lengths may change from one replay to the next.
        cache = KVCache(*[values[at] for at in self._cache]) if self._cache else None
        result = self._run(values[0], donate, cache, rest)
        return result if isinstance(result, tuple) else (result,)

    def _dispatch(self, like: Array, donate: bool, cache: KVCache | None, rest: list[Any]) -> Any:
        values = [like, *rest[1:]]
        for at, part in zip(self._cache, cache or (), strict=True):
            values[at] = part
        return dispatch(*self.record(values, traced=False, donate=donate))


def _is_indices(framework: Framework, value: Any) -> bool:
    return framework.owns(type(value)) and framework.dtype_names[value.dtype] == "int64"


def _options(annotation: Any) -> list[Any]:
    return [kind for kind in get_args(annotation) or [annotation] if kind is not type(None)]


def _leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, annotation in record.__annotations__.items():
        for kind in _options(annotation):
            if kind in _LEAVES:
                yield prefix + name, str if kind in _AS_TEXT else kind
            else:
                yield from _leaves(kind, f"{prefix}{name}.")


def _flattened(record: Any, prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in zip(record._fields, record, strict=True):
        if isinstance(value, Format):
            flat[prefix + name] = value.name
        elif isinstance(value, tuple):
            flat.update(_flattened(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value.json if isinstance(value, Rope) else value
    return flat


def _builder(kind: Any, path: str = "") -> Callable[[Mapping[str, Any]], Any]:
    """The inverse of `_flattened` for a type. A record that is absent altogether is None."""
    if get_args(kind):
        first, *others = (_builder(each, path) for each in _options(kind))
        return (lambda flat: first(flat) or others[0](flat)) if others else first
    if kind in _AS_TEXT:
        return lambda flat: flat[path] and _AS_TEXT[kind](flat[path])
    if kind in _LEAVES:
        return lambda flat: flat[path]
    fields = [_builder(annotation, f"{path}.{name}".lstrip(".")) for name, annotation in kind.__annotations__.items()]

    def build(flat: Mapping[str, Any]) -> Any:
        values = [field(flat) for field in fields]
        return None if all(value is None for value in values) else kind._make(values)

    return build
