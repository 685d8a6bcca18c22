"""The objects that pickling some variables takes along, and what each of them held at that moment.

The walk goes level by level, and handles all the objects of a type in one step, so it runs at the speed of C.
It keeps what each object held, so a change to a list, dict or instance is later found by comparing
identities, with no pickling and no hashing.
"""

import enum
import math
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import compress, groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from nbcluster.cells.objects import opaque, parts, referents
from nbcluster.cells.objects.kinds import Kind, is_notebook_class, kind_of_type, loads_as_it_is
from nbcluster.cells.objects.parts import Role
from nbcluster.cells.objects.rows import Rows
from nbcluster.cells.pickler import Namespace
from nbcluster.values import classes, decorated, torch_modules
from nbcluster.values.introspection import class_attribute
from nbcluster.values.pickling import all_atoms, exporter_of

_DEFAULT_GETSTATE = class_attribute(object, "__getstate__")
_NOTHING: Mapping[int, Any] = {}


class Listing(NamedTuple):
    """The objects that two processes both have, in the order in which they number them."""

    objects: list[Any]
    is_complete: bool = False
    """Whether loading them has surely made no others, so that the receiver need not look for any."""


class Earlier(NamedTuple):
    """A graph of the same variables from before a change that took no object out of them."""

    graph: "ObjectGraph"
    changed: Collection[Any]
    """Only these can lead to objects that it lacks."""


