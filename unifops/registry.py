"""Finds plugins through entry points, on first need."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from unifops.forking import hold_across_fork
from unifops.plugin import OPS, Framework, Implementation

_loading = hold_across_fork(threading.RLock())
_by_module: dict[str, Framework] = {}
_broken: dict[str, dict[str, Exception]] = {"frameworks": {}, "implementations": {}}
_by_type: dict[type, Framework] = {}
_ranked: dict[tuple[str, str, type], tuple[Implementation, ...]] = {}


@functools.cache
def entry_points(group: str) -> dict[str, Callable[[], Any]]:
    """The loader of each entry point in `unifops.<group>`, by name."""
    from importlib import metadata  # slow to import

    return {point.name: point.load for point in metadata.entry_points(group=f"unifops.{group}")}


def load_framework(module: str) -> Framework:
    """The plugin that serves a module."""
    with _loading:
        if module not in _by_module:
            _by_module[module] = entry_points("frameworks")[module]()()
        return _by_module[module]


def _plugins(wanted: Callable[[str], object]) -> list[Framework]:
    modules = (each for each in entry_points("frameworks") if each in _by_module or wanted(each))
    return [framework for module in modules if (framework := _try("frameworks", module, load_framework))]


def _try(group: str, name: str, load: Callable[[str], Any]) -> Any:
    """One broken plugin must not take the others down with it."""
    if name not in _broken[group]:
        try:
            return load(name)
        except Exception as error:
            _broken[group][name] = error
            warnings.warn(f"unifops: the plugin {name} failed to load: {error!r}", stacklevel=1)
    return None


def frameworks() -> dict[str, Framework]:
    """Every installed framework that has a plugin, by name. This imports them all."""
    return {framework.name: framework for framework in _plugins(find_spec)}


def imported_frameworks() -> list[Framework]:
    return _plugins(sys.modules.get)


def framework_of(value: object) -> Framework | None:
    """The framework whose array this is. Only frameworks that the program has imported are considered."""
    cls = type(value)
    if cls not in _by_type:
        if stand_in := getattr(value, "unifops_framework", None):  # a `Symbol` belongs to the graph that it is in
            return stand_in  # type: ignore[no-any-return]
        owners = [framework for framework in imported_frameworks() if framework.owns(cls)]
        if not owners:
            return None
        _by_type[cls] = owners[0]
    return _by_type[cls]


@functools.cache
def _registered() -> list[Implementation]:
    with _loading:
        points = entry_points("implementations")
        return [each for name in points for each in _try("implementations", name, lambda at: list(points[at]())) or ()]


def broken_implementations() -> dict[str, Exception]:
    """By entry point, what loading it raised."""
    _registered()
    return _broken["implementations"]


def implementations(op: str, framework: Framework) -> tuple[Implementation, ...]:
    """The implementations of `op` that serve `framework`, the preferred one first."""
    key = op, framework.name, type(framework)  # a stand-in has the same name
    if key not in _ranked:
        if op not in OPS:
            raise ValueError(f"implementations: op must be one of {', '.join(OPS)}, got {op!r}")
        found = [each for each in (*framework.overrides, *_registered()) if each.op == op and each.serves(framework)]
        _ranked[key] = tuple(sorted(found, key=lambda each: -each.priority))
    return _ranked[key]


def implementation_names() -> list[str]:
    overrides = [each for framework in imported_frameworks() for each in framework.overrides]
    return sorted({each.name for each in (*overrides, *_registered())})
