"""Putting together what `--profile` shows, from the notebook's clock and the workers' measurements."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from nbcluster.cells.messages import Outcome, Result, changes_name, is_variable
from nbcluster.jupyter.execution import layouts
from nbcluster.jupyter.execution.layouts import Key
from nbcluster.jupyter.execution.planning import Plan
from nbcluster.jupyter.output import profile_view
from nbcluster.jupyter.output.destination import Destination
from nbcluster.jupyter.output.profile_view import Report, Variable


class Stopwatch:
    """The time that the notebook itself spends on a cell."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._began = self._ended = time.perf_counter()

    @property
    def total(self) -> float:
        """From the cell's start to the end of the last step that was timed."""
        return self._ended - self._began

    @contextmanager
    def timing(self, step: Literal["sending", "returning"]) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._ended = time.perf_counter()
            self.seconds[step] += self._ended - began


def show_later(
    stopwatch: Stopwatch,
    plans: dict[Key, Plan],
    outcomes: dict[Key, Outcome],
    destination: Destination,
    name_of_cell: Callable[[str], str],
) -> Callable[[], None]:
    """The function returned shows the profile, with the time of whatever has been fetched by then."""
    profiles = {key: each.profile for key, each in outcomes.items() if each.profile}
    slowest = max(profiles, key=lambda key: profiles[key].seconds, default=None)
    variables = []
    if profiles:
        plan, outcome = plans[slowest], outcomes[slowest]
        variables = [*_inputs(plan, profiles[slowest].payload_sizes), *_results(plan, outcome)]
    copies = {layouts.label(key): each for key, each in profiles.items()}
    lost = [layouts.label(key) for key in plans if key not in profiles]

    def show() -> None:
        sending, returning = stopwatch.seconds["sending"], stopwatch.seconds["returning"]
        # No two machines' clocks are compared: waiting is what the measured steps leave of the whole.
        rest = stopwatch.total - sending - returning
        steps = {"sending": sending, "waiting and running": rest, "returning": returning}
        if profiles:
            own = profiles[slowest]
            steps = {"sending": sending, "waiting": max(0.0, rest - own.seconds), "loading": own.loading}
            steps |= {"running": own.running, "returning": own.packing + returning}
        report = Report(steps, variables, copies, layouts.label(slowest), lost, name_of_cell)
        data = {"text/plain": profile_view.as_text(report), "text/html": profile_view.as_html(report)}
        destination.show("display_data", {"data": data, "metadata": {}})

    return show


def _inputs(plan: Plan, sizes: list[int]) -> Iterator[Variable]:
    """A workspace's own variables and unchanged copies have no payload, and cost nothing."""
    for given in plan.request.inputs:
        names = list(filter(is_variable, given.names))
        if names and given.payload is not None:
            sent = plan.inputs.get(given.key)
            how = "sent" if sent and not sent.bundle.same_as else "already in the cluster"
            yield Variable(_shown(names), sizes[given.payload], how)


def _results(plan: Plan, outcome: Outcome) -> Iterator[Variable]:
    changes = {changes_name(given.key): given.names for given in plan.request.inputs}
    for result in outcome.results:
        names = [name for key in result.about for name in changes.get(key, [key]) if is_variable(name)]
        if names and not result.unpicklable:
            yield Variable(_shown(names), result.size, _fate(result), is_at_least=result.is_larger)


def _fate(result: Result) -> str:
    if result.payload is None:
        return "kept in its workspace"
    return "left in the cluster" if result.stays else "returned"


def _shown(names: list[str]) -> list[str]:
    return [f"Out[{name[1:]}]" if name[:1] == "_" and name[1:].isdecimal() else name for name in names]
