"""Remote functions."""

import functools
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nbcluster.api import calls, lazy_map, session
from nbcluster.client.client import EXPLAIN_AFTER, Client
from nbcluster.client.frontend import Origin
from nbcluster.client.refs import Ref, cancel_all, client_of, value_of
from nbcluster.errors import SerializationError, with_results
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import parse_count, show_size
from nbcluster.protocol.request import parse_request
from nbcluster.values import pickling
from nbcluster.values.capture import Capture
from nbcluster.values.pickling import Pickled

R = TypeVar("R")
RETRIES = 2
_SLOW_CAPTURE = 0.1


@dataclass
class _Code:
    """What a function and all its `.options()` share."""

    constant: tuple[Capture, Pickled] | None = None
    calls: int = 0
    warned: bool = False


class RemoteFunction(Generic[R]):
    def __init__(
        self, function: Callable[..., R], options: dict[str, Any], code: _Code | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._request = parse_request(options, retries=RETRIES)
        self._name = self._request.name or calls.name_of(function)
        self._code = code or _Code()
        self._streams = calls.is_generator(function)
        self._defined: tuple[Origin, Ref[Any] | None, Pickled | None, Ref[Any]] | None = None

    def remote(self, /, *args: Any, **kwargs: Any) -> Ref[R]:
        """Start the function in the cluster, and return a Ref to its result at once.

        It sees its arguments and globals as they are now. A Ref given as an argument arrives as its value.
        For a generator function, the Ref is a `Stream` of its items.
        """
        client = session.client()
        constant = self._code.constant
        if constant is None or not constant[0].unchanged():
            constant = self._capture()
        pickled = constant[1] if constant else None
        origin, runtime_env, defined = client.frontend.origin(client.id), client.runtime_env(), self._defined
        if not (defined and defined[1] is runtime_env and defined[2] is pickled and defined[0] == origin):
            task_spec = calls.define(
                client, "task", self._name, self._request, origin, runtime_env, pickled, True,
                streams=self._streams,
            )  # fmt: skip
            defined = self._defined = (origin, runtime_env, pickled, task_spec)
        submit: Callable[..., Ref[Any]] = client.submit_stream if self._streams else client.submit
        if pickled:
            try:
                return submit(defined[3], self._name, *calls.arguments(self._name, args, kwargs), users=True)
            except SerializationError:
                calls.arguments(self._name, args, kwargs, self._function)  # Names the parameter.
                raise
        began = time.perf_counter()
        call, deps = calls.arguments(self._name, args, kwargs, self._function)
        ref = submit(defined[3], self._name, call, deps, users=True)
        if time.perf_counter() - began > _SLOW_CAPTURE and call.size > 1e6 and not self._code.warned:
            self._warn_if_slow()
        return ref

    def _capture(self) -> tuple[Capture, Pickled] | None:
        code, capture = self._code, Capture.of(self._function)
        code.constant = None
        if capture.constant:
            code.constant = capture, self._pickle()
        code.calls += bool(capture.generator)
        if code.calls > 1:
            self._warn_of_generator(capture, stacklevel=5)
        return code.constant

    def _pickle(self) -> Pickled:
        return pickling.dumps(self._function, f"The function {self._name}", self._name)

    def _warn(self, text: str, stacklevel: int) -> None:
        if not self._code.warned:
            self._code.warned = True
            warnings.warn(text, stacklevel=stacklevel)

    def _warn_of_generator(self, capture: Capture, stacklevel: int) -> None:
        if capture.generator:
            self._warn(
                f"{self._name} uses the random generator `{capture.generator}`. Each call gets its own "
                "copy, so all of them draw the same numbers. Give each call a seed instead.",
                stacklevel,
            )

    def _warn_if_slow(self) -> None:
        if (size := self._pickle().size) > 1e6:
            self._warn(
                f"Each call to {self._name} copies {show_size(size)} of globals. Store them once with "
                "ref = nbc.put(value), and pass the Ref as an argument.",
                stacklevel=4,
            )

    def options(self, **options: Any) -> "RemoteFunction[R]":
        """The same function with another request: `fit.options(gpu_ids=2).remote(data)`."""
        return RemoteFunction(self._function, merge_options(self._options, options), self._code)

    def map(
        self, *iterables: Iterable[Any], return_exceptions: bool = False, progress: bool = True
    ) -> list[R]:
        """Run the function on each item, and return the results in order.

            scores = fit.map([0.1, 0.01, 0.001])

        Every item is finished. Then the first error is raised, with all outcomes in its `.results`,
        unless `return_exceptions=True` puts errors in their places. Interrupting cancels what is left.
        """
        if not iterables:
            raise TypeError("map needs the items to work on, as in fit.map([1, 2, 3]).")
        client, capture = session.client(), Capture.of(self._function)
        submit = self._submitter(client, capture)
        refs: list[Ref[R]] = []
        try:
            for args in zip(*iterables, strict=False):
                refs.append(submit(args))
            if len(refs) > 1:
                self._warn_of_generator(capture, stacklevel=4)
            _wait_showing_progress(client, refs, self._name if progress and not client.in_worker else "")
        except BaseException:
            cancel_all(client, refs)
            raise
        results, errors = outcomes(refs)
        if errors and not return_exceptions:
            raise with_results(errors[0], results)
        return results

    def imap(
        self,
        *iterables: Iterable[Any],
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
    ) -> lazy_map.Results[R]:
        """Like `map`, but yield each result as it comes, and take items only as results are taken.

            for score in fit.imap(itertools.count(), ordered=False):
                ...

        At most `ahead` tasks are submitted and unread: by default four for each CPU, and at least 16. The
        first error is raised in its place. That, or leaving the loop, cancels the rest.
        """
        if not iterables:
            raise TypeError("imap needs the items to work on, as in fit.imap([1, 2, 3]).")
        client, capture = session.client(), Capture.of(self._function)
        if ahead is None:
            ahead = max(16, int(4 * client.ask(m.GetResources()).total.get("cpus", 0)))
        ahead = parse_count("ahead", ahead, least=1)
        self._warn_of_generator(capture, stacklevel=4)
        submit, items = self._submitter(client, capture), zip(*iterables, strict=False)
        return lazy_map.Results(lazy_map.results(client, submit, items, ahead, ordered, return_exceptions))

    def _submitter(self, client: Client, capture: Capture) -> Callable[[tuple[Any, ...]], Ref[R]]:
        """For many calls that all see the function's globals as they are now."""
        origin, runtime_env = client.frontend.origin(client.id), client.runtime_env()
        task_spec = calls.define(
            client, "task", self._name, self._request, origin, runtime_env, self._pickle(), capture.constant
        )
        return lambda args: client.submit(task_spec, self._name, *calls.arguments(self._name, args, {}))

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
    """A future has one result, so a generator gives no stream."""
    remote = (function if isinstance(function, RemoteFunction) else RemoteFunction(function, {})).options(
        **options
    )
    remote._streams = False
    return remote


def outcomes(refs: list[Ref[Any]]) -> tuple[list[Any], list[Exception]]:
    """Each settled Ref's value or error, and the errors alone."""
    results, errors = [], []
    for load in client_of(refs[0]).loaders(refs) if refs else ():
        try:
            results.append(load())
        except Exception as error:
            results.append(error)
            errors.append(error)
    return results, errors


def _wait_showing_progress(client: Client, refs: list[Ref[Any]], name: str) -> None:
    if len(done := client.wait(refs, len(refs), EXPLAIN_AFTER if name else None)) == len(refs):
        return
    from tqdm.auto import tqdm

    with (
        tqdm(desc=name, total=len(refs), initial=len(done), leave=False) as bar,
        client.frontend.waiting_line() as say,
    ):
        while left := [ref for ref in refs if value_of(ref) is None]:
            bar.update(len(refs) - len(left) - bar.n)
            if not client.wait(left, len(left), 0.3 + len(left) / 50_000):
                story = client.glance(left[0].id)
                say(client.frontend.tell(story) if story and story.stalled else "")
