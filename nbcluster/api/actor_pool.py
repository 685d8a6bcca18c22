"""`nbc.ActorPool`."""

import inspect
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from itertools import islice
from time import monotonic
from typing import Any

from msgspec.structs import replace

from nbcluster.api import actors, calls, each_node, eager_map, lazy_map, session
from nbcluster.api.actors import ActorClass, ActorHandle, ActorMethod
from nbcluster.api.balancing import Balancer
from nbcluster.api.decorator import remote
from nbcluster.api.signatures import ArgumentCheck, parameters_of_method
from nbcluster.client.client import EXPLAIN_AFTER, Client
from nbcluster.client.refs import Ref, client_of
from nbcluster.errors import ActorDiedError, UnschedulableError
from nbcluster.protocol.amounts import a_kind, parse_count, plural
from nbcluster.protocol.request import parse_choice

_AHEAD_FOR_EACH = 64


class ActorPool:
    """Actors of one class that share a list of items, as for batch inference.

        pool = nbc.ActorPool(Model, each="gpu", args=["bert-base"])     # or nbc.ActorPool(Model, 4, cpus=2)
        labels = pool.map(texts, batch_size=32)

    `args` and `kwargs` go to the constructor, and other keywords are each actor's options. An item whose
    actor dies is given to another, `retries=` times (once by default). The actors end with `close()`, with
    the `with` block, or when the pool is dropped.
    """

    def __init__(
        self,
        cls: Any,
        size: int | None = None,
        *,
        each: str | None = None,
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        made: Any = remote(cls, **options) if isinstance(cls, type | ActorClass) else None
        if type(made) is not ActorClass:
            raise TypeError(f"ActorPool takes a class, not {a_kind(cls)}. For a function, use its own .map.")
        if (size is None) == (each is None):
            raise TypeError('ActorPool needs either a size, as in ActorPool(Model, 4), or each="gpu".')
        if isinstance(args, str | Mapping) or not isinstance(args, Iterable):
            raise TypeError(f"args takes a list of the constructor's arguments, not {a_kind(args)}.")
        request = actors.request_of(made)
        if request.name:
            raise ValueError("The actors of a pool have no name. Leave name= out.")
        self._class: type = made._class
        self._retries = 1 if made._options.get("retries") is None else request.retries
        self._concurrency = request.concurrency or 1
        client, label, request = session.client(), self._class.__name__, replace(request, retries=0)
        if each is None:
            requests = [request] * parse_count("size", size, least=1)
        else:
            each = parse_choice("each", each, ("gpu", "node"))
            requests = list(each_node.places(client, request, each).values())
        if not requests:
            raise UnschedulableError(f"each={each!r} matches nothing. nbc.nodes() shows what there is.")
        shared = tuple(calls.shared(client, f"args[{n}]", arg) for n, arg in enumerate(args))
        named = {key: calls.shared(client, key, value) for key, value in (kwargs or {}).items()}
        actors.check_constructor(self._class, shared, named)
        interface = actors.interface_of(self._class, label)
        self._handles = [
            ActorHandle(
                actors.start(client, "actor", label, it, interface, self._class, shared, named), interface
            )
            for it in requests
        ]

    @property
    def actors(self) -> list[ActorHandle]:
        """Their handles, to call each by itself."""
        return list(self._handles)

    def map(
        self,
        /,
        *iterables: Iterable[Any],
        method: str = "__call__",
        batch_size: int | None = None,
        return_exceptions: bool = False,
        progress: bool = True,
        fail_fast: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Call the method on each item, and return the results in order. Other keywords go to each call.

        With `batch_size`, the method takes a list of up to that many items, and returns a result for each.
        Errors and interrupts are as in a remote function's `map`.
        """
        client, name, began = self._client(), self._class.__name__, monotonic()
        balancer = self._balancer(iterables, method, batch_size, kwargs, ahead=None)
        lengths = [len(each) for each in iterables if isinstance(each, Sized)]
        total = min(lengths) if len(lengths) == len(iterables) else None
        done: dict[int, list[Any]] = {}
        errors: dict[int, Exception] = {}
        count, bar = 0, None

        def in_order() -> list[Any]:
            found: list[Any] = []
            done.update((number, results) for number, results, _ in balancer.finished.values())
            for number, size in enumerate(balancer.sizes):
                found += done.get(number) or [CancelledError() for _ in range(size)]
            return found + [CancelledError() for _ in range((total or 0) - len(found))]

        try:
            with ExitStack() as stack:
                for number, results, error in stack.enter_context(closing(balancer.run(ordered=False))):
                    done[number], count = results, count + len(results)
                    if error is not None:
                        errors[number] = error
                        if fail_fast:
                            break
                    if bar is not None:
                        bar.update(len(results))
                    elif progress and not client.in_worker and monotonic() > began + EXPLAIN_AFTER:
                        bar = stack.enter_context(eager_map.progress_bar(name, total, count))
            if errors and not return_exceptions:
                raise errors[min(errors)]
        except BaseException as error:
            eager_map.keep_results(client, name, error, in_order)
            raise
        return in_order()

    def imap(
        self,
        /,
        *iterables: Iterable[Any],
        method: str = "__call__",
        batch_size: int | None = None,
        ordered: bool = True,
        ahead: int | None = None,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> lazy_map.Results[Any]:
        """Like `map`, but yield each result as it comes, and take items only as results are taken.

        At most `ahead` calls are made and unread: by default 64 for each actor. The first error is raised in
        its place. That, or leaving the loop, cancels the rest.
        """
        ahead = _AHEAD_FOR_EACH * len(self) if ahead is None else parse_count("ahead", ahead, least=1)
        balancer = self._balancer(iterables, method, batch_size, kwargs, ahead)

        def each_result() -> Generator[Any, None, None]:
            with closing(balancer.run(ordered)) as outcomes:
                for _, results, error in outcomes:
                    if error is not None and not return_exceptions:
                        raise error
                    yield from results

        return lazy_map.Results(each_result())

    def _client(self) -> Client:
        if not self._handles or (client := client_of(self._handles[0]._actor)).ended:
            raise ActorDiedError("This pool has been closed, or its cluster has ended. Make a new one.")
        return client

    def _balancer(
        self,
        iterables: Sequence[Any],
        method: str,
        batch_size: Any,
        kwargs: dict[str, Any],
        ahead: int | None,
    ) -> Balancer:
        client, label = self._client(), self._class.__name__
        if not iterables or inspect.isroutine(iterables[0]):
            raise TypeError(
                'A pool takes items, and the name of a method: pool.map(items, method="predict").'
            )
        if not isinstance(method, str) or method not in dir(self._class):
            known = ", ".join(dir(self._handles[0])) or "none"
            raise ValueError(f"{label} has no method {method!r}. Name one with method=. It has: {known}.")
        if any(hasattr(each, "columns") for each in iterables):
            raise TypeError("A table gives its columns' names as items. Pass one column, or a list of rows.")
        ArgumentCheck(f"{label}.{method}", parameters_of_method(self._class, method))(iterables, kwargs)
        source: Iterator[Sequence[Any]] = zip(*iterables, strict=False)
        if is_batched := batch_size is not None:
            source = _in_batches(source, parse_count("batch_size", batch_size, least=1))
        kwargs = {key: calls.shared(client, key, value) for key, value in kwargs.items()}
        methods = [ActorMethod(handle._actor, label, method, "") for handle in self._handles]
        return Balancer(
            client, methods, source, kwargs, is_batched, ahead, self._concurrency, self._retries, self._drop
        )

    def _drop(self, actor: Ref[Any]) -> None:
        self._handles = [handle for handle in self._handles if handle._actor != actor]

    def close(self) -> None:
        """End the actors now."""
        while self._handles:
            actors.end(self._handles.pop()._actor, "was closed with its pool.")

    def __enter__(self) -> "ActorPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return len(self._handles)

    def __repr__(self) -> str:
        return f"<pool of {plural(len(self), f'{self._class.__name__} actor')}>"


def _in_batches(singles: Iterator[Sequence[Any]], size: int) -> Iterator[list[list[Any]]]:
    """A list for each argument."""
    while batch := list(islice(singles, size)):
        yield list(map(list, zip(*batch, strict=True)))
