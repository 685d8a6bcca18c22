"""Where an executor's calls run: as tasks, or with an initializer in actors of its own."""

import inspect
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from nbcluster.api import actors, calls, each_node
from nbcluster.api.actors import ActorMethod
from nbcluster.api.functions import RETRIES, RemoteFunction, for_futures
from nbcluster.client import shipping
from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, value_of, when_settled
from nbcluster.errors import ClusterLostError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import parse_request
from nbcluster.values.pickling import Pickled

_ALWAYS = 10**6


@dataclass
class Call:
    """Packed when it is submitted, so that it sees its arguments as they were then."""

    client: Client
    name: str
    arguments: m.Value
    deps: tuple[str, ...]
    held: list[Any]
    task_spec: Ref[Any] | None = None

    @classmethod
    def of(cls, client: Client, name: str, pickled: Pickled, deps: tuple[str, ...]) -> "Call":
        return cls(client, name, shipping.pack(client, pickled), deps, list(pickled.refs))

    def submit(self, task_spec: Ref[Any]) -> Ref[Any]:
        ref = self.client.submit(task_spec, self.name, self.arguments, self.deps, users=True)
        self.arguments = m.Value()
        return ref


class Tasks:
    def __init__(self, most: int | None, options: dict[str, Any]) -> None:
        self._room, self._options = most or sys.maxsize, options
        self._last: Callable[[], RemoteFunction[Any] | None] = lambda: None
        """The latest function stays pickled while a call of it is unfinished, or while its module has it."""
        self._last_id = 0

    def prepare(self, client: Client, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        remote = self._last() if self._last_id == id(function) else None
        if remote is None:
            remote = for_futures(function, self._options)
            module = sys.modules.get(getattr(function, "__module__", ""))
            is_alive_anyway = getattr(module, calls.name_of(function), None) is function
            self._last = (lambda: remote) if is_alive_anyway else weakref.ref(remote)
            self._last_id = id(function)
        task_spec, pickled, deps = remote._prepare(client, args, kwargs)
        call = Call.of(client, remote._name, pickled, deps)
        call.task_spec = task_spec
        call.held += function, remote
        return call

    def send(self, call: Call) -> Ref[Any] | None:
        """None if it must wait for room."""
        if not self._room:
            return None
        assert call.task_spec
        ref = call.submit(call.task_spec)
        self._room -= 1
        return ref

    def release(self, ref: Ref[Any]) -> None:
        self._room += 1

    def starting(self) -> list[Ref[Any]]:
        return []

    def close(self) -> None:
        """Tasks hold nothing."""


class Initialized:
    """A function from a notebook brings its own copy of its globals. This puts the initializer's among them.

    Functions that are pickled together share one copy, which is reached through an `anchor` among them.
    """

    def __init__(self, anchor: Any, initializer: Callable[..., Any], /, *args: Any) -> None:
        before = dict(anchor.__globals__)
        initializer(*args)
        self._globals = {
            name: value
            for name, value in anchor.__globals__.items()
            if not (name.startswith("__") or (callable(value) and before.get(name) is value))
        }

    def call(self, anchor: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names = anchor.__globals__
        names.update(self._globals)
        try:
            return function(*args, **kwargs)
        finally:
            self._globals = {name: names[name] for name in self._globals if name in names}


class Actors:
    """What an initializer sets up must last, and reach no other work. A task's worker ensures neither."""

    def __init__(
        self,
        most: int | None,
        options: dict[str, Any],
        initializer: Callable[..., Any],
        initargs: Sequence[Any],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called on any thread when an actor has started, or has failed to."""
        request = parse_request(options, cpus=UNIT, retries=RETRIES)
        self._request = replace(request, name="", restarts=_ALWAYS)
        self._most, self._initializer, self._initargs, self._wake = most, initializer, initargs, wake
        defined_in = getattr(inspect.unwrap(getattr(initializer, "func", initializer)), "__globals__", None)
        self._anchor = types.FunctionType(
            (lambda: None).__code__, defined_in or vars(sys.modules["__main__"])
        )
        self._all: list[ActorMethod] = []
        self._busy: dict[Ref[Any], ActorMethod] = {}
        self._arguments: tuple[Any, ...] = ()
        self._unfinished = 0
        self._broken: Exception | None = None

    def prepare(self, client: Client, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        self._check()
        function = function._function if isinstance(function, RemoteFunction) else function
        name = calls.name_of(function)
        call = Call.of(client, name, *calls.arguments(name, (self._anchor, function, *args), kwargs))
        self._unfinished += 1
        if not self._all:
            self._most = self._most or each_node.capacity(client, self._request)
            self._arguments = tuple(calls.shared(client, "initargs", each) for each in self._initargs)
        if len(self._all) < min(self._unfinished, self._most or 1):
            arguments = self._anchor, self._initializer, *self._arguments
            interface = actors.interface_of(Initialized, "executor")
            actor = actors.start(
                client, "actor", "executor", self._request, interface, Initialized, arguments
            )
            self._all.append(ActorMethod(actor, "executor", "call", ""))
            when_settled(actor, self._wake)
        return call

    def _check(self) -> None:
        for method in self._all if self._broken is None else ():
            if (value := value_of(method._actor)) and value.error:
                try:
                    method._actor.result()
                except ClusterLostError:
                    raise
                except Exception as error:
                    self._broken = error
        if self._broken:
            raise BrokenProcessPool(f"A worker could not be initialized: {self._broken!r}") from self._broken

    def send(self, call: Call) -> Ref[Any] | None:
        self._check()
        busy = set(self._busy.values())
        for method in self._all:
            if method not in busy and value_of(method._actor):
                ref = call.submit(method._task_spec(call.client))
                self._busy[ref] = method
                return ref
        return None

    def release(self, ref: Ref[Any]) -> None:
        del self._busy[ref]
        self._unfinished -= 1

    def starting(self) -> list[Ref[Any]]:
        return [method._actor for method in self._all if value_of(method._actor) is None]

    def close(self) -> None:
        self._all, self._arguments = [], ()
