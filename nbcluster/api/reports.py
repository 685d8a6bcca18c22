"""`nbc.report` and `nbc.metrics`."""

import math
from collections.abc import Mapping
from typing import Any

from nbcluster.api import session
from nbcluster.client import curves
from nbcluster.client.reporting import reporter
from nbcluster.errors import ClusterError
from nbcluster.protocol.amounts import a_kind


def _number(name: str, value: Any) -> float:
    """A tensor's `item` makes no fuss about gradients."""
    try:
        number = value.item() if hasattr(value, "item") else value
        if isinstance(number, int):
            return int(number)
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"report takes one number for {name}=, not {a_kind(value)}.")


def report(
    mapping: Mapping[str, Any] | None = None,
    /,
    *,
    step: float | None = None,
    run: object = None,
    **values: Any,
) -> None:
    """Add a point to this run's curves, which its cell and the panel draw as they grow.

        nbc.report(step=i, loss=loss, accuracy=0.9)
        nbc.report({"valid/loss": 0.3}, step=i)

    A run is a cell, a task or an actor, here or in the cluster, and `run=` names one. Without `step`, it
    counts from 0. A step that goes back begins another run. `nbc.metrics()` gives the numbers.
    """
    if isinstance(mapping, Mapping):
        values = {str(name): value for name, value in mapping.items()} | values
        step, run = values.pop("step", step), values.pop("run", run)
    if not values or "time" in values or not (mapping is None or isinstance(mapping, Mapping)):
        raise TypeError("report takes numbers by any name but `time`, as in nbc.report(step=i, loss=0.5).")
    for name, value in values.items():
        if type(value) is not float:
            values[name] = float(_number(name, value))
    if step is not None and type(step) is not int and not math.isfinite(step := _number("step", step)):
        raise ValueError(f"report needs a finite step, not {step}.")
    frontend = session.active.client.frontend if session.active else session.frontend
    reporter.add(frontend.take_reports, frontend.reporter(), None if run is None else str(run), step, values)


def metrics() -> list[dict[str, Any]]:
    """A row for each `nbc.report`, with its `run`, `step`, `time` and numbers.

        pandas.DataFrame(nbc.metrics()).groupby("run").loss.min()

    A curve of more than 2,000 points is thinned, but keeps its first, last, lowest and highest.
    """
    if session.active and session.active.client.in_worker:
        raise ClusterError("Reports go to the notebook. Call nbc.metrics() there, in a local cell.")
    reporter.flush()
    if count := curves.runs.forgotten:
        session.frontend.notice(f"The {count:,} oldest runs have been forgotten, to make room.")
    return curves.runs.rows()
