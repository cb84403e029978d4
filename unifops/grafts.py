"""Changes what one layer of a model does, by moving that instance to a subclass of its class.

Unlike a method set on the instance, this holds no reference to the layer. So a copy runs on its own weights, and a
dropped model is freed at once.
"""

from collections.abc import Iterable, Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex


class Graft:
    """Goes in front of a `stock` class, whose methods stay within reach of `super()`."""

    stock: ClassVar[type[Any]]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The stock layer's attributes."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle could not find the subclass by its name."""
        return _blank, _parts(type(self)), *super().__reduce_ex__(2)[2:]


class Overlay(Graft):
    """Goes in front of whichever class a layer has, grafted or not, and stays there while `move` changes that class."""


_subclasses: dict[tuple[type, type], Any] = {}


def _subclass(graft: type[Graft], stock: type) -> Any:
    if (bases := (graft, stock)) not in _subclasses:
        _subclasses[bases] = type(stock.__name__, bases, {"stock": stock})  # libraries recognise layers by name
    return _subclasses[bases]


def _parts(cls: type[Any]) -> tuple[type, ...]:
    """The grafts that make up a class, outermost first, and then the stock class."""
    return (cls,) if _beneath(cls, Graft) is cls else (cls.__bases__[0], *_parts(cls.stock))


def _blank(*parts: Any) -> object:
    *grafts, cls = parts
    for graft in reversed(grafts):
        cls = _subclass(graft, cls)
    return cls.__new__(cls)


def _beneath(cls: type[Any], kind: type[Graft]) -> type[Any]:
    return cls.stock if issubclass(cls, kind) and "stock" in vars(cls) else cls


def stock_class(layer: object) -> type[Any]:
    return _beneath(_beneath(type(layer), Overlay), Graft)


def move(layer: object, cls: type[Any]) -> None:
    """Give a layer another class, beneath its overlay if it has one."""
    covered = _beneath(type(layer), Overlay) is not type(layer)
    _become(layer, _subclass(type(layer).__bases__[0], cls) if covered else cls)


def set_overlay(layer: object, overlay: type[Overlay] | None) -> None:
    cls = _beneath(type(layer), Overlay)
    _become(layer, cls if overlay is None or issubclass(cls, overlay) else _subclass(overlay, cls))


def bound_forwards(layer: Any) -> list[str]:
    """The attributes in which accelerate and kernels keep a layer's `forward`, already bound."""
    forward = MethodType(type(layer).forward, layer)
    return [name for name in ("forward", "_old_forward") if vars(layer).get(name) == forward]


def _become(layer: object, cls: type[Any]) -> None:
    for name in bound_forwards(layer):
        setattr(layer, name, MethodType(cls.forward, layer))
    layer.__class__ = cls


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def matches(layers: Iterable[Any], grafts: Mapping[str, type[Graft]]) -> list[tuple[Any, type[Any]]]:
    """Each layer whose class has its full name in `grafts`, with the class that it should move to.

    Someone's subclass may compute anything, so it does not match.
    """
    stocks = ((layer, stock_class(layer)) for layer in layers)
    return [(layer, _subclass(graft, stock)) for layer, stock in stocks if (graft := grafts.get(full_name(stock)))]
