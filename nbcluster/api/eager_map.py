"""`map`: waiting for all its tasks, and keeping what has finished if it fails or is interrupted."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from typing import Any

from nbcluster.api import notebook_cells
from nbcluster.client import loading
from nbcluster.client.client import EXPLAIN_AFTER, Client
from nbcluster.client.refs import Ref, client_of, value_of
from nbcluster.errors import ClusterError, with_results
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import plural
from nbcluster.values import exceptions

_PROGRESS = "_nbcluster_progress"
"""The attribute by which the interrupt that has ended a map says how far that had got."""
_partial: Callable[[], list[Any]] | None = None


def partial_results() -> list[Any]:
    """The outcomes, in order, of the last `map` that was interrupted or raised an error.

        scores = fit.map(rates)     # interrupted
        nbc.partial_results()       # [0.91, 0.88, CancelledError(), ...]

    An item that failed has its error, and one that did not finish a `CancelledError`.
    """
    notebook_cells.wait_for_stopping()
    if _partial is None:
        raise ClusterError("No map has been interrupted or has failed in this process.")
    return _partial()


def forget() -> None:
    """A worker's task has ended."""
    global _partial
    _partial = None


def _without_frames(outcome: Any) -> Any:
    if type(outcome) is CancelledError:  # There may be very many.
        return CancelledError(*outcome.args)
    return exceptions.copy_without_variables(outcome) if isinstance(outcome, BaseException) else outcome


def adopt(error: BaseException) -> str:
    """Keep the results that an error has brought from a map. Returns what to tell the user, if anything."""
    global _partial
    if _PROGRESS not in vars(error):
        return ""
    results = vars(error).pop("results")  # The error may be among them, and its copy must not have them all.
    try:
        _partial = list(map(_without_frames, results)).copy
    finally:
        with_results(error, results)
    progress = vars(error)[_PROGRESS]
    return f"{progress} nbc.partial_results() has their results." if progress else ""


def keep_results(client: Client, name: str, error: BaseException, load: Callable[[], list[Any]]) -> None:
    """For the error that ends a map. A second interrupt leaves them to be loaded later."""
    global _partial
    _partial = load
    with suppress(TimeoutError, ClusterError):
        client.ask(m.Ping(), 1)  # What the head knows to have finished arrives first.
    results = load()
    errors = [each for each in results if isinstance(each, BaseException)]
    for each in errors:
        if each.__context__ is error:  # Else pickling each would go through all the others.
            object.__setattr__(each, "__context__", None)
    progress = f"{name} was interrupted with {plural(len(results) - len(errors), 'item')} done."
    vars(with_results(error, results))[_PROGRESS] = progress * isinstance(error, KeyboardInterrupt)
    if (text := adopt(error)) and not client.in_worker:
        client.frontend.notice(text)


def outcomes(refs: list[Ref[Any]]) -> tuple[list[Any], list[Exception]]:
    """Each settled Ref's value or error, and the errors alone."""
    results, errors = [], []
    for load in loading.loaders(client_of(refs[0]), refs) if refs else ():
        try:
            results.append(load())
        except Exception as error:
            results.append(error)
            errors.append(error)
    return results, errors


def _outcomes_so_far(refs: list[Ref[Any]]) -> list[Any]:
    settled = [ref for ref in refs if value_of(ref)]
    known = dict(zip(settled, outcomes(settled)[0], strict=True))
    return [known[ref] if ref in known else CancelledError() for ref in refs]


def results(
    client: Client,
    name: str,
    submit: Callable[[tuple[Any, ...]], Ref[Any]],
    cancel: Callable[[], None],
    items: Iterator[tuple[Any, ...]],
    return_exceptions: bool,
    progress: bool,
    fail_fast: bool,
) -> list[Any]:
    refs: list[Ref[Any]] = []
    loaded: list[Any] = []
    try:
        for args in items:
            refs.append(submit(args))
        if failed := _wait(client, refs, name if progress and not client.in_worker else "", fail_fast):
            cancel()
            loaded = _outcomes_so_far(refs)
            errors = [loaded[refs.index(failed)]]
        else:
            loaded, errors = outcomes(refs)
        if errors and not return_exceptions:
            raise errors[0]
    except BaseException as error:
        cancel()
        keep_results(client, name, error, lambda: loaded or _outcomes_so_far(refs))
        raise
    return loaded


def _wait(client: Client, refs: list[Ref[Any]], name: str, fail_fast: bool) -> Ref[Any] | None:
    """With a name, it shows progress. With `fail_fast`, it returns the first that it sees fail."""
    left, patience = refs, EXPLAIN_AFTER if name else None
    bar: Any = None
    with ExitStack() as stack:
        while True:
            values = [(ref, value_of(ref)) for ref in left]
            if fail_fast and (failed := [ref for ref, value in values if value and value.error]):
                return failed[0]
            if not (unfinished := [ref for ref, value in values if value is None]):
                return None
            if name and left is not refs and not bar:
                bar = stack.enter_context(progress_bar(name, len(refs), len(refs) - len(unfinished)))
                say = stack.enter_context(client.frontend.waiting_line())
            if bar:
                bar.update(len(refs) - len(unfinished) - bar.n)
                story = client.glance(unfinished[0].id) if len(unfinished) == len(left) else None
                say(client.frontend.tell(story) if story and story.stalled else "")
                patience = 0.3 + len(unfinished) / 50_000
            left = unfinished
            client.wait(left, len(left), patience, stop_at_error=fail_fast)


def progress_bar(name: str, total: int | None, done: int) -> Any:
    from tqdm.auto import tqdm

    return tqdm(desc=name, total=total, initial=done, leave=False)
