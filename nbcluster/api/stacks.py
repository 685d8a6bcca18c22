"""`nbc.stack`: finding the workers that run something, and asking their nodes where they are."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nbcluster.api import session, state
from nbcluster.api.stack_report import Sighting, Stacks
from nbcluster.client.client import Client
from nbcluster.protocol import messages as m
from nbcluster.protocol import peers as p
from nbcluster.protocol.ids import maker_of
from nbcluster.protocol.stacks import WorkerStacks
from nbcluster.protocol.states import ActorState, GroupState, Status
from nbcluster.protocol.views import ActorInfo, TaskInfo, WorkView

_NODE_PATIENCE = 10.0
_MOST_EXPLAINED = 3


@dataclass
class _Target:
    """A worker, and the work in it that was asked about."""

    label: str
    tasks: list[str] = field(default_factory=list)
    """Empty for an actor, which is looked at whatever it runs."""
    may_be_a_strangers: bool = False
    """Only its node knows whether it is the child of one of our tasks."""
    is_idle: bool = False


class _Search:
    """Collects the workers for any number of subjects, from one set of listings."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.targets: dict[tuple[str, int], _Target] = {}
        self._running = [each for each in client.ask(m.ListTasks()) if each.state == Status.RUNNING]
        self._actors = [each for each in client.ask(m.ListActors()) if each.state != ActorState.DEAD]

    @cached_property
    def _groups(self) -> list[tuple[str, str]]:
        return [(it.id, it.name) for it in self._client.ask(m.ListGroups()) if it.state == GroupState.READY]

    @cached_property
    def _panel_rows(self) -> dict[str, WorkView]:
        return {row.id: row for row in self._client.ask(m.GetSnapshot()).work}

    def add_everything(self) -> None:
        for task in self._running:
            self._add_task(task, only_ours=True)
        for actor in self._actors:
            if actor.state == ActorState.STARTING and maker_of(actor.id) == self._client.id:
                self._add_actor(actor)

    def add(self, subject: str) -> set[tuple[str, int]]:
        """Returns the workers that it means."""
        found = [self._add_actor(each) for each in self._actors if subject in (each.id, each.name)]
        for task in self._running:
            if subject in (task.id, task.name, task.origin):
                found.append(self._add_task(task, only_ours=subject != task.id))
        if not found:
            found = [self._add_task(task, only_ours=False) for task in self._in_groups(subject)]
        if not found:
            found = [self._add_task(task, only_ours=True) for task in self._in_panel_row(subject)]
        return {each for each in found if each}

    def _in_groups(self, subject: str) -> list[TaskInfo]:
        groups = (group for group, name in self._groups if subject in (group, name))
        work = {task for group in groups for task in self._client.ask(m.ListGroupWork(group))}
        return [task for task in self._running if task.id in work]

    def _in_panel_row(self, subject: str) -> list[TaskInfo]:
        if not self._running or subject not in self._panel_rows:
            return []
        row = self._panel_rows[subject]
        return [task for task in self._running if row.covers(task.name, task.kind, task.origin)]

    def _add_task(self, task: TaskInfo, only_ours: bool) -> tuple[str, int] | None:
        if not (task.node and task.pid):
            return None
        is_ours = maker_of(task.id) == self._client.id
        new = _Target(_label(task), [task.id], only_ours and not is_ours)
        target = self.targets.setdefault((task.node, task.pid), new)
        if target is not new and target.tasks:
            target.tasks.append(task.id)
            target.may_be_a_strangers &= new.may_be_a_strangers
        return task.node, task.pid

    def _add_actor(self, actor: ActorInfo) -> tuple[str, int] | None:
        if not (actor.node and actor.pid):
            return None
        is_idle = actor.state == ActorState.ALIVE and not actor.queued
        self.targets[actor.node, actor.pid] = _Target(f"{actor.kind} {actor.name!r}", is_idle=is_idle)
        return actor.node, actor.pid

    def why_not_running(self, subject: str) -> str:
        story = self._client.why(subject)
        if story.state is Status.UNKNOWN and subject in self._panel_rows:
            return f"{self._panel_rows[subject].name} is not running."
        if story.state is Status.UNKNOWN:
            return f"Nothing called {subject!r} is running."
        if story.state in (Status.RUNNING, Status.STARTING):
            return f"It has no process yet. {story.text}"
        return f"It is not running. {story.text}"


def _label(task: TaskInfo) -> str:
    is_unnamed_cell = task.kind == "cell" and task.name == task.origin
    return f"cell {task.name}" if is_unnamed_cell else f"{task.kind} {task.name!r}"


def _look(client: Client, targets: dict[tuple[str, int], _Target]) -> dict[tuple[str, int], Sighting]:
    """All nodes are asked at once, so that the stacks of a gang are from one moment."""
    waits = {
        (node, pid): client.replies.ask_peer(
            node, p.GetStacks(pid, target.tasks, client.id if target.may_be_a_strangers else "")
        )
        for (node, pid), target in targets.items()
    }
    deadline = time.monotonic() + _NODE_PATIENCE
    sightings = {}
    for (node, pid), wait in waits.items():
        target = targets[node, pid]
        try:
            stacks = wait(max(0.0, deadline - time.monotonic()))
        except (TimeoutError, LookupError):
            stacks = WorkerStacks(problem="cannot be seen, as its node did not answer")
        if stacks or not target.may_be_a_strangers:
            stacks = stacks or WorkerStacks(problem="has just ended")
            sightings[node, pid] = Sighting(target.label, node, pid, target.is_idle, stacks)
    return sightings


def _subjects(what: Any) -> list[str]:
    if isinstance(what, list | tuple):
        return [subject for each in what for subject in _subjects(each)]
    try:
        return [state.subject_of(what)]
    except TypeError as error:
        raise TypeError(str(error).replace("why", "stack", 1)) from None


def stack(thing: Any = None) -> Stacks:
    """Show where running work is now, also inside a C call. Equal stacks are shown once.

    nbc.stack(ref)      # also an actor, a group, a row of a listing, an id, a name or a list of these
    nbc.stack("In[7]")  # that cell, on every rank, and the tasks that it submitted
    nbc.stack()         # whatever of yours runs
    """
    subjects = None if thing is None or (isinstance(thing, str) and not thing) else _subjects(thing)
    if session.active is None and subjects is None:
        return Stacks([], ["No cluster is running."], session.frontend.name_of_cell)
    client = session.client()
    search = _Search(client)
    if subjects is None:
        search.add_everything()
    workers = {subject: search.add(subject) for subject in subjects or ()}
    sightings = _look(client, search.targets)
    missing = [subject for subject, found in workers.items() if found.isdisjoint(sightings)]
    notes = [search.why_not_running(subject) for subject in missing[:_MOST_EXPLAINED]]
    if len(missing) > _MOST_EXPLAINED:
        notes.append(f"{len(missing) - _MOST_EXPLAINED:,} more are not running.")
    if not sightings and not notes:
        notes = ["Nothing of yours is running."]
    return Stacks(list(sightings.values()), notes, client.frontend.name_of_cell)
