"""What a worker measures of a cell that has `--profile`."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Place(NamedTuple):
    """A function, or one of the cell's statements."""

    name: str
    file: str = ""
    """Empty for compiled code, and for time that belongs to no code."""
    line: int = 0
    is_statement: bool = False
    is_library: bool = False


@dataclass
class Call:
    """The time spent in one place, as reached by one chain of calls. It includes that of its callees."""

    seconds: float = 0.0
    callees: dict[Place, "Call"] = field(default_factory=dict)

    def add(self, other: "Call", weight: float) -> None:
        self.seconds += other.seconds * weight
        for place, callee in list(other.callees.items()):  # Another thread may still be adding to it.
            self.callees.setdefault(place, Call()).add(callee, weight)

    def drop_shorter_than(self, seconds: float) -> None:
        """Their time still counts as their callers'."""
        self.callees = {place: each for place, each in self.callees.items() if each.seconds >= seconds}
        for each in self.callees.values():
            each.drop_shorter_than(seconds)


@dataclass
class Peaks:
    """In bytes. None stands for what could not be measured, or was not used."""

    memory: int = 0
    tensors: int | None = None
    """What torch had allocated on the work's GPUs."""
    gpu_memory: int | None = None
    """All that the process held on GPUs, as the driver tells it."""


@dataclass
class Profile:
    loading: float = 0.0
    running: float = 0.0
    packing: float = 0.0
    overhead: float = 0.0
    """The seconds that starting the profiler took, which belong to no step."""
    cpu_seconds: float = 0.0
    """Of all the process's threads, while the code ran."""
    calls: Call = field(default_factory=Call)
    peaks: Peaks = field(default_factory=Peaks)
    payload_sizes: list[int] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.overhead + self.loading + self.running + self.packing
