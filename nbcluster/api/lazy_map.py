"""`imap`: tasks that are submitted as their results are taken."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from nbcluster.client.client import Client
from nbcluster.client.refs import Ref, value_of

T = TypeVar("T")


class Results(Iterator[T]):
    """A generator that has raised would go on to look complete. This says that it is not."""

    def __init__(self, generator: Generator[T, None, None]) -> None:
        self._generator, self._ended_by = generator, ""

    def __next__(self) -> T:
        if self._ended_by:
            raise RuntimeError(
                f"A {self._ended_by} has ended this imap and cancelled its other tasks. Call it again."
            )
        try:
            return next(self._generator)
        except StopIteration:
            raise
        except BaseException as error:
            self._ended_by = type(error).__name__
            raise

    def close(self) -> None:
        """Cancel the tasks whose results have not been taken."""
        self._generator.close()


def results(
    client: Client,
    submit: Callable[[tuple[Any, ...]], Ref[Any]],
    cancel: Callable[[], None],
    items: Iterator[tuple[Any, ...]],
    ahead: int,
    ordered: bool,
    return_exceptions: bool,
) -> Generator[Any, None, None]:
    """An error of `items` itself comes after the results of the items before it."""
    pending: dict[Ref[Any], None] = {}

    def take() -> Any:
        ref = next(iter(pending)) if ordered else client.wait(list(pending), 1, None)[0]
        del pending[ref]
        try:
            return ref.result()
        except BaseException as error:
            if return_exceptions and isinstance(error, Exception):
                return error
            pending[ref] = None  # An interrupt cancels it with the rest.
            raise

    def has_result() -> bool:
        return any(map(value_of, [next(iter(pending))] if ordered else pending))

    failure = None
    try:
        while True:
            try:
                pending[submit(next(items))] = None
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            # The next item may be long in coming, so what is ready goes first.
            while len(pending) >= ahead or (pending and has_result()):
                yield take()
        while pending:
            yield take()
    finally:
        cancel()
    if failure:
        raise failure
