"""Remote functions."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from nbcluster.api import calls, eager_map, lazy_map, returns, session
from nbcluster.api.signatures import ArgumentCheck, parameters_of
from nbcluster.client.client import Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref
from nbcluster.errors import SerializationError
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import parse_count, show_size
from nbcluster.protocol.request import parse_request
from nbcluster.values import pickling
from nbcluster.values.capture import Capture
from nbcluster.values.pickling import Pickled

R = TypeVar("R")
RETRIES = 2
_SLOW_CAPTURE = 0.1
_STORED_A_SECOND = 1e9
"""Bytes, roughly."""


@dataclass
class _Code:
    """What a function and all its `.options()` share."""

    name: str
    function: Callable[..., Any]
    constant: tuple[Capture, Pickled] | None = None
    calls: int = 0
    warned: bool = False

    @functools.cached_property
    def check(self) -> ArgumentCheck:
        """Reading a signature is slow, and an executor's calls are never checked."""
        return ArgumentCheck(self.name, parameters_of(self.function))


class RemoteFunction(Generic[R]):
    def __init__(
        self, function: Callable[..., R], options: dict[str, Any], code: _Code | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._streams = calls.is_generator(function)
        self._num_returns = returns.parse(options.get("num_returns"), self._streams)
        self._request = parse_request(without(options, "num_returns"), retries=RETRIES)
        self._name = self._request.name or calls.name_of(function)
        self._code = code or _Code(self._name, function)
        self._defined: tuple[Origin, Ref[Any] | None, Pickled | None, Ref[Any]] | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> Ref[R]:
        """Start the function in the cluster, and return a Ref to its result at once.

        It sees its arguments and globals as they are now. A Ref given as an argument arrives as its value.
        For a generator function, the Ref is a `Stream` of its items. `num_returns=` gives a list of Refs.
        """
        client = session.client()
        task_spec, call, deps = self._prepare(client, args, kwargs)
        self._code.check(args, kwargs)
        submit: Callable[..., Ref[Any]] = client.submit_stream if self._streams else client.submit
        ref = submit(task_spec, self._name, call, deps, users=True)
        return ref if self._num_returns == 1 else cast(Any, returns.parts_of(ref, self._num_returns))

    def _prepare(
        self, client: Client, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Ref[Any], Pickled, tuple[str, ...]]:
        """A call's task spec, arguments and inputs."""
        constant = self._code.constant
        if constant is None or not constant[0].unchanged():
            constant = self._capture()
        pickled = constant[1] if constant else None
        origin, runtime_env, defined = client.frontend.origin(client.id), client.runtime_env(), self._defined
        if not (defined and defined[1] is runtime_env and defined[2] is pickled and defined[0] == origin):
            task_spec = calls.define(
                client, "task", self._name, self._request, origin, runtime_env, pickled, True,
                streams=self._streams, num_returns=self._num_returns,
            )  # fmt: skip
            defined = self._defined = (origin, runtime_env, pickled, task_spec)
        if pickled:
            try:
                return defined[3], *calls.arguments(self._name, args, kwargs)
            except SerializationError:
                calls.arguments(self._name, args, kwargs, self._function)  # Names the parameter.
                raise
        began = time.perf_counter()
        call, deps = calls.arguments(self._name, args, kwargs, self._function)
        seconds = time.perf_counter() - began + call.size / _STORED_A_SECOND
        if seconds > _SLOW_CAPTURE and call.size > 1e6 and not self._code.warned:
            self._warn_if_slow()
        return defined[3], call, deps

    def _capture(self) -> tuple[Capture, Pickled] | None:
        code, capture = self._code, Capture.of(self._function)
        code.constant = None
        if capture.constant:
            code.constant = capture, self._pickle()
        code.calls += bool(capture.generator)
        if code.calls > 1:
            self._warn_of_generator(capture)
        return code.constant

    def _pickle(self) -> Pickled:
        return pickling.dumps(self._function, f"The function {self._name}", self._name)

    def _warn(self, text: str) -> None:
        if not self._code.warned:
            self._code.warned = True
            calls.warn(text)

    def _warn_of_generator(self, capture: Capture) -> None:
        if capture.generator:
            self._warn(
                f"{self._name} uses the random generator `{capture.generator}`. Each call gets its own "
                "copy, so all of them draw the same numbers. Give each call a seed instead."
            )

    def _warn_if_slow(self) -> None:
        if (size := self._pickle().size) > 1e6:
            self._warn(
                f"Each call to {self._name} copies {show_size(size)} of globals. Store them once with "
                "ref = nbc.put(value), and pass the Ref as an argument."
            )

    def options(self, **options: Any) -> "RemoteFunction[R]":
        """The same function with another request: `fit.options(gpu_ids=2).remote(data)`."""
        return RemoteFunction(self._function, merge_options(self._options, options), self._code)

    def map(
        self,
        /,
        *iterables: Iterable[Any],
        return_exceptions: bool = False,
        progress: bool = True,
        fail_fast: bool = False,
        **kwargs: Any,
    ) -> list[R]:
        """Run the function on each item, and return the results in order. Other keywords go to each call.

            scores = fit.map([0.1, 0.01, 0.001], epochs=3)

        Every item is finished, unless `fail_fast=True` cancels the rest at the first error. Then that error
        is raised, unless `return_exceptions=True` puts errors in their places. Interrupting cancels what is
        left. After an error or an interrupt, `nbc.partial_results()` has every item's outcome.
        """
        if not iterables:
            raise TypeError("map needs the items to work on, as in fit.map([1, 2, 3]).")
        client = session.client()
        (submit, cancel), items = self._submitter(client, kwargs), zip(*iterables, strict=False)
        return eager_map.results(
            client, self._name, submit, cancel, items, return_exceptions, progress, fail_fast
        )

    def imap(
        self,
        /,
        *iterables: Iterable[Any],
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> lazy_map.Results[R]:
        """Like `map`, but yield each result as it comes, and take items only as results are taken.

            for score in fit.imap(itertools.count(), ordered=False):
                ...

        At most `ahead` tasks are submitted and unread: by default four for each CPU, and at least 16. The
        first error is raised in its place. That, or leaving the loop, cancels the rest.
        """
        if not iterables:
            raise TypeError("imap needs the items to work on, as in fit.imap([1, 2, 3]).")
        client = session.client()
        if ahead is None:
            ahead = max(16, int(4 * client.ask(m.GetResources()).total.get("cpus", 0)))
        ahead = parse_count("ahead", ahead, least=1)
        (submit, cancel), items = self._submitter(client, kwargs), zip(*iterables, strict=False)
        return lazy_map.Results(
            lazy_map.results(client, submit, cancel, items, ahead, ordered, return_exceptions)
        )

    def _submitter(
        self, client: Client, kwargs: dict[str, Any]
    ) -> tuple[Callable[[tuple[Any, ...]], Ref[R]], Callable[[], None]]:
        """For many calls that all see the function's globals as they are now.

        The second function cancels them, even one whose Ref an interrupt has kept from its caller.
        """
        capture, name, calls_made = Capture.of(self._function), self._name, itertools.count()
        origin, runtime_env = client.frontend.origin(client.id), client.runtime_env()
        task_spec = calls.define(
            client, "task", name, self._request, origin, runtime_env, self._pickle(), capture.constant
        )
        kwargs = {key: calls.shared(client, key, value) for key, value in kwargs.items()}

        def submit(args: tuple[Any, ...]) -> Ref[R]:
            if (earlier := next(calls_made)) == 0:
                self._code.check(args, kwargs)
            elif earlier == 1:
                self._warn_of_generator(capture)
            return client.submit(task_spec, name, *calls.arguments(name, args, kwargs))

        return submit, lambda: client.send(m.Cancel(task_spec.id))

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        name = calls.name_of(self._function)
        raise TypeError(
            f"{name} is a remote function. Use {name}.remote(...), or {name}.__wrapped__(...) to run it here."
        )

    def _captured(self) -> Any:
        return (self._function, self._options.get("group"))

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (RemoteFunction,), (self._function, self._options)

    def __setstate__(self, state: tuple[Callable[..., R], dict[str, Any]]) -> None:
        RemoteFunction.__init__(self, *state)

    def __repr__(self) -> str:
        return f"<remote function {self._name}>"


def without(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def merge_options(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Naming GPUs replaces an earlier count of whole ones, and asking for none drops all earlier asking."""
    merged = {**old, **new}
    if "gpu_ids" in new and "gpus" not in new and not 0 < float(old.get("gpus") or 0) < 1:
        merged.pop("gpus", None)
    if str(new.get("gpus")) in ("0", "0.0"):
        for option in {"gpu_ids", "gpu_memory"} - new.keys():
            merged.pop(option, None)
    return merged


def for_futures(function: Callable[..., R], options: dict[str, Any]) -> RemoteFunction[R]:
    """A future has one result, so a generator gives no stream, and `num_returns` no list."""
    remote = (function if isinstance(function, RemoteFunction) else RemoteFunction(function, {})).options(
        **options
    )
    remote._streams, remote._num_returns = False, 1
    return remote
