"""A lease as its node sees it: resources that the head has granted, and the tasks sent to run on them."""

from enum import Enum, auto

from nbcluster.node.worker_handle import StopReason, WorkerHandle, WorkerKey
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_duration
from nbcluster.protocol.states import checked_transition

INTERRUPT_GRACE = 5.0
"""Seconds that an interrupted task has to stop by itself."""
_TOO_SLOW = StopReason(
    m.CANCELLED, f"was killed, as it did not stop within {INTERRUPT_GRACE:g} s of being interrupted."
)


class LeaseState(Enum):
    WAITING = auto()
    """It has no worker yet, as another process must first leave its GPU or make room, or its own is busy."""
    ACTIVE = auto()
    LENDING = auto()
    """Its worker is blocked on other work, which may use its cores meanwhile."""
    CLOSED = auto()


LEASE_TRANSITIONS: dict[LeaseState, set[LeaseState]] = {
    LeaseState.WAITING: {LeaseState.ACTIVE, LeaseState.CLOSED},
    LeaseState.ACTIVE: {LeaseState.LENDING, LeaseState.CLOSED},
    LeaseState.LENDING: {LeaseState.ACTIVE, LeaseState.CLOSED},
    LeaseState.CLOSED: set(),
}


class NodeLease:
    def __init__(self, message: m.Open, key: WorkerKey, allocation: bytes) -> None:
        self.id = message.lease
        self.request = message.request
        self.actor = message.actor
        self.reason = message.reason
        self.pinned_cores = message.cores
        """Empty if its work reserved no CPU, and so runs on the node's shared cores."""
        self.gpus = message.gpus
        """Those that it was granted."""
        self.key = key
        self.worker: WorkerHandle | None = None
        self.tasks: dict[str, None] = {}
        """The unfinished tasks, in the order in which they came."""
        self.inherited: set[str] = set()
        """Those that an earlier head sent. Later ones are held back, where an interrupt can reach them."""
        self._state = LeaseState.WAITING
        self._allocation = allocation
        self._backlog: list[tuple[str, bytes]] = []
        """The tasks that its worker has not been given, each with its encoded assignment."""
        self._started_at: dict[str, float] = {}
        """Only tasks with a time limit report their start."""
        self._interrupted_at: dict[str, float] = {}
        self._cell = ""
        """The latest cell with a time limit."""
        self._overrun: StopReason | None = None
        """Set once that cell has been aborted for passing it."""
        self._packing: set[str] = set()
        """The tasks whose user code has ended. They have no deadline."""

    @property
    def state(self) -> LeaseState:
        return self._state

    def _change_state(self, state: LeaseState) -> None:
        self._state = checked_transition(LEASE_TRANSITIONS, self._state, state)

    def activate(self, worker: WorkerHandle) -> None:
        self._change_state(LeaseState.ACTIVE)
        self.worker, worker.tasks = worker, self.tasks
        self._assign_backlog()

    def _assign_backlog(self) -> None:
        if self.worker and not self.inherited:
            for task, assignment in self._backlog:
                self.worker.assign(task, assignment)
            self._backlog.clear()

    def rename(self, lease: str) -> None:
        self.id = lease
        if self.worker:
            self.worker.lease = lease

    def withdraw(self, task: str) -> bool:
        """Remove a task, if its worker has not been given it."""
        if task not in dict(self._backlog):
            return False
        self._backlog = [each for each in self._backlog if each[0] != task]
        del self.tasks[task]
        return True

    def set_lending(self, lending: bool) -> None:
        """A worker with several waiting threads reports that it is blocked once for each."""
        state = LeaseState.LENDING if lending else LeaseState.ACTIVE
        if state is not self._state:
            self._change_state(state)

    def close(self) -> None:
        self._change_state(LeaseState.CLOSED)

    def add_task(self, run: m.Run, task_spec: bytes) -> None:
        self.tasks[run.id] = None
        assignment = m.encode(m.Assignment(run, task_spec, self._allocation))
        if self.worker and not self.inherited:
            self.worker.assign(run.id, assignment)
        else:
            self._backlog.append((run.id, assignment))

    def take_back(self) -> list[str]:
        """Remove and return the tasks that have not started."""
        if self.worker:
            unstarted = self.worker.take_back()
        else:
            unstarted = [task for task, _ in self._backlog]
            self._backlog.clear()
        for task in unstarted:
            del self.tasks[task]
        return unstarted

    def task_started(self, message: m.Started, now: float) -> None:
        self._started_at[message.id] = now
        if message.is_cell:
            self._cell, self._overrun = message.id, None

    def task_interrupted(self, task: str, now: float) -> None:
        """Interrupting a task again gives it no more time."""
        if task not in self._packing:
            self._interrupted_at.setdefault(task, now)

    def code_finished(self, task: str) -> None:
        self._packing.add(task)
        self._started_at.pop(task, None)
        self._interrupted_at.pop(task, None)

    def task_finished(self, task: str) -> None:
        self.code_finished(task)
        self._packing.remove(task)
        self.tasks.pop(task, None)
        if self.inherited:
            self.inherited.discard(task)
            self._assign_backlog()

    def enforce_deadlines(self, now: float) -> None:
        """An interrupt's grace replaces the time limit."""
        worker, limit = self.worker, self.request.time_limit
        if worker is None:
            return
        for task, at in self._interrupted_at.items():
            if now >= at + INTERRUPT_GRACE:
                worker.kill(self._overrun if self._overrun and task == self._cell else _TOO_SLOW)
        for task, at in self._started_at.items():
            if now >= at + limit and task not in self._interrupted_at:
                used, allowed = show_duration(now - at), show_duration(limit)
                text = f"ran for {used}, past its time limit of {allowed}, and was stopped."
                if task == self._cell:
                    self._overrun = StopReason("TimeLimitError", text)
                    self.task_interrupted(task, now)
                    worker.send(m.Interrupt(self.id, task, "abort", text))
                else:
                    worker.kill(StopReason("TimeLimitError", text))
