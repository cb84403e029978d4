"""Finds the frameworks and the adapters that a run is about."""

import pkgutil
import sys
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from unifops.plugin import Framework
from unifops.registry import entry_points, load_framework

from .subject import Subject


class Installed(NamedTuple):
    """The frameworks by name, and by module the reason why each of the others is unavailable."""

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
    return found


def framework_named(name: str) -> Framework:
    frameworks, missing = installed([name])
    if name not in frameworks:
        raise LookupError(f"framework {name} {missing.get(name, 'is none of ' + ', '.join(frameworks))}")
    return frameworks[name]


def subjects_at(place: str) -> list[Subject]:
    """The subject, or the list of them, at ``module:name`` or ``path/to/file.py:name``."""
    location, _, name = place.rpartition(":")
    file = Path(location)
    folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), location)
    sys.path.insert(0, str(folder.resolve()))  # as running a script does
    if not (module and name):
        raise LookupError(f"--subject must be module:name or file.py:name, got {place}")
    try:
        found = pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise LookupError(f"--subject {place}: {error}") from error
    subjects = list(found) if isinstance(found, list | tuple) else [found]
    if not (subjects and all(isinstance(each, Subject) for each in subjects)):
        raise LookupError(
            f"--subject {place} must be a Function, a Layer or a list of them, got {type(found).__name__}"
        )
    return subjects
