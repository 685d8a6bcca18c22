"""Actors: objects that live in a worker, and the handles that reach them."""

import difflib
import functools
import inspect
import json
import time
from typing import Any, Generic, TypeVar

from nbcluster.api import calls, session
from nbcluster.api.functions import merge_options
from nbcluster.client import refs
from nbcluster.client.client import Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import ActorDiedError, UnschedulableError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import a_kind, parse_text
from nbcluster.protocol.request import ACTOR_OPTIONS, Request, parse_request
from nbcluster.values.introspection import class_attribute

T = TypeVar("T")
_NOT_FORWARDED = ("__reduce__", "__reduce_ex__", "__deepcopy__")
"""Pickling and copying ask an actor class itself for these, and not its type."""


class ActorMethod:
    """It does not refer to its handle: a cycle would keep the actor alive until the next collection."""

    def __init__(self, actor: Ref[Any], label: str, method: str, doc: str, streams: bool = False) -> None:
        self._actor, self._method, self._streams = actor, method, streams
        self._name = f"{label}.{method}"
        self._defined: tuple[Origin, Ref[Any]] | None = None
        self.__doc__ = doc

    def remote(self, /, *args: Any, **kwargs: Any) -> Ref[Any]:
        """Queue a call on the actor, and return a Ref to its result, or a generator's `Stream`, at once."""
        client, defined = client_of(self._actor), self._defined
        if client.ended:
            raise ActorDiedError(f"{self._name} cannot be called: its cluster has been shut down or lost.")
        origin = client.frontend.origin(client.id)
        if defined is None or defined[0] != origin:
            task_spec = calls.define(
                client, "call", self._name, Request(), origin, None, actor=self._actor, method=self._method,
                streams=self._streams,
            )  # fmt: skip
            defined = self._defined = origin, task_spec
        submit = client.submit_stream if self._streams else client.submit
        return submit(defined[1], self._name, *calls.arguments(self._name, args, kwargs), users=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self._name} runs in an actor. Use .{self._method}.remote(...).")

    def __reduce__(self) -> tuple[Any, ...]:
        label = self._name.rpartition(".")[0]
        return ActorMethod, (self._actor, label, self._method, self.__doc__, self._streams)

    def __repr__(self) -> str:
        return f"<actor method {self._name}>"


class ActorHandle:
    """A way to call an actor: `handle.method.remote(...)`. It can be passed to other work.

    An unnamed actor ends when its last handle is dropped, once its calls are done.
    """

    def __init__(self, actor: Ref[Any], interface: str) -> None:
        self._actor = actor
        self._interface = interface
        described = json.loads(interface)
        self._label: str = described["label"]
        self._methods: dict[str, str] = described["methods"]
        self._generators: list[str] = described.get("generators", [])

    def __getattr__(self, name: str) -> ActorMethod:
        # IPython probes for many underscore names to find out how to display an object.
        if name.startswith("_"):
            raise AttributeError(f"A handle cannot call {name!r}: its name begins with an underscore.")
        if name not in self._methods:
            close = difflib.get_close_matches(name, self._methods, n=1)
            hint = (
                f"Did you mean {close[0]!r}?"
                if close
                else f"Its methods are: {', '.join(self._methods) or 'none'}."
            )
            raise AttributeError(f"Actor {self._label} has no method {name!r}. {hint}")
        streams = name in self._generators
        method = vars(self)[name] = ActorMethod(self._actor, self._label, name, self._methods[name], streams)
        return method

    def __dir__(self) -> list[str]:
        return list(self._methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorHandle, (self._actor, self._interface)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorHandle) and other._actor == self._actor

    def __hash__(self) -> int:
        return hash(self._actor)

    def __repr__(self) -> str:
        return f"<actor {self._label}>"


def _describe_methods(cls: type) -> dict[str, str]:
    methods = {}
    for name in dir(cls):
        member = getattr(cls, name, None)
        if not name.startswith("_") and callable(member) and not isinstance(member, type):
            try:
                signature = str(inspect.signature(member)).replace("(self, ", "(").replace("(self)", "()")
            except (TypeError, ValueError):
                signature = "(...)"
            methods[name] = f"{name}{signature}\n\n{inspect.getdoc(member) or ''}".strip()[:1000]
    return methods


