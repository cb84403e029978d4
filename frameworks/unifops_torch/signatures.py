"""An op's record of arguments, as the flat list of tensors and scalars that a torch operator takes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args

from unifops import Rope
from unifops.float8 import FORMATS, Format


class _Leaf(NamedTuple):
    """A type's name in a schema, and the way back from what stands for it."""

    schema: str
    read: Callable[[Any], Any] = lambda value: value


_LEAVES: dict[Any, _Leaf] = {
    Any: _Leaf("Tensor"),
    bool: _Leaf("bool"),
    int: _Leaf("SymInt"),
    float: _Leaf("float"),
    str: _Leaf("str"),
    Format: _Leaf("str", FORMATS.__getitem__),
    Rope: _Leaf("str", Rope.from_json),
}


def _kinds(annotation: Any) -> list[Any]:
    return [kind for kind in get_args(annotation) or [annotation] if kind is not type(None)]


def parameters(record: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The dotted path and the schema type of all that a record of this class may hold."""
    for name, annotation in record.__annotations__.items():
        for kind in _kinds(annotation):
            path = prefix + name
            yield from [(path, _LEAVES[kind].schema)] if kind in _LEAVES else parameters(kind, f"{path}.")


def flattened(record: Any, prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in zip(record._fields, record, strict=True):
        if isinstance(value, Format):
            flat[prefix + name] = value.name
        elif isinstance(value, tuple):
            flat.update(flattened(value, f"{prefix}{name}."))
        elif value is not None:
            flat[prefix + name] = value.json if isinstance(value, Rope) else value
    return flat


def builder(kind: Any, path: str = "") -> Callable[[Mapping[str, Any]], Any]:
    """The inverse of `flattened` for a class. What is absent altogether is None."""
    if get_args(kind):
        first, *others = (builder(each, path) for each in _kinds(kind))
        return first if not others else lambda flat: first(flat) or others[0](flat)
    if kind in _LEAVES:
        read = _LEAVES[kind].read
        return lambda flat: read(flat[path]) if path in flat else None
    fields = [builder(annotation, f"{path}.{name}".lstrip(".")) for name, annotation in kind.__annotations__.items()]

    def build(flat: Mapping[str, Any]) -> Any:
        values = [field(flat) for field in fields]
        return None if values[0] is None and all(value is None for value in values) else kind._make(values)

    return build
