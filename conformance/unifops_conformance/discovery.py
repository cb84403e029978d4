"""Finds the frameworks and the adapters that a run is about."""

import functools
import runpy
import sys
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from unifops.plugin import Framework
from unifops.registry import broken_implementations, entry_points, load_framework

from .subject import Subject


class Installed(NamedTuple):
    """The frameworks by name, and by entry point the reason why each other plugin is unavailable."""

    frameworks: dict[str, Framework]
    missing: dict[str, str]


def installed(wanted: Collection[str] = ()) -> Installed:
    """Importing a framework takes seconds, so this stops once it has all of ``wanted``."""
    found = Installed({}, {})
    for module in sorted(entry_points("frameworks"), key=lambda module: (module not in wanted, module != "numpy")):
        try:
            import_module(module)
            framework = load_framework(module)
        except Exception as error:  # one broken framework must not stop the others from being checked
            absent = isinstance(error, ModuleNotFoundError) and error.name == module
            found.missing[module] = "is not installed" if absent else f"failed to load: {error!r}"
        else:
            found.frameworks[framework.name] = framework
        if wanted and found.frameworks.keys() >= set(wanted):
            break
    found.missing.update((name, f"failed to load: {error!r}") for name, error in broken_implementations().items())
    return found


def framework_named(name: str) -> Framework:
    frameworks, missing = installed([name])
    if name not in frameworks:
        raise LookupError(f"framework {name} {missing.get(name, 'is none of ' + ', '.join(frameworks))}")
    return frameworks[name]


@functools.cache
def subjects_at(place: str) -> list[Subject]:
    """The subject, or the list of them, at ``module:name`` or ``path/to/file.py:name``."""
    location, _, name = place.rpartition(":")
    if not (location and name):
        raise LookupError(f"--subject must be module:name or file.py:name, got {place}")
    is_file = location.endswith(".py")
    sys.path.insert(0, str(Path(location).resolve().parent if is_file else Path.cwd()))  # as running a script does
    try:
        found = (runpy.run_path(location) if is_file else vars(import_module(location))).get(name)
    except (ImportError, OSError, SystemExit) as error:
        raise LookupError(f"--subject {place}: {error!r}") from error
    subjects: list[Any] = list(found) if isinstance(found, list | tuple) else [found]
    if not (subjects and all(isinstance(each, Subject) for each in subjects)):
        raise LookupError(
            f"--subject {place} must be a Function, a Layer or a list of them, got {type(found).__name__}"
        )
    return subjects
