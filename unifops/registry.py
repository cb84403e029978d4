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
from unifops.tracing import untraced

_loading = hold_across_fork(threading.RLock())
_by_module: dict[str, Framework] = {}
_broken: dict[str, dict[str, Exception]] = {"frameworks": {}, "implementations": {}}
_by_type: dict[type, str] = {}
_ranked: dict[tuple[str, int], dict[str, tuple[Implementation, ...]]] = {}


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


def _plugins(wanted: Callable[[str], object]) -> dict[str, Framework]:
    modules = (each for each in entry_points("frameworks") if each in _by_module or wanted(each))
    return {module: framework for module in modules if (framework := _try("frameworks", module, load_framework))}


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
    return {framework.name: framework for framework in _plugins(find_spec).values()}


def imported_frameworks() -> list[Framework]:
    return list(_plugins(sys.modules.get).values())


def framework_of(value: object) -> Framework | None:
    """The framework whose array this is. Only frameworks that the program has imported are considered."""
    module = module_of(type(value))
    if module:
        return _by_module[module]
    # A `Symbol` names its own. The class is asked first, since dynamo cannot ask a dynamic size.
    return value.unifops_framework if hasattr(type(value), "unifops_framework") else None  # type: ignore[attr-defined]


@untraced
def module_of(cls: type) -> str | None:
    """The module whose plugin owns a class of arrays."""
    if cls not in _by_type:
        owners = [module for module, framework in _plugins(sys.modules.get).items() if framework.owns(cls)]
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
    if op not in OPS:
        raise ValueError(f"implementations: op must be one of {', '.join(OPS)}, got {op!r}")
    return _ranked[_rank(framework)][op]


@untraced
def _rank(framework: Framework) -> tuple[str, int]:
    key = framework.name, id(type(framework))  # a stand-in has the same name
    if key not in _ranked:
        found = [each for each in (*framework.overrides, *_registered()) if each.serves(framework)]
        found.sort(key=lambda each: -each.priority)
        _ranked[key] = {op: tuple(each for each in found if each.op == op) for op in OPS}
    return key


def implementation_names() -> list[str]:
    overrides = [each for framework in imported_frameworks() for each in framework.overrides]
    return sorted({each.name for each in (*overrides, *_registered())})
