"""A cell's variables in the worker: putting them in place, and finding which names the cell has bound."""

import contextlib
import io
from collections.abc import Collection, Sequence
from typing import Any

from nbcluster.cells import pickler, stand_ins
from nbcluster.cells.inputs import InputCache, LoadedInput
from nbcluster.cells.messages import CellRequest, Input, is_variable
from nbcluster.cells.objects.kinds import is_notebook_class
from nbcluster.cells.pickler import Namespace
from nbcluster.errors import SerializationError
from nbcluster.values import classes
from nbcluster.values.pickling import Pickled

_MISSING = object()
_SET_BY_PYTHON = ("__annotations__", "__warningregistry__")


class CellScope:
    def __init__(
        self, request: CellRequest, namespace: Namespace, shells_own: Namespace, cache: InputCache
    ) -> None:
        """`shells_own` is what the shell itself puts in a namespace."""
        self.request, self.namespace, self.cache = request, namespace, cache
        self._shells_own = shells_own
        self.inputs: dict[str, LoadedInput] = {}
        """By key, in the request's order."""
        self.not_loaded: list[str] = []
        self.before: Namespace = {}
        """The bindings as the cell began."""

    def enter(self, payloads: Sequence[Pickled]) -> None:
        request, namespace = self.request, self.namespace
        if request.retained:
            retain(namespace, self._shells_own, request.retained.names)
        self.cache.retain(request.retained.keys if request.retained else ())
        pickler.import_quietly(request.modules)
        values = {name: namespace[theirs] for name, theirs in request.residents.items()}
        namespace.update(values)
        for given in request.inputs:  # Each is bound at once, as loading the next may run code that uses it.
            try:
                loaded = self.cache.get(given, payloads, values.get(given.borrowed, ()))
            except (SerializationError, ModuleNotFoundError) as error:
                if not given.is_optional:
                    raise
                self._do_without(given, error)
                continue
            self.inputs[given.key] = loaded
            values |= {name: loaded.values[theirs] for name, theirs in given.names.items()}
            namespace.update((name, values[name]) for name in filter(is_variable, given.names))
        namespace.update((name, stand_ins.unusable(name, why)) for name, why in request.unusable.items())
        namespace.update((name, object()) for name in request.only_deleted if name not in namespace)
        self.before = dict(namespace if request.retained else self._shells_own)

    def _do_without(self, given: Input, error: Exception) -> None:
        request = self.request
        self.not_loaded.append(given.key)
        request.inputs = [each for each in request.inputs if each is not given]
        for name in filter(is_variable, given.names):
            request.unusable[name] = SerializationError(f"`{name}` cannot be used in this worker. {error}")

    def deleted(self) -> list[str]:
        return [name for name in self.before if name not in self.namespace and name not in self._shells_own]

    def take_assigned(self) -> dict[str, Any]:
        """The names that the cell bound, with their values made ready to leave."""
        assigned = {
            name: value
            for name, value in self.namespace.copy().items()
            if self.before.get(name, _MISSING) is not value or name in self.request.always_bound
            if type(name) is str and not self._is_set_by_python(name)
        }
        for value in assigned.values():
            if issubclass(type(value), io.TextIOWrapper | io.BufferedWriter):
                with contextlib.suppress(OSError, ValueError):
                    value.flush()
        return assigned

    def name_classes(self) -> None:
        """Before any is pickled, so that the copies of a cell agree on the classes that they have made."""
        for name, value in self.namespace.copy().items():
            if is_notebook_class(value) and self.before.get(name) is not value:
                classes.set_token(value, f"{self.request.id} {name}")

    def _is_set_by_python(self, name: str) -> bool:
        return name.startswith("__") and (name in self._shells_own or name in _SET_BY_PYTHON)

    def unbind(self, name: str) -> None:
        """Take back the cell's assignment."""
        self.namespace.pop(name, None)
        if name in self.before:
            self.namespace[name] = self.before[name]

    def undo(self) -> list[str]:
        """Put the bindings back as they were. Returns the keys of the inputs that may have changed."""
        self.namespace.update(self.before)
        retain(self.namespace, self._shells_own, self.before)
        return [key for key, each in self.inputs.items() if not each.replica.is_unchanged()]


def retain(namespace: Namespace, shells_own: Namespace, names: Collection[str]) -> None:
    """Take all else out of a namespace, and put back what the shell had there."""
    for name in namespace.keys() - names:
        del namespace[name]
    for name in shells_own.keys() - namespace.keys():
        namespace[name] = shells_own[name]
