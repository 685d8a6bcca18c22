"""Deciding whether a function can be pickled once, or must be pickled with each call."""

import types
from dataclasses import dataclass, field
from typing import Any

from nbcluster.values import bytecode, classes, pickling

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, types.ModuleType})
_MISSING = object()
_GENERATORS = ("random.Random", "numpy.random.", "torch._C.Generator", "torch.Generator")


@dataclass
class Capture:
    """What a function takes along. If all of it is immutable, one pickle serves until a name is rebound."""

    constant: bool = True
    generator: str = ""
    """The name of a random generator that it takes along."""
    _names: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)
    _attributes: list[tuple[Any, str, Any]] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, function: Any) -> "Capture":
        capture = cls()
        capture._visit("", function)
        return capture

    def unchanged(self) -> bool:
        for namespace, name, value in self._names:
            if namespace.get(name, _MISSING) is not value:
                return False
        for owner, name, value in self._attributes:  # noqa: SIM110 (this runs for every task)
            if getattr(owner, name) is not value:
                return False
        return True

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if kind in _IMMUTABLE or value is _MISSING or id(value) in self._seen or pickling.exporter_of(value):
            return
        self._seen.add(id(value))
        if kind in (tuple, frozenset):
            for item in value:
                self._visit(name, item)
        elif hasattr(kind, "_captured"):  # A remote function, which is as constant as what it wraps.
            self._visit(name, value._captured())
        elif kind is types.FunctionType:
            if not classes.is_importable(value):
                self._visit_function(value)
        elif kind is types.BuiltinFunctionType:
            self._visit(name, value.__self__)
        elif not (isinstance(value, type) and classes.is_importable(value)):
            self.constant = False
            if f"{kind.__module__}.{kind.__name__}".startswith(_GENERATORS):
                self.generator = name

    def _visit_function(self, function: types.FunctionType) -> None:
        names, rebinds = bytecode.outer_names(function.__code__)
        if rebinds or vars(function):
            self.constant = False
        self._attributes += [
            (function, name, getattr(function, name)) for name in ("__code__", "__defaults__")
        ]
        self._visit("a default", (function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        for name in names:
            value = function.__globals__.get(name, _MISSING)
            self._names.append((function.__globals__, name, value))
            self._visit(name, value)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                self._attributes.append((cell, "cell_contents", cell.cell_contents))
                self._visit(name, cell.cell_contents)
            except ValueError:
                self.constant = False