class ActorClass(Generic[T]):
    def __init__(self, cls: type[T], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, cls, updated=())
        self._class = cls
        self._options = options
        # A name may come later, through `.options()`.
        parse_request({"name": "?", **options}, ACTOR_OPTIONS)

    def remote(self, /, *args: Any, **kwargs: Any) -> ActorHandle:
        """Start an actor, and return its handle at once. A failed constructor fails its calls."""
        asynchronous = any(
            inspect.iscoroutinefunction(getattr(self._class, name, None)) for name in dir(self._class)
        )
        client, request = (
            session.client(),
            parse_request(self._options, ACTOR_OPTIONS, asynchronous=asynchronous),
        )
        label = request.name or self._class.__name__
        methods = _describe_methods(self._class)
        generators = [name for name in methods if calls.is_generator(getattr(self._class, name))]
        interface = json.dumps({"label": label, "methods": methods, "generators": generators})
        actor = start(client, "actor", label, request, interface, self._class, args, kwargs)
        if request.name:
            # The head has decided who gets the name, even if two processes asked at once.
            try:
                holder = find(client, "actor", request.name)
            except ValueError:
                return ActorHandle(actor, interface)  # It has died already; its calls will say why.
            if holder[0] != actor:
                if (value := value_of(actor)) and value.error == "UnschedulableError":
                    raise UnschedulableError(f"{value.note} The actor that has this name lives on.")
                if request.if_exists == "reuse":
                    return ActorHandle(*holder)
                if request.if_exists != "replace":
                    raise ValueError(
                        f"An actor called {label!r} exists already. Use nbc.get_actor({label!r}), "
                        "or pass if_exists='reuse' or if_exists='replace'."
                    )
        return ActorHandle(actor, interface)

    def options(self, **options: Any) -> "ActorClass[T]":
        """The same class with another request: `Trainer.options(name="rank_0", gpu_ids=0).remote()`."""
        return ActorClass(self._class, merge_options(self._options, options))

    def __call__(self, *args: Any, **kwargs: Any) -> T:
        name = self._class.__name__
        raise TypeError(
            f"{name} is an actor class. Use {name}.remote(...), or {name}.__wrapped__(...) for a local one."
        )

    def __getattribute__(self, name: str) -> Any:
        """A subclass calls its special methods by this name, as in `Counter.__init__(self)`."""
        if name.startswith("__") and name not in _NOT_FORWARDED:
            cls = object.__getattribute__(self, "__dict__").get("_class")
            if cls is not None and inspect.isroutine(class_attribute(cls, name)):
                return getattr(cls, name)
        return object.__getattribute__(self, name)

    def __getattr__(self, name: str) -> Any:
        """Its methods know the class by this name too, as in `Counter.limit`."""
        if name.startswith("__") or name == "_class":
            raise AttributeError(name)
        return getattr(self._class, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or name in ("_class", "_options"):
            vars(self)[name] = value
        else:
            setattr(self._class, name, value)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._class)

    def __subclasscheck__(self, subclass: Any) -> bool:
        return issubclass(subclass._class if isinstance(subclass, ActorClass) else subclass, self._class)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self._class,)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClass, (self._class, self._options)

    def __repr__(self) -> str:
        return f"<actor class {self._class.__name__}>"


def start(
    client: Client,
    kind: m.Kind,
    label: str,
    request: Request,
    interface: str,
    cls: type,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Ref[Any]:
    call = calls.arguments(label, args, kwargs or {}, cls)
    origin = client.frontend.origin(client.id)
    return client.submit(
        calls.define(client, kind, label, request, origin, client.runtime_env(), method=interface),
        label,
        *call,
    )


def find(client: Client, kind: m.Kind, name: str) -> tuple[Ref[Any], str]:
    try:
        found = client.ask(m.FindWorkspace(name) if kind == "workspace" else m.FindActor(name))
    except LookupError as error:
        raise ValueError(str(error)) from None
    return refs.restore(found.id, name), found.interface


def get_actor(name: str) -> ActorHandle:
    """A handle to the actor that was started with `name=`. Raises ValueError if there is none.

    nbc.get_actor("rank_0").step.remote(batch)
    """
    return ActorHandle(*find(session.client(), "actor", parse_text("name", name)))


def kill(actor: ActorHandle) -> None:
    """End an actor now, with no restart. Its unfinished and later calls raise `ActorDiedError`."""
    if not isinstance(actor, ActorHandle):
        hint = "nbc.kill(nbc.get_actor(name))" if isinstance(actor, str) else "ref.cancel() for a task"
        raise TypeError(f"kill takes an actor's handle, not {a_kind(actor)}. Use {hint}.")
    end(actor._actor, "was ended by nbc.kill().")


def end(thing: Ref[Any], reason: str) -> None:
    """End an actor or a group, and wait until its resources are free."""
    client = client_of(thing)
    if not client.ended:
        client.send(m.End(thing.id, reason))
        deadline = time.monotonic() + 10  # A frozen node cannot hold the caller for longer.
        while client.ask(m.HoldsResources(thing.id)) and time.monotonic() < deadline:
            time.sleep(0.002)