class ObjectGraph:
    def __init__(
        self,
        roots: Collection[Any],
        namespace: Namespace,
        stop_at: Mapping[int, Any] = _NOTHING,
        start: Listing | Earlier | None = None,
    ) -> None:
        """The notebook's classes are part of it only if they are among the roots, or in `start`."""
        self.rows: list[Rows] = []
        self.by_content: dict[Kind, list[Any]] = defaultdict(list)
        """The objects whose parts do not show every change, so that they must be hashed."""
        self.values: dict[int, Any] = {}
        """Those that travel as copies, by id."""
        self.count = 0
        """Of its objects."""
        self._namespace, self._stop_at = namespace, stop_at
        self._own_classes = set(map(id, compress(roots, map(issubclass, map(type, roots), repeat(type)))))
        self._loads_as_it_is = True
        self._level: dict[type, list[Any]] = defaultdict(list)
        self._listed: list[Any] = []
        if isinstance(start, Earlier):
            self._go_on_from(start)
        elif start:
            self._listed = start.objects
            self._queue(start.objects, search=not start.is_complete)
        self._walk(roots)
        self.inside = self._find_inside()
        """What the objects in `by_content` hold, by id."""
        self._list_artists()

    def _go_on_from(self, earlier: Earlier) -> None:
        self.objects |= earlier.graph.objects
        self.values |= earlier.graph.values
        unchanged, changed = self.objects.copy(), []
        for key in unchanged.keys() & map(id, earlier.changed):
            changed.append(unchanged.pop(key))
        self._queue(unchanged.values(), search=False)
        self._queue(changed, search=True)

    def _queue(self, objects: Iterable[Any], search: bool) -> None:
        """Without `search`, their parts are noted but not followed."""
        for cls, same in _by_type(objects).items():
            if search:
                self._level[cls] += same
            else:
                self._read(cls, same, search=False)

    @cached_property
    def objects(self) -> dict[int, Any]:
        """By id, those that keep their identity when they travel. Holders come before what they hold."""
        return dict(zip(map(id, self._listed), self._listed, strict=True))

    def listing(self) -> Listing:
        return Listing(list(self.objects.values()), self._loads_as_it_is and not (self.values or self.inside))

    def _walk(self, roots: Collection[Any]) -> None:
        self._meet(roots)
        for _ in range(sys.getrecursionlimit()):
            level, self._level = self._level, defaultdict(list)
            if not level:
                return
            for cls, objects in level.items():
                self._read(cls, objects, search=True)
        raise RecursionError("it is nested too deeply")

    def _meet(self, found: Collection[Any]) -> None:
        """Queue those that are new for the next level."""
        present = set(map(type, found))
        wanted = {cls for cls in present if kind_of_type(cls) is not Kind.CONSTANT}
        if not wanted:
            return
        if wanted != present:
            found = list(compress(found, map(wanted.__contains__, map(type, found))))
        fresh = dict(zip(map(id, found), found, strict=True))
        fresh.pop(id(()), None)
        for seen in (self.objects, self.values, self._stop_at):
            for key in fresh.keys() & seen.keys():
                del fresh[key]
        if len(wanted) == 1:
            return self._add(wanted.pop(), fresh)
        for cls, objects in _by_type(fresh.values()).items():
            self._add(cls, dict(zip(map(id, objects), objects, strict=True)))

    def _add(self, cls: type, fresh: dict[int, Any]) -> None:
        kind = kind_of_type(cls)
        if kind is Kind.VALUE:
            self.values |= fresh
            return
        if kind in (Kind.CLASS, Kind.FUNCTION) or cls in (types.MethodType, types.BuiltinFunctionType):
            fresh = {key: obj for key, obj in fresh.items() if self._is_own_code(obj)}
        if fresh:
            self.objects |= fresh
            self._level[cls] += fresh.values()

    def _is_own_code(self, obj: Any) -> bool:
        """Whether this function, method or class travels with its identity, and not by name or as a copy."""
        if isinstance(obj, type):
            return id(obj) in self._own_classes and is_notebook_class(obj) and not issubclass(obj, enum.Enum)
        if type(obj) is not types.FunctionType:
            return not exporter_of(obj) and not isinstance(obj.__self__, types.ModuleType | None)
        if obj.__globals__ is self._namespace or decorated.is_dispatcher(obj):
            return True
        if torch_modules.original_of(obj) is not None:
            return True
        if not classes.is_importable(obj):
            self.values[id(obj)] = obj
        return False

    def _read(self, cls: type, objects: list[Any], search: bool) -> None:
        kind, readers = kind_of_type(cls), parts.readers_for(cls)
        self.count += len(objects)
        self._loads_as_it_is &= loads_as_it_is(cls)
        if kind is Kind.CONSTANT:  # The other side listed something that has loaded as one.
            return
        if kind is Kind.ARRAY:
            self.by_content[Kind.ARRAY] += (each for each in objects if not each.dtype.hasobject)
            self.by_content[Kind.OPAQUE] += (each for each in objects if each.dtype.hasobject)
            objects, readers = [each for each in objects if each.dtype.kind == "O"], [parts.ELEMENTS]
        elif not readers or kind in (Kind.OPAQUE, Kind.TENSOR):
            self.by_content[Kind.OPAQUE if kind is Kind.VALUE else kind] += objects
        rows = None
        for reader in readers if objects else ():
            rows = Rows(reader, objects, rows)
            self.rows.append(rows)
            if reader.role not in (Role.TRAITS, Role.NAMES):
                pickled = self._pickled_parts(cls, rows)
                self._meet(pickled if search else ())

    def _pickled_parts(self, cls: type, rows: Rows) -> Collection[Any]:
        if rows.reader.role is not Role.ATTRIBUTES:
            return rows.parts
        if kind_of_type(cls) is Kind.CLASS:
            return [value for each in rows.objects for value in _class_data(each)]
        if class_attribute(cls, "__getstate__") is _DEFAULT_GETSTATE:
            return rows.parts
        mutable = {id(part) for part in rows.parts if kind_of_type(type(part)) is not Kind.CONSTANT}
        holders = {id(obj): obj for obj in rows.holders_of(mutable)}
        return [part for obj, row in rows.rows_of(holders) for part in self._in_state(obj, row, mutable)]

    def _in_state(self, obj: Any, attributes: list[Any], mutable: set[int]) -> list[Any]:
        """The attributes that an instance's own `__getstate__` passes on as they are."""
        missing = {id(each): each for each in attributes if id(each) in mutable}
        found: list[Any] = []
        level = [torch_modules.state_of(obj)]
        for _ in range(3):
            found += (missing.pop(id(each)) for each in level if id(each) in missing)
            made_for_the_state = (each for each in level if id(each) not in mutable)
            level = [part for each in made_for_the_state for part in _state_parts(each)]
        if missing:
            self.by_content[Kind.INSTANCE].append(obj)  # The others may be in its state in some other form.
        return found

    def _find_inside(self) -> dict[int, Any]:
        hidden = [*self.values.values(), *self.by_content[Kind.OPAQUE], *self.by_content[Kind.TABLE]]
        hidden += map(torch_modules.state_of, self.by_content[Kind.INSTANCE])
        return referents.reachable(hidden) if hidden else {}

    def _list_artists(self) -> None:
        """All the parts of a figure keep their identity, as users hold its axes and lines."""
        if any(map(opaque.is_artist, set(map(type, self.by_content[Kind.OPAQUE])))):
            for cls, objects in _by_type(self.inside.values()).items():
                if kind_of_type(cls) is Kind.OPAQUE and opaque.is_artist(cls):
                    fresh = [
                        each
                        for each in objects
                        if id(each) not in self.objects and id(each) not in self._stop_at
                    ]
                    self.objects |= zip(map(id, fresh), fresh, strict=True)
                    self._read(cls, fresh, search=False)

    @property
    def data(self) -> list[Any]:
        """Its arrays and tensors."""
        return [*self.by_content[Kind.ARRAY], *self.by_content[Kind.TENSOR]]

    @cached_property
    def weight(self) -> int:
        """A rough size in bytes, which leaves out the text of strings."""
        cells = sum(table.size for table in self.by_content[Kind.TABLE])
        references = sum(len(rows.parts) for rows in self.rows)
        return sum(map(_bytes_of, self.data)) + 8 * cells + 32 * references + 100 * self.count

    def earlier_parts(self, keys: Collection[int]) -> dict[int, dict[Role, list[Any]]]:
        """What the objects with these ids held when the graph was made."""
        found: dict[int, dict[Role, list[Any]]] = {key: {} for key in keys}
        for rows in self.rows:
            for obj, row in rows.rows_of(keys):
                found[id(obj)][rows.reader.role] = row
        return found

    def has_lost_parts(self, changed: Mapping[Rows, list[int]]) -> bool:
        """Whether any of these rows has let go of an object, which may so have left the variables."""
        for rows, numbers in changed.items():
            for obj, row in rows.rows_at(numbers):
                if not all_atoms(row):
                    (now,) = rows.reader.rows([obj])
                    gone = set(map(id, row)).difference(map(id, now))
                    if any(key in self.objects or key in self.values for key in gone):
                        return True
        return False

    def earlier_attributes(self, obj: Any) -> dict[str, Any]:
        names, values = itemgetter(Role.NAMES, Role.ATTRIBUTES)(self.earlier_parts({id(obj)})[id(obj)])
        return dict(zip(names, values, strict=True))


def _by_type(objects: Iterable[Any]) -> dict[type, list[Any]]:
    found: dict[type, list[Any]] = defaultdict(list)
    for cls, run in groupby(objects, type):
        found[cls] += run
    return found


def _bytes_of(array: Any) -> int:
    """A sparse tensor refuses to tell its `nbytes`."""
    return int(math.prod(array.shape) * array.dtype.itemsize) if not getattr(array, "is_nested", False) else 0


def _state_parts(state: Any) -> Iterable[Any]:
    if type(state) is dict:
        return state.values()
    return state if type(state) in (tuple, list) else ()


def _class_data(cls: type) -> Iterator[Any]:
    for name, value in vars(cls).items():
        if not name.startswith(("__", "_abc_", "_field")) and not class_attribute(type(value), "__get__"):
            yield value
