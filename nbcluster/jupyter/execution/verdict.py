"""What a cell shows at its end, from the outcomes of all its copies: one value, or one error."""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import CancelledError
from typing import Any

from nbcluster.cells.analysis.reads import Reads
from nbcluster.cells.messages import Outcome
from nbcluster.jupyter.execution.layouts import Key, label
from nbcluster.protocol.amounts import listed
from nbcluster.values import exceptions

Errors = dict[Key, BaseException]
_UNKNOWN_CLASS = re.compile(r"Can't get attribute '(\w+)' on <module '__main__'")
"""What `pickle.load` says. Its error has no field for the name."""


def shown(outcomes: dict[Key, Outcome]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    if None in outcomes:
        return outcomes[None].shown
    lines = []
    for key, outcome in outcomes.items():
        if outcome.shown:
            text = outcome.shown[0].get("text/plain", "")
            lines.append(f"[{label(key)}]\n{text}" if "\n" in text else f"[{label(key)}] {text}")
    return ({"text/plain": "\n".join(lines)}, {}) if lines else None


def error_of(
    outcomes: dict[Key, Outcome], failures: Errors, stopped: set[Key], by_user: bool
) -> tuple[BaseException | None, list[str]]:
    """The error to raise, and lines that say where the copies failed and with what other errors."""
    if not by_user and len(stopped) == len(outcomes) + len(failures):
        stopped = set()
    errors = _errors(outcomes, failures, stopped, by_user)
    if not errors:
        return None, []
    # A rank that was still running when another failed has probably failed because of that.
    ordered = {key: errors[key] for key in sorted(errors, key=lambda key: (key in stopped, key or 0))}
    is_only_stopped = by_user and all(isinstance(each, KeyboardInterrupt) for each in errors.values())
    lines = [] if None in errors or is_only_stopped else _where_they_failed(ordered)
    if not by_user and (halted := stopped - errors.keys()):
        lines.append(f"It was stopped on {_listed(halted)}.")
    return next(iter(ordered.values())), lines


def _errors(outcomes: dict[Key, Outcome], failures: Errors, stopped: set[Key], by_user: bool) -> Errors:
    """Without those that only come of stopping a rank for another's failure."""
    errors = failures | {key: exceptions.unpack(each.error) for key, each in outcomes.items() if each.error}
    for key in stopped & errors.keys():
        if by_user and key in failures:
            errors[key] = KeyboardInterrupt(str(errors[key]))
        elif not by_user and (key in failures or isinstance(errors[key], KeyboardInterrupt | CancelledError)):
            del errors[key]
    return errors


def _where_they_failed(errors: Errors) -> list[str]:
    alike: dict[str, list[Key]] = {}
    for key, error in errors.items():
        alike.setdefault(f"{type(error).__name__}: {error}", []).append(key)
    (_, first), *others = alike.items()
    lines = [f"The cell failed on {_listed(first)}, as shown below."]
    return lines + [f"The cell failed on {_listed(keys)} too, with {text}" for text, keys in others]


def _listed(keys: Iterable[Key]) -> str:
    return listed(map(label, sorted(keys, key=lambda key: key or 0)), most=12)


def unnamed_variable(error: BaseException | None, names: Collection[str], found: Reads) -> list[str]:
    """A hint, if the error is about one of the notebook's `names` that was not sent."""
    if isinstance(error, NameError):
        match = re.search(r"'(\w+)'", str(error))  # Its `name` is not pickled.
    else:
        match = _UNKNOWN_CLASS.match(str(error)) if isinstance(error, AttributeError) else None
    if not match or match[1] not in names or match[1] in found.deleted:
        return []
    return [f"The notebook has `{match[1]}`, but the cell's code does not name it. Add --in {match[1]}."]


def overwritten(outcomes: dict[Key, Outcome]) -> list[str]:
    """A warning if copies that share a folder wrote the same file. From several mirrors, all are kept."""
    writers: dict[tuple[str, str], list[Key]] = {}
    for key, outcome in outcomes.items():
        for path in outcome.written:
            writers.setdefault((outcome.node * outcome.is_in_a_mirror, path), []).append(key)
    shared = {path: keys for (_, path), keys in writers.items() if len(keys) > 1}
    if not shared:
        return []
    paths, copies = listed(f"`{path}`" for path in shared), _listed(next(iter(shared.values())))
    return [
        f"{paths} was written by each of {copies}, so only the last one's is left. Write it from one copy, "
        "or put nbc.context().rank or a GPU's id in its name."
    ]
