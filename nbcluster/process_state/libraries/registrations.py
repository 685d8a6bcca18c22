"""What the notebook has registered with a library for a class, such as the functions of a pytree.

A registration travels without its class, and is made once the class has come by itself. Its functions are
loaded at their first call. So work that does not use the class imports nothing for it.
"""

import pickle
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, NoReturn

from nbcluster._imports import when_imported
from nbcluster.process_state.entry import REMOVED, Entry
from nbcluster.values import bytecode, classes, pickling
from nbcluster.values.capture import Capture


class Registration(NamedTuple):
    cls: type
    arguments: dict[str, Any]
    """Functions and plain data, by name."""
    name: str = ""
    """It tells apart several registrations for one class."""


class _Sent(NamedTuple):
    address: tuple[str, str]
    """The class's module and name, or nothing and its token."""
    name: str
    data: dict[str, Any]
    functions: dict[str, str | bytes]
    """Each is the name of one of the class's methods, or a pickle."""
    globals: list[str]
    """Those that the functions use."""


class _Stuck(NamedTuple):
    why: str

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(self.why)


@dataclass
class _InPlace:
    registration: Registration
    capture: Capture | None = None
    """What its functions take along, while this process is their source."""
    is_copy: bool = False


class Registrations:
    def __init__(
        self,
        find: Callable[[], Iterable[Registration]],
        register: Callable[[Registration], object],
        unregister: Callable[[Registration], object] | None,
        stamp: Callable[[], Any],
    ) -> None:
        """`find` gives all that the library has. Without `unregister`, each is for good."""
        self._find, self._register, self._unregister, self._librarys_stamp = find, register, unregister, stamp
        self._sent: dict[str, _Sent | _Stuck] = {}
        self._in_place: dict[str, _InPlace] = {}
        self._abandoned: set[type] = set()
        self._captures: list[Capture] = []
        self._rebindings = 0

    def entry(self, name: str, module: str) -> Entry:
        return Entry(name, module, self._get, self._set, self._stamp)

    def _stamp(self) -> Any:
        if self._captures and not all(map(Capture.unchanged, self._captures)):
            self._rebindings += 1
        return self._librarys_stamp(), self._rebindings

    def _found(self) -> dict[str, Registration]:
        found = (each for each in self._find() if _is_notebooks(each) and each.cls not in self._abandoned)
        return {_key(each): each for each in found}

    def _get(self) -> dict[str, Any]:
        found = self._found()
        for key in self._in_place.keys() - found.keys():
            del self._in_place[key]
            self._sent.pop(key, None)
        for key, each in found.items():
            known = self._in_place.get(key)
            if not known or known.registration != each or (known.capture and not known.capture.unchanged()):
                self._in_place[key] = _InPlace(each, Capture.of(tuple(_plain_functions(each))))
                self._sent[key] = _describe(each)
        self._captures = [each.capture for each in self._in_place.values() if each.capture]
        return self._sent

    def _set(self, key: str, sent: Any) -> None:
        self._get()
        if known := self._in_place.get(key):
            known.capture = None
        if sent is REMOVED:
            self._sent.pop(key, None)
            if known and self._unregister:
                self._unregister(known.registration)
            return
        if known and not self._unregister and not known.is_copy and _is_orphan(known.registration, sent):
            # It cannot be registered again, so the next copy of the class that comes must be a new class.
            self._abandoned.add(known.registration.cls)
            classes.forget_token(known.registration.cls)
            del self._in_place[key]
        self._sent[key] = sent
        module, name = sent.address
        if module:
            when_imported(module, lambda _: self._adopt(key, sent, _class_at(sent.address)))
        else:
            classes.when_loaded(name, partial(self._adopt, key, sent))

    def _adopt(self, key: str, sent: _Sent, cls: type) -> None:
        if self._sent.get(key) is not sent:
            return
        functions = {name: _Function(self._sent, key, name, cls) for name in sent.functions}
        self._register(Registration(cls, sent.data | functions, sent.name))
        if found := self._found().get(key):
            known = self._in_place.get(key)
            if not known or known.registration != found:
                self._in_place[key] = _InPlace(found, is_copy=True)


class _Function:
    """It calls the newest version that has come of one of a registration's functions."""

    def __init__(self, sent: dict[str, Any], key: str, name: str, cls: type) -> None:
        self._sent, self._key, self._name, self._cls = sent, key, name, cls
        self._source: str | bytes = sent[key].functions[name]
        self._loaded: tuple[bytes, Any] = b"", None

    def __call__(self, *arguments: Any) -> Any:
        return self._newest()(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._newest(),)

    def _newest(self) -> Any:
        functions = getattr(self._sent.get(self._key), "functions", {})
        source = self._source = functions.get(self._name, self._source)
        if isinstance(source, str):
            return getattr(self._cls, source)
        if source is not self._loaded[0]:
            with classes.refreshing(False):
                self._loaded = source, pickling.loads(pickle.loads(source))
        return self._loaded[1]


class _WithoutClass(pickling.Pickler):
    def __init__(self, cls: type) -> None:
        super().__init__()
        self._cls = cls

    def reducer_override(self, obj: Any) -> Any:
        return (_class_at, (_address(obj),)) if obj is self._cls else super().reducer_override(obj)


def _is_notebooks(registration: Registration) -> bool:
    """Whatever else is registered was registered by an import, which the other process does too."""
    for each in (registration.cls, *registration.arguments.values()):
        if type(each) is _Function or getattr(each, "__module__", None) == "__main__":
            return True
    return False


def _address(cls: type) -> tuple[str, str]:
    return (cls.__module__, cls.__qualname__) if classes.is_importable(cls) else ("", classes.token_of(cls))


def _class_at(address: tuple[str, str]) -> Any:
    module, name = address
    return reduce(getattr, name.split("."), sys.modules[module]) if module else classes.by_token(name)


def _key(registration: Registration) -> str:
    module, name = _address(registration.cls)
    place = f"{module}.{name}" if module else f"{registration.cls.__name__} {name}"
    return f"{place}.{registration.name}" if registration.name else place


def _plain_functions(registration: Registration) -> list[types.FunctionType]:
    unbound = (getattr(each, "__func__", each) for each in registration.arguments.values())
    return [each for each in unbound if isinstance(each, types.FunctionType)]


def _globals(registration: Registration) -> set[str]:
    functions = _plain_functions(registration)
    return {name for f in functions for name in bytecode.outer_names(f.__code__)[0] if name in f.__globals__}


def _is_orphan(registration: Registration, sent: _Sent) -> bool:
    """Whether a cell made it in this worker, and took the globals of its functions away when it ended."""
    is_bound = vars(sys.modules["__main__"]).get(registration.cls.__name__) is registration.cls
    return not is_bound and not sent.address[0] and not _globals(registration).issuperset(sent.globals)


def _describe(registration: Registration) -> _Sent | _Stuck:
    cls, arguments, name = registration
    try:
        functions = {key: _source(cls, each) for key, each in arguments.items() if callable(each)}
    except Exception as error:
        return _Stuck(str(error))
    data = {key: each for key, each in arguments.items() if key not in functions}
    return _Sent(_address(cls), name, data, functions, sorted(_globals(registration)))


def _source(cls: type, function: Any) -> str | bytes:
    name = getattr(function, "__name__", "")
    if not classes.is_importable(cls) and getattr(cls, name, None) == function:
        return name
    pickler = _WithoutClass(cls)
    pickler.add(function)
    return pickle.dumps(pickler.result(), 5)
