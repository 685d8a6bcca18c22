"""Actors: objects that live in a worker, and the handles that reach them."""

import difflib
import functools
import inspect
import json
import time
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, cast

from nbcluster.api import calls, returns, session
from nbcluster.api.functions import merge_options
from nbcluster.api.signatures import ArgumentCheck, Parameters, parameters_of_method
from nbcluster.client import refs
from nbcluster.client.client import Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import ActorDiedError, UnschedulableError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import a_kind, parse_count, parse_text
from nbcluster.protocol.request import ACTOR_OPTIONS, Parser, Request, parse_options, parse_request
from nbcluster.values.introspection import class_attribute

T = TypeVar("T")
_NOT_FORWARDED = ("__reduce__", "__reduce_ex__", "__deepcopy__")
"""Pickling and copying ask an actor class itself for these, and not its type."""
_CALL_OPTIONS: dict[str, Parser] = {
    "name": parse_text,
    "num_returns": lambda option, value: value,
    "retries": parse_count,
}


class ActorMethod:
    """It does not refer to its handle: a cycle would keep the actor alive until the next collection."""

    def __init__(
        self,
        actor: Ref[Any],
        label: str,
        method: str,
        doc: str,
        streams: bool = False,
        parameters: Parameters = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._actor, self._label, self._method, self._streams = actor, label, method, streams
        self._options = options or {}
        parsed = parse_options(self._options, _CALL_OPTIONS)
        self._name: str = parsed.get("name", f"{label}.{method}")
        self._request = Request(call_retries=parsed.get("retries"))
        self._num_returns = returns.parse(parsed.get("num_returns"), streams)
        self._check = ArgumentCheck(f"{label}.{method}", parameters)
        self._defined: tuple[Origin, Ref[Any]] | None = None
        self.__doc__ = doc

    def remote(self, /, *args: Any, **kwargs: Any) -> Ref[Any]:
        """Queue a call on the actor, and return a Ref to its result, or a generator's `Stream`, at once."""
        client = client_of(self._actor)
        if client.ended:
            raise ActorDiedError(f"{self._name} cannot be called: its cluster has been shut down or lost.")
        self._check(args, kwargs)
        submit = client.submit_stream if self._streams else client.submit
        call, deps = calls.arguments(self._name, args, kwargs)
        ref = submit(self._task_spec(client), self._name, call, deps, users=True)
        return ref if self._num_returns == 1 else cast(Any, returns.parts_of(ref, self._num_returns))

    def _task_spec(self, client: Client) -> Ref[Any]:
        origin, defined = client.frontend.origin(client.id), self._defined
        if defined is None or defined[0] != origin:
            task_spec = calls.define(
                client, "call", self._name, self._request, origin, None, actor=self._actor,
                method=self._method, streams=self._streams, num_returns=self._num_returns,
            )  # fmt: skip
            defined = self._defined = origin, task_spec
        return defined[1]

    def options(self, **options: Any) -> "ActorMethod":
        """The same method with a `name`, `num_returns` or `retries` of its own."""
        return ActorMethod(*self._definition(), {**self._options, **options})

    def _definition(self) -> tuple[Ref[Any], str, str, str, bool, Parameters]:
        """The constructor's arguments, but for the options."""
        doc = self.__doc__ or ""
        return self._actor, self._label, self._method, doc, self._streams, self._check.parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self._name} runs in an actor. Use .{self._method}.remote(...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMethod, (*self._definition(), self._options)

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
        self._parameters: dict[str, Parameters] = described.get("parameters", {})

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
        described = self._methods[name], name in self._generators, self._parameters.get(name)
        method = vars(self)[name] = ActorMethod(self._actor, self._label, name, *described)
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
        client, request = session.client(), request_of(self)
        label = request.name or self._class.__name__
        interface = interface_of(self._class, label)
        check_constructor(self._class, args, kwargs)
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


def request_of(actors: ActorClass[Any]) -> Request:
    cls = actors._class
    asynchronous = any(inspect.iscoroutinefunction(getattr(cls, name, None)) for name in dir(cls))
    return parse_request(actors._options, ACTOR_OPTIONS, asynchronous=asynchronous)


def interface_of(cls: type, label: str) -> str:
    """What a handle must know."""
    methods = _describe_methods(cls)
    generators = [name for name in methods if calls.is_generator(getattr(cls, name))]
    parameters = {name: parameters_of_method(cls, name) for name in methods}
    return json.dumps(
        {"label": label, "methods": methods, "generators": generators, "parameters": parameters}
    )


def check_constructor(cls: type, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    ArgumentCheck(cls.__name__, parameters_of_method(cls, "__init__"))(args, kwargs)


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
