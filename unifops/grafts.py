"""Changes what one layer of a model does, by moving that instance to a subclass of its class.

Unlike a method set on the instance, this holds no reference to the layer. So a copy runs on its own weights, and a
dropped model is freed at once.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex


class Graft:
    """Goes in front of a `stock` class, whose methods stay within reach of `super()`."""

    stock: ClassVar[type[Any]]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The stock layer's attributes."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickle could not find the subclass by its name."""
        return _blank, type(self).__bases__, *super().__reduce_ex__(2)[2:]


_subclasses: dict[tuple[type, type], Any] = {}


def _subclass(graft: type[Graft], stock: type) -> Any:
    if (bases := (graft, stock)) not in _subclasses:
        _subclasses[bases] = type(stock.__name__, bases, {"stock": stock})  # libraries recognise layers by name
    return _subclasses[bases]


def _blank(graft: type[Graft], stock: type) -> object:
    cls = _subclass(graft, stock)
    return cls.__new__(cls)


def stock_class(layer: object) -> type[Any]:
    cls: type[Any] = type(layer)
    return cls.stock if issubclass(cls, Graft) and "stock" in vars(cls) else cls


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def matches(layers: Iterable[Any], grafts: Mapping[str, type[Graft]]) -> list[tuple[Any, type[Any]]]:
    """Each layer whose class has its full name in `grafts`, with the class that it should move to.

    Someone's subclass may compute anything, so it does not match.
    """
    stocks = ((layer, stock_class(layer)) for layer in layers)
    return [(layer, _subclass(graft, stock)) for layer, stock in stocks if (graft := grafts.get(full_name(stock)))]
