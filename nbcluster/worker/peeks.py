"""Evaluating an expression among a cell's or a workspace's variables, on a thread beside its code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nbcluster.client import refs
from nbcluster.errors import SerializationError
from nbcluster.protocol import steering
from nbcluster.values import pickling
from nbcluster.values.pickling import Pickled
from nbcluster.worker.channel import WorkerClient

_TRIES = 20
_MOST_HELD = 4
"""A notebook that is interrupted never says that it has taken one."""
_RACES = ("changed size during iteration", "mutated during iteration", "keys changed during iteration")

Namespace = dict[str, Any]


class Peeks:
    def __init__(self, client: WorkerClient, resident: Callable[[], Namespace | None]) -> None:
        """`resident` gives the variables of a workspace or a kept worker."""
        self._client, self._resident = client, resident
        self._running: dict[str, Namespace] = {}
        self._held: dict[str, refs.Ref[Any]] = {}
        client.slow_steering[steering.Peek] = self._peek
        client.steering[steering.Peeked] = self._let_go

    @contextmanager
    def into(self, cell: str, namespace: Namespace) -> Iterator[None]:
        self._running = {cell: namespace}
        try:
            yield
        finally:
            self._running = {}

    def _peek(self, query: steering.Peek) -> str | None:
        from nbcluster.values import exceptions

        namespace = self._running.get(query.cell) if query.cell else self._resident()
        if namespace is None:
            return None
        try:
            pickled = self._copy(query, namespace)
        except BaseException as error:
            pickled = pickling.dumps((None, exceptions.pack(error)))
        ref = self._client.put(pickled, "a peek")
        if query.cell and query.cell not in self._running:
            return None  # Its variables may have been cleared under the expression.
        self._held = {each.id: each for each in [*self._held.values(), ref][-_MOST_HELD:]}
        return ref.id

    def _copy(self, query: steering.Peek, namespace: Namespace) -> Pickled:
        """The cell goes on meanwhile, so a dict may grow while it is being read."""
        from nbcluster.cells import pickler

        stored = refs.restore(query.extras, "the notebook's variables")
        self._client.wait([stored], 1, None, lend=False)
        extras, code, tries = stored.result(), compile(query.expression, "<peek>", "eval"), 1
        while True:
            names = namespace.copy()
            names |= {ours: names[theirs] for ours, theirs in query.aliases.items() if theirs in names}
            names |= pickler.load(extras, names, (), 1)[0]
            try:
                value = pickling.dumps(eval(code, names), "What you peek at", query.expression)
                return pickling.dumps((pickling.Sealed(value), None))
            except (RuntimeError, SerializationError) as error:
                if tries == _TRIES or not any(words in str(error) for words in _RACES):
                    raise
            tries += 1

    def _let_go(self, query: steering.Peeked) -> None:
        self._held.pop(query.id, None)
