"""The globals of local modules, and the attributes of their classes.

Each process runs a module's source for itself, so only what has changed since the import is state.
"""

import ast
import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbcluster._imports import is_installed, is_local
from nbcluster.process_state import encoding
from nbcluster.process_state.entry import REMOVED, AllContents, Contents, Entry
from nbcluster.process_state.registry import settings
from nbcluster.values import overwriting
from nbcluster.values.introspection import class_attribute, module_name
from nbcluster.values.pickling import ATOMS

PREFIX = "the module "
_LARGEST_KEPT = 1_000_000
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)
_ABSENT = object()
_modules: dict[str, "_Module"] = {}
_stamps: dict[str, Contents] = {}
_stamp_of_all = AllContents(_stamps)


class _Imported(NamedTuple):
    """A global as the import left it."""

    value: Any
    digest: bytes | None = None
    """Given if a change in place can be noticed."""
    pickle: bytes | None = None
    """Given if one can also be undone."""


class _Changed(NamedTuple):
    in_place: bool
    value: Any = None
    is_deleted: bool = False


def _digest(value: Any) -> tuple[bytes | None, int]:
    try:
        pickled = encoding.pickled(value)
    except Exception:
        return None, 0
    return pickled.digest(), pickled.size


def _is_own_data(value: Any) -> bool:
    """Not a constant, not code, and not an object that a library offers, such as `os.environ`."""
    kind = type(value)
    if kind in ATOMS or issubclass(kind, _CODE) or not overwriting.can_overwrite(kind):
        return False
    owners = (name for name in (module_name(kind), "sys") if is_installed(name))
    return not any(each is value for name in owners for each in vars(sys.modules[name]).values())


def _as_imported(value: Any) -> _Imported:
    digest, size = _digest(value) if _is_own_data(value) else (None, 0)
    return _Imported(value, digest, encoding.encode(value) if digest and size <= _LARGEST_KEPT else None)


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self.module = module
        self.classes: dict[str, type] = {}
        self.imported: dict[str, _Imported] = {}
        """A class's attribute is called `Class.name`."""
        self.note_import()

    def note_import(self) -> None:
        classes = ((name, each) for name, each in vars(self.module).items() if issubclass(type(each), type))
        self.classes = {name: each for name, each in classes if module_name(each) == self.module.__name__}
        self.imported = {name: _as_imported(value) for name, value in self._now().items()}

    def _now(self) -> dict[str, Any]:
        found = {name: value for name, value in vars(self.module).copy().items() if not name.startswith("__")}
        for owner, cls in self.classes.items():
            found |= {f"{owner}.{name}": each for name, each in vars(cls).items() if not name.startswith("_")}
        return found

    def _is_submodule(self, name: str, value: Any) -> bool:
        return sys.modules.get(f"{self.module.__name__}.{name}", _ABSENT) is value

    def get(self) -> dict[str, _Changed]:
        if sys.modules.get(self.module.__name__) is not self.module:
            return {}
        now = self._now()
        found = {name: _Changed(False, is_deleted=True) for name in self.imported if name not in now}
        for name, value in now.items():
            first = self.imported.get(name, _Imported(_ABSENT))
            if first.value is not value and not self._is_submodule(name, value):
                found[name] = _Changed(False, value)
            elif first.digest and first.digest != _digest(value)[0]:
                found[name] = _Changed(True, value)
        return found

    def set(self, name: str, change: _Changed) -> None:
        first = self.imported.get(name, _Imported(_ABSENT))
        if change is REMOVED:
            change = _Changed(False, first.value, first.value is _ABSENT)
            if first.pickle and first.digest != _digest(first.value)[0]:
                change = _Changed(True, encoding.decode(first.pickle))
        owner, _, attribute = name.rpartition(".")
        holder, value = self.classes[owner] if owner else self.module, change.value
        if change.in_place and first.digest and type(first.value) is type(value):
            overwriting.overwrite(first.value, value)  # Other modules may have imported it by name.
            self.imported[name], value = first, first.value
        if not change.is_deleted:
            if vars(holder).get(attribute, _ABSENT) is not value:
                setattr(holder, attribute, value)
        elif attribute in vars(holder):
            delattr(holder, attribute)

    def watched(self) -> Iterator[Any]:
        yield vars(self.module)
        yield from self.classes.values()
        for value in self._now().values():
            if not issubclass(type(value), _CODE) and class_attribute(type(value), "__dict__"):
                yield object.__getattribute__(value, "__dict__")


def track(module: types.ModuleType) -> _Module:
    """Its code has just run."""
    known = _modules.get(module.__name__)
    if known and known.module is module:  # It was reloaded.
        known.note_import()
        return known
    new = _modules[module.__name__] = _Module(module)
    stamp = _stamps[module.__name__] = Contents(new.watched)
    settings.add(Entry(PREFIX + module.__name__, "sys", new.get, new.set, stamp, True, _stamp_of_all))
    return new


def track_those_loaded() -> None:
    """For those that were imported before nbcluster, only the source tells what the import gave."""
    for name, module in sys.modules.copy().items():
        path = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if is_local(name, path) and name not in _modules and not _is_running(module):
            imported = track(module).imported
            for key, value in _literals(str(path)).items():
                if key in imported and _digest(value) != _digest(imported[key].value):
                    imported[key] = _Imported(_ABSENT)


def _is_running(module: types.ModuleType) -> bool:
    return bool(getattr(module.__spec__, "_initializing", False))


def _literals(path: str) -> dict[str, Any]:
    """The globals that the module's top level mentions once, to give them a literal value."""
    try:
        with open(path, "rb") as file:
            body = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return {}
    found: dict[str, Any] = {}
    for statement in body:
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for node in ast.walk(statement):
                if isinstance(node, ast.Name) and not _is_only_read(node, statement):
                    found.pop(node.id, None)
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):
                    found[name] = ast.literal_eval(value)
    return found


def _is_only_read(name: ast.Name, statement: ast.stmt) -> bool:
    return (
        isinstance(name.ctx, ast.Load)
        and isinstance(statement, ast.Assign | ast.AnnAssign)
        and not any(name in ast.walk(target) for target in getattr(statement, "targets", ()))
    )


def owner_of(value: Any) -> tuple[str, str] | None:
    """The module and the name, if this is a module's own small object, whose changes travel as state."""
    for name, each in _modules.items():
        for key, first in each.imported.items():
            if first.value is value and first.pickle and vars(each.module).get(key) is value:
                return name, key
    return None
