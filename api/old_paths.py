"""Keep the import paths and names of earlier releases working, by the table in `moves.py`.

Python asks `OldPathFinder` about every import. A module that has gone is made up as an empty one. That one,
or one that still exists but has lost a name, gets a `__getattr__` that warns and fetches the name from its
new place. Old names can be read and called. Assigning to one, as a mock does, leaves the new one as it is.
"""

import sys
import warnings
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from foredraft.moves import MOVES

_PACKAGE = "foredraft."
_MODULES_IN_TABLE = {_PACKAGE + old.partition(":")[0] for old in MOVES}
# These give their old modules as attributes, since importing one old module used to bring in its neighbours.
_PACKAGES_WITH_OLD_MODULES = {"foredraft.cluster", "foredraft.drafters", "foredraft.telemetry"}


def _warn(old: str, new: str) -> None:
    """Blames the line that used the old name, so that Python shows the warning to that program's author."""
    message = f"{old} is deprecated; use {new}".replace(":", ".")
    warnings.warn(message, DeprecationWarning, stacklevel=3)


def _rows_of(module: str) -> dict[str, str]:
    """The new place of each name that has a row of its own under this module."""
    prefix = f"{module.removeprefix(_PACKAGE)}:"
    return {old.removeprefix(prefix): new for old, new in MOVES.items() if old.startswith(prefix)}


def _successor(module: str) -> ModuleType | None:
    """The module that has taken over this one's names, if there is one."""
    path = MOVES.get(module.removeprefix(_PACKAGE))
    return None if path is None else import_module(_PACKAGE + path)


def _star_names(module: str) -> list[str]:
    """What `from module import *` gives."""
    names = [*vars(sys.modules[module]), *_rows_of(module)]
    successor = _successor(module)
    if successor is not None:
        names += vars(successor)
    public = [name for name in names if name.isidentifier() and not name.startswith("_")]
    return [name for name in public if not _is_submodule(module, name)]


def _fetch(module: str, name: str) -> object:
    """The `__getattr__` of a module in the table, which Python calls for the names that it lacks."""
    if name == "__all__":
        return _star_names(module)
    if f"{module}.{name}".removeprefix(_PACKAGE) in MOVES:
        return import_module(f"{module}.{name}")
    new_place = _rows_of(module).get(name)
    if new_place is not None:
        new_module, _, new_name = new_place.partition(":")
        _warn(f"{module}.{name}", _PACKAGE + new_place)
        return getattr(import_module(_PACKAGE + new_module), new_name)
    if not name.startswith("_") and not _is_submodule(module, name):
        successor = _successor(module)
        if successor is not None and hasattr(successor, name):
            _warn(f"{module}.{name}", f"{successor.__name__}.{name}")
            return getattr(successor, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _is_submodule(package: str, name: str) -> bool:
    """`from package import submodule` asks for the attribute first, and that must import nothing else."""
    folders = vars(sys.modules[package]).get("__path__")
    return folders is not None and PathFinder.find_spec(f"{package}.{name}", folders) is not None


def _renamed_attribute(old: str, new: str) -> property:
    """A property that stands for another attribute. Both are given as `Class.attribute`."""
    new_attribute = new.partition(".")[2]

    def read(instance: object) -> object:
        _warn(old, new)
        return getattr(instance, new_attribute)

    def write(instance: object, value: object) -> None:
        _warn(old, new)
        setattr(instance, new_attribute, value)

    return property(read, write)


def _add_old_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_fetch, module.__name__)
    for old, new_place in _rows_of(module.__name__).items():
        class_name, _, attribute = old.partition(".")
        if attribute:
            new = new_place.partition(":")[2]
            setattr(getattr(module, class_name), attribute, _renamed_attribute(old, new))


class _GoneModuleLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)
        vars(module)["__dir__"] = partial(_star_names, module.__name__)


class _ChangedModuleLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_old_names(module)


class OldPathFinder(MetaPathFinder):
    """An import hook for the modules in the table of moves. It leaves every other import alone."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _MODULES_IN_TABLE and fullname not in _PACKAGES_WITH_OLD_MODULES:
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(fullname, _GoneModuleLoader())
        spec.loader = _ChangedModuleLoader(fullname, spec.origin)
        return spec
