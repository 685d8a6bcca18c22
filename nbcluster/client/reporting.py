"""The reporting side of `nbc.report`: numbers are gathered here, and sent on a few times a second."""

import itertools
import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from nbcluster.client.curves import Batch, Curve

KIND = "reports"
"""The kind of output whose text is a batch."""
_DELAY = 0.25
_MOST_RUNS = 1000
_MOST_METRICS = 100
_LONGEST_WORD = 12


class Source(NamedTuple):
    """What is reporting: a cell, a task or an actor."""

    key: str
    name: str
    tag: str


Send = Callable[[str, Batch], None]
"""Takes the tag of the work that has reported."""


def label(name: str, arguments: Sequence[Any]) -> str:
    """Such as `fit(0.1)`: the numbers and short words among the arguments tell a sweep's runs apart."""
    items: list[tuple[str, Any]] = []
    for each in arguments:
        pairs = itertools.islice(each.items(), 10) if type(each) is dict else None
        items += [(f"{key}=", value) for key, value in pairs] if pairs else [("", each)]
    shown = [
        f"{key}{value:.4g}" if isinstance(value, float) else f"{key}{value}"
        for key, value in items
        if isinstance(value, float)
        or (isinstance(value, Integral) and abs(int(value)) < 10**12)
        or (isinstance(value, str) and len(value) <= _LONGEST_WORD)
    ]
    return f"{name}({', '.join(shown)[:100]})" if shown else name


def encode(batch: Batch) -> str:
    return json.dumps(batch, separators=(",", ":"))


def decode(text: str) -> Batch:
    key, name, points = json.loads(text)
    return Batch(key, name, {metric: list(map(tuple, each)) for metric, each in points.items()})


class _Run:
    def __init__(self, key: str, name: str) -> None:
        self.key, self.name = key, name
        self.reports = 0
        self.last_steps: dict[str, float] = {}


class Reporter:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._runs: dict[tuple[str, str | None], _Run] = {}
        self._numbers = itertools.count()
        self.unsent: dict[tuple[Send, str, _Run], dict[str, Curve]] = {}
        self._is_due = False

    def name(self, source: Source, name: str) -> None:
        """The run of reports that name none."""
        with self._lock:
            self._begin(source, None, name)

    def _begin(self, source: Source, run: str | None, name: str) -> _Run:
        self._runs.pop((source.key, run), None)
        if len(self._runs) >= _MOST_RUNS:
            del self._runs[next(iter(self._runs))]
        begun = self._runs[source.key, run] = _Run(f"{source.key} {next(self._numbers)}", name)
        return begun

    def add(
        self, send: Send, source: Source, name: str | None, step: float | None, values: dict[str, float]
    ) -> None:
        """A step that goes back begins another run."""
        with self._lock:
            run = self._runs.get((source.key, name)) or self._begin(source, name, name or source.name)
            steps = [run.last_steps[metric] for metric in values if metric in run.last_steps]
            if step is None:
                step = max(steps, default=-1) + 1
            elif steps and step < max(steps):
                run = self._begin(source, name, run.name)
            if len(run.last_steps) + len(values) - len(steps) > _MOST_METRICS:
                raise ValueError(
                    f"A run can report {_MOST_METRICS} different names, and {run.name} has more. "
                    "Put what varies into step= or run=."
                )
            curves = self.unsent.get((send, source.tag, run))
            if curves is None:
                curves = self.unsent[send, source.tag, run] = defaultdict(Curve)
            run.reports += 1
            now = time.time()
            for metric, value in values.items():
                run.last_steps[metric] = step
                curves[metric].add((run.reports, step, now, value))
            if not self._is_due:
                timer = threading.Timer(_DELAY, self._time_is_up)
                timer.name, timer.daemon = "nbcluster-reports", True
                timer.start()
                self._is_due = True

    def _time_is_up(self) -> None:
        with self._lock:
            self._is_due = False
            self.flush()

    def flush(self) -> None:
        with self._lock:
            while self.unsent:
                (send, tag, run), curves = next(iter(self.unsent.items()))
                send(tag, Batch(run.key, run.name, {metric: it.points() for metric, it in curves.items()}))
                del self.unsent[send, tag, run]


reporter = Reporter()
