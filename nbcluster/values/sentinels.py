"""Objects that mean something only by their identity, such as `dataclasses.MISSING`. A copy is of no use.

One that a module holds travels as its name there. Any other bare `object()` travels as a token, and loads as
the same object each time that a process sees that token.
"""

import importlib
import os
import sys
import threading
import types
from itertools import compress
from typing import Any, NamedTuple

from nbcluster._imports import is_installation
from nbcluster.values import classes
from nbcluster.values.introspection import (
    attributes,
    has_only_attributes,
    module_name,
    pickles_by_default,
    set_attributes,
)

_LABELS = frozenset({str, type(None)})
_FEWEST_TO_PRUNE = 1_000
_MOST_TO_RULE_OUT = 1_000
"""For more objects than this, it is cheaper to read the modules."""


class _Place(NamedTuple):
    module: str
    name: str

    def look_in(self, module: Any) -> Any:
        return getattr(module, "__dict__", {}).get(self.name)


def may_be_one(cls: type) -> bool:
    """Whether its instances are plain enough. A class with its own pickling looks after its sentinels."""
    if cls is object:
        return True
    return module_name(cls) != "__main__" and pickles_by_default(cls) and has_only_attributes(cls)


class _Index:
    """Where the loaded modules hold such objects. Each module is read once."""

    def __init__(self) -> None:
        self.places: dict[int, _Place] = {}
        self._count = 0
        self._installed: set[str] = set()
        self._local: dict[str, Any] = {}
        """The specs of the user's own modules, which may be loaded again."""

    def update(self) -> None:
        local = self._local.copy().items()
        if len(sys.modules) == self._count and all(_spec(name) is spec for name, spec in local):
            return
        names = list(sys.modules.copy())
        count = len(names)
        verdicts: dict[int, bool] = {}
        for name in names:  # They are in the order in which they finished loading, so definers come first.
            spec = None if name in self._installed else _spec(name)
            if spec is None:
                self._local.pop(name, None)
            elif getattr(spec, "_initializing", False):
                count = 0
            elif self._local.get(name) is not spec:
                self._read(name, verdicts)
                if getattr(spec, "has_location", False) and not is_installation(spec.origin):
                    self._local[name] = spec
                else:
                    self._installed.add(name)
        self._count = count

    def _read(self, module: str, verdicts: dict[int, bool]) -> None:
        """`verdicts` remembers `may_be_one` by id, as hashing a class can run its metaclass's code."""
        names = _globals_of(module).copy()
        kinds = list(map(type, names.values()))
        present = dict(zip(map(id, kinds), kinds, strict=True))
        verdicts.update((key, may_be_one(present[key])) for key in present if key not in verdicts)
        for name, value in compress(names.items(), map(verdicts.__getitem__, map(id, kinds))):
            if self.find(value) is None or module_name(type(value)) == module:
                self.places[id(value)] = _Place(module, name)

    def find(self, obj: Any) -> _Place | None:
        place = self.places.get(id(obj))
        return place if place and place.look_in(sys.modules.get(place.module)) is obj else None


def _globals_of(name: str) -> dict[str, Any]:
    """This leaves a lazy module unloaded."""
    module = sys.modules.get(name)
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


def _spec(name: str) -> Any:
    """None unless another process can import the module. IPython keeps cells' results in `builtins`."""
    return None if name in ("__main__", "builtins") else _globals_of(name).get("__spec__")


class _Tokens:
    """A bare object cannot be referred to weakly, so those that nothing else holds are dropped at times."""

    def __init__(self) -> None:
        self._objects: dict[bytes, object] = {}
        self._tokens: dict[int, bytes] = {}
        self._most = _FEWEST_TO_PRUNE
        self._lock = threading.RLock()

    def token_of(self, obj: object) -> bytes:
        with self._lock:
            if id(obj) not in self._tokens:
                self._add(os.urandom(16), obj)
            return self._tokens[id(obj)]

    def object_of(self, token: bytes) -> object:
        with self._lock:
            if token not in self._objects:
                self._add(token, object())
            return self._objects[token]

    def _add(self, token: bytes, obj: object) -> None:
        if len(self._objects) >= self._most:
            self._prune()
        self._objects[token], self._tokens[id(obj)] = obj, token

    def _prune(self) -> None:
        unused, *counts = map(sys.getrefcount, [object(), *self._objects.values()])
        for token, count in zip(list(self._objects), counts, strict=True):
            if count == unused + 1:
                del self._tokens[id(self._objects.pop(token))]
        self._most = max(_FEWEST_TO_PRUNE, 2 * len(self._objects))


_index = _Index()
_tokens = _Tokens()


class Reducer:
    """For one pickle. It looks for new modules once, and only when it meets what may be a sentinel."""

    _is_current = False
    _met = 0

    def reduce(self, obj: Any) -> Any:
        if not self._is_current:
            self._met += 1
            if self._met > _MOST_TO_RULE_OUT or _labels(obj) is not None:
                _index.update()
                self._is_current = True
        if id(obj) in _index.places and (place := _index.find(obj)):
            if (labels := _labels(obj)) is not None and classes.is_importable(type(obj)):
                return _by_name, (*place, type(obj), labels)
        return (_by_token, (_tokens.token_of(obj),)) if type(obj) is object else NotImplemented


def _labels(obj: Any) -> dict[str, Any] | None:
    """Its attributes, if they are only such as a name. None if it holds data."""
    if type(obj).__dictoffset__:
        for value in object.__getattribute__(obj, "__dict__").values():  # Most objects are ruled out here.
            if type(value) not in _LABELS:
                return None
    found = attributes(obj)
    return found if _LABELS.issuperset(map(type, found.values())) else None


def _by_name(module: str, name: str, cls: type, labels: dict[str, Any]) -> Any:
    """A copy if this process has none like it. So an object of settings keeps those that were changed."""
    try:
        own = _Place(module, name).look_in(importlib.import_module(module))
    except ImportError:
        own = None
    if type(own) is cls and _labels(own) == labels:
        return own
    copy: Any = object.__new__(cls)
    set_attributes(copy, labels)
    return copy


def _by_token(token: bytes) -> object:
    return _tokens.object_of(token)
