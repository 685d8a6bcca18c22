"""One job that a pool has asked its engine for, and the nodes that have come of it."""

from enum import Enum, auto

from nbcluster.launch.engine import Report
from nbcluster.protocol.states import checked_transition


class JobState(Enum):
    PENDING = auto()
    """The engine has accepted it, and none of its nodes has joined."""
    RUNNING = auto()
    """At least one of its nodes has joined, though that node may have left since."""
    ENDED = auto()
    """The engine says that it is over. The head may not have noticed yet."""
    STOPPED = auto()
    """The pool has told the engine to end it, and has forgotten it."""


JOB_TRANSITIONS: dict[JobState, set[JobState]] = {
    JobState.PENDING: {JobState.RUNNING, JobState.ENDED, JobState.STOPPED},
    JobState.RUNNING: {JobState.ENDED, JobState.STOPPED},
    JobState.ENDED: {JobState.STOPPED},
    JobState.STOPPED: set(),
}


class PoolJob:
    def __init__(self, job_id: str, nodes: int, on_demand: bool, now: float) -> None:
        self.id = job_id
        self.on_demand = on_demand
        """It was asked for because work waited, not because the user gave a number."""
        self.status = ""
        """How it stands, in words for the user."""
        self.is_revoked = False
        """The engine has said that its machine is being taken away."""
        self.coming = nodes
        """Nodes that have yet to join."""
        self.expected = 0
        """Nodes that have joined and have not been told to drain."""
        self.present = 0
        """Nodes that the head has, and that are not draining. If fewer than `expected`, one was lost."""
        self.node_names: set[str] = set()
        self.submitted_at = now
        self.last_joined_at = 0.0
        self.last_seen_at = 0.0
        """When the head last had any of its nodes."""
        self._state = JobState.PENDING

    @property
    def state(self) -> JobState:
        return self._state

    @property
    def lacks_a_node(self) -> bool:
        return bool(self.coming) or self.present < self.expected

    def _change_state(self, state: JobState) -> None:
        self._state = checked_transition(JOB_TRANSITIONS, self._state, state)

    def take_report(self, report: Report) -> None:
        """A job that has ended stays so, even if the engine's next report is that it cannot tell."""
        if self._state is JobState.ENDED and not report.ended:
            return
        self.status = report.text
        self.is_revoked |= report.is_revoked
        if report.ended and self._state is not JobState.ENDED:
            self._change_state(JobState.ENDED)

    def node_joined(self, name: str, now: float) -> None:
        if self._state is JobState.PENDING:
            self._change_state(JobState.RUNNING)
        self.node_names.add(name)
        self.coming = max(0, self.coming - 1)
        self.expected += 1
        self.present += 1
        self.last_joined_at = self.last_seen_at = now

    def node_released(self) -> None:
        self.expected = max(0, self.expected - 1)

    def count_nodes(self, present: int) -> None:
        """Take the head's count of its nodes."""
        if present < min(self.present, self.expected):
            self.take_report(Report("a node was lost, and its job is being checked"))
        self.present = present

    def stop(self) -> None:
        self._change_state(JobState.STOPPED)
