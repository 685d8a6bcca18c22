"""What a cell shows at its end, from the outcomes of all its copies: one value, or one error."""

from __future__ import annotations

import re
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

from nbcluster.cells.orders import Outcome
from nbcluster.jupyter.copies import Key, label
from nbcluster.protocol.amounts import listed
from nbcluster.values import exceptions

if TYPE_CHECKING:
    from nbcluster.jupyter.job import Job


def shown(outcomes: dict[Key, Outcome]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    if None in outcomes:
        return outcomes[None].shown
    texts = {key: each.shown[0].get("text/plain", "") for key, each in outcomes.items() if each.shown}
    lines = [f"[{label(key)}]{chr(10) if chr(10) in text else ' '}{text}" for key, text in texts.items()]
    return ({"text/plain": "\n".join(lines)}, {}) if lines else None


def error_of(
    job: Job,
    outcomes: dict[Key, Outcome],
    failures: dict[Key, BaseException],
    stopped: set[Key],
    by_user: bool,
    namespace: dict[str, Any],
) -> BaseException | None:
    """The error to raise. Where the copies failed, and any other errors, are printed."""
    errors = failures | {key: exceptions.unpack(each.error) for key, each in outcomes.items() if each.error}
    for key in stopped & errors.keys():
        if by_user and key in failures:
            errors[key] = KeyboardInterrupt(str(errors[key]))
        elif not by_user and (key in failures or isinstance(errors[key], KeyboardInterrupt | CancelledError)):
            del errors[key]
    if not errors:
        return None
    # A rank that was still running when another failed has probably failed because of that.
    ordered = sorted(errors, key=lambda key: (key in stopped, key or 0))
    alike: dict[str, list[Key]] = {}
    for key in ordered:
        alike.setdefault(f"{type(errors[key]).__name__}: {errors[key]}", []).append(key)
    error = errors[ordered[0]]
    lines = []
    for number, (text, keys) in enumerate(alike.items() if None not in errors else ()):
        where = listed(map(label, sorted(keys, key=lambda key: key or 0)), most=12)
        lines.append(f"The cell failed on {where}{f' too, with {text}' if number else ', as shown below.'}")
    if halted := [key for key in stopped - errors.keys() if not by_user]:
        lines.append(f"It was stopped on {listed(map(label, sorted(halted, key=lambda key: key or 0)))}.")
    # The second is what `pickle.load` says of a class that it cannot find.
    unknown = isinstance(error, NameError) or re.match(
        r"Can't get attribute '\w+' on <module '__main__'", str(error)
    )
    missing = next(iter(re.findall(r"'(\w+)'", str(error))), "") if unknown else ""
    if missing in namespace and missing not in job.source.reads.deleted:
        lines.append(
            f"The notebook has `{missing}`, but the cell's code does not name it. Add --in {missing}."
        )
    for line in lines:
        job.destination.write("stderr", f"nbcluster: {line}\n")
    return error
