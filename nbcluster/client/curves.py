"""The numbers that runs have reported, within bounds."""

import math
import threading
from collections import Counter
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

Point = tuple[int, float, float, float]
"""Which of its run's reports it is from, the step, the time and the value."""
MOST_POINTS = 2000
MOST_IN_ALL = 250_000
_COST_OF_A_RUN = 50
"""In points."""


class Batch(NamedTuple):
    """What a run has reported since its last."""

    key: str
    name: str
    points: dict[str, list[Point]]


class Curve:
    """Past `MOST_POINTS` it keeps every second one, then every fourth, and so on, along with the last, the
    lowest, the highest and the first that is not finite."""

    def __init__(self) -> None:
        self._even: list[Point] = []
        self._count, self._stride = 0, 1
        self._notable: dict[str, Point] = {}

    def add(self, point: Point) -> None:
        if not self._count % self._stride:
            if len(self._even) == MOST_POINTS:
                del self._even[1::2]
                self._stride *= 2
            self._even.append(point)
        self._count += 1
        notable, value = self._notable, point[3]
        notable["last"] = point
        if not math.isfinite(value):
            notable.setdefault("broken", point)
            return
        if value < notable.setdefault("lowest", point)[3]:
            notable["lowest"] = point
        if value > notable.setdefault("highest", point)[3]:
            notable["highest"] = point

    def __len__(self) -> int:
        return len(self._even)

    @property
    def last_value(self) -> float:
        return self._notable["last"][3]

    def points(self) -> list[Point]:
        return sorted({point[0]: point for point in (*self._even, *self._notable.values())}.values())


@dataclass(eq=False)
class Run:
    name: str
    number: int
    """Its place among all that this process has heard of."""
    place: object
    """Where it is shown."""
    curves: dict[str, Curve] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return _COST_OF_A_RUN + sum(map(len, self.curves.values()))


class Runs:
    """When they hold too much, those that have not reported for longest are forgotten."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held while the runs are read."""
        self.version = self.forgotten = 0
        self._by_key: dict[str, Run] = {}
        self._names: Counter[str] = Counter()
        self._size = 0

    def add(self, batch: Batch, place: object = None) -> None:
        with self.lock:
            if run := self._by_key.pop(batch.key, None):
                self._size -= run.size
            else:
                run = Run(self._unique(batch.name), len(self._by_key) + self.forgotten, place)
            for metric, points in batch.points.items():
                curve = run.curves.setdefault(metric, Curve())
                for point in points:
                    curve.add(point)
            self._by_key[batch.key] = run
            self._size += run.size
            while self._size > MOST_IN_ALL and len(self._by_key) > 1:
                self._size -= self._by_key.pop(next(iter(self._by_key))).size
                self.forgotten += 1
            self.version += 1

    def _unique(self, name: str) -> str:
        if len(self._names) > MOST_IN_ALL // _COST_OF_A_RUN:
            in_use = {run.name.rsplit(" #", 1)[0] for run in self._by_key.values()}
            self._names = Counter({each: self._names[each] for each in in_use})
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} #{self._names[name]}"

    def oldest_first(self) -> list[Run]:
        with self.lock:
            return sorted(self._by_key.values(), key=lambda run: run.number)

    def rows(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        with self.lock:
            for run in self.oldest_first():
                reports: dict[int, dict[str, Any]] = {}
                for metric, curve in run.curves.items():
                    for number, step, time, value in curve.points():
                        row = reports.setdefault(number, {"run": run.name, "step": step, "time": time})
                        row[metric] = value
                found += (row for _, row in sorted(reports.items(), key=itemgetter(0)))
        return found


runs = Runs()
