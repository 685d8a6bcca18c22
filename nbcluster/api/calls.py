"""What tasks, actors and cells share on their way out: a task spec, and pickled arguments."""

import inspect
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from nbcluster.client import shipping
from nbcluster.client.client import Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, mark_read
from nbcluster.errors import ClusterError
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.values import pickling
from nbcluster.values.pickling import ATOMS, Pickled

_WORTH_STORING = 100_000
new_pickler: ContextVar[Callable[[], pickling.Pickler]] = ContextVar(
    "nbcluster_pickler", default=pickling.Pickler
)
"""For the arguments of calls. The joblib backend has its own."""


def define(
    client: Client,
    kind: m.Kind,
    name: str,
    request: Request,
    origin: Origin,
    runtime_env: Ref[Any] | None,
    function: Pickled | None = None,
    constant: bool = False,
    actor: Ref[Any] | None = None,
    method: str = "",
    streams: bool = False,
    num_returns: int = 1,
    takes_part: bool = False,
) -> Ref[Any]:
    if function and function.caveat:
        _warn_of_copy(name, function)
    # A copy, since packing adds the segment to its Refs, and the same pickle may serve again.
    copy = Pickled(function.data, function.buffers, list(function.refs)) if function else None
    value = shipping.pack(client, copy, is_code=True) if copy else None
    held = (*(value.refs if value else ()), *(ref.id for ref in (runtime_env, actor) if ref))
    if request.files:
        request = replace(request, files=client.choose_files(request.files))
    if client.installations:
        request = replace(request, installations=client.installations)
    folder = client.origin().root if request.detached else ""
    listing = client.digest_of_folder(request.files) if kind == "cell" else b""
    return client.define(
        lambda id: m.TaskSpec(
            id, kind, name, request, value, constant, actor.id if actor else "", method, *origin,
            runtime_env.id if runtime_env else "", held, folder, streams, num_returns, takes_part, listing,
        )
    )  # fmt: skip


def arguments(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], function: Any = None
) -> tuple[Pickled, tuple[str, ...]]:
    """`(function, args, kwargs, holes)` and the Refs to wait for. Each hole is a place for a Ref's value."""
    if function is None and not kwargs and ATOMS.issuperset(map(type, args)):
        return Pickled(pickle.dumps((None, args, None, None), 5)), ()
    inputs: dict[int | str, Ref[Any]] = {n: arg for n, arg in enumerate(args) if type(arg) is Ref}
    inputs |= {key: arg for key, arg in kwargs.items() if type(arg) is Ref}
    holes = {place: ref.id for place, ref in inputs.items()}
    if holes:
        args = [None if type(arg) is Ref else arg for arg in args]
        kwargs = {key: None if type(arg) is Ref else arg for key, arg in kwargs.items()}
    call = (function, args, kwargs, holes)
    if function is None and pickling.all_atoms(args) and pickling.all_atoms(kwargs.values()):
        pickled = Pickled(pickle.dumps(call, 5))
    else:
        pickler = new_pickler.get()()
        try:
            pickler.add(call)
        except ClusterError:
            raise
        except Exception as error:
            roots = {**_by_parameter(function, args), **kwargs, name: function}
            raise pickling.unpicklable(f"The call to {name}", roots, error) from None
        pickled = pickler.result()
        if pickled.caveat:
            _warn_of_copy(name, pickled)
    for ref in inputs.values():
        mark_read(ref)  # Its error becomes this call's.
    pickled.refs += inputs.values()
    return pickled, tuple(dict.fromkeys(holes.values()))


def shared(client: Client, name: str, value: Any) -> Any:
    """An argument of many calls: a Ref to it if it is large, so that it travels once."""
    pickled = pickling.dumps(value, f"The argument {name}", name)
    if pickled.size < _WORTH_STORING:
        return value
    if pickled.caveat:
        _warn_of_copy("Each call", pickled)
    return client.put(pickled, name)


def warn(text: str) -> None:
    """At the user's line, however deep in nbcluster this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("nbcluster."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def _warn_of_copy(name: str, pickled: Pickled) -> None:
    warn(f"{name} gets {pickled.caveat}")


def _by_parameter(function: Any, args: Sequence[Any]) -> dict[str, Any]:
    code = getattr(function, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return {names[n] if n < len(names) else f"args[{n}]": arg for n, arg in enumerate(args)}


def name_of(function: Any) -> str:
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))[:200]


def is_generator(function: Any) -> bool:
    """Whether calling it is sure to give one, plain or async. A decorator's wrapper may give anything."""
    return any(
        inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )
