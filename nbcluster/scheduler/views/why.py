"""How any one thing stands: what it waits for, who holds that, and what would free it."""

from collections import Counter
from dataclasses import replace
from itertools import islice

from nbcluster.protocol.amounts import UNIT, listed, plural, show_duration, show_ids, show_resource, show_size
from nbcluster.protocol.request import describe
from nbcluster.protocol.states import ActorState, GroupState, Status
from nbcluster.protocol.views import Story
from nbcluster.scheduler.policies import admission, placement
from nbcluster.scheduler.policies.admission import Obstacle
from nbcluster.scheduler.state.records import Actor, Capacity, Group, Lease, Process, SchedulingClass, Task
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    CANCELLED,
    DONE,
    ENDED,
    FAILED,
    QUEUED,
    SENT,
)
from nbcluster.scheduler.state.wording import capitalized, label, loss_of

_NODES_TOLD = 3
_WAITS_TOLD = 5


def place_of(lease: Lease) -> str:
    words = [lease.node.name]
    if gpus := [index for index, _ in lease.grant.gpus]:
        words.append(f"{'simulated ' * lease.node.gpus[gpus[0]].simulated}GPU {show_ids(gpus)}")
    if lease.cores:
        words.append(f"core{'s' * (len(lease.cores) > 1)} {show_ids(lease.cores)}")
    return ", ".join(words)


def is_running(task: Task) -> bool:
    lease = task.lease
    if task.state is not SENT or lease is None:
        return False
    return task in lease.running


def find(state: SchedulerState, asker: Process, subject: str) -> Task | Actor | Group | None:
    """The thing with this id, or else the asker's latest with this name."""
    if known := state.actors.get(subject) or state.groups.get(subject) or state.tasks.get(subject):
        return known
    past: list[Task | Actor | Group] = [*state.history, *state.ended_actors, *state.ended_groups]
    if found := next((each for each in reversed(past) if each.id == subject), None):
        return found
    present: list[Task | Actor | Group] = [*state.actors.values(), *state.groups.values()]
    for each in (*reversed(present), *islice(state.tasks.values(), 100_000), *reversed(past)):
        if each.definition.task_spec.name == subject and (
            each.definition.owner is asker.owner or isinstance(each, Actor)
        ):
            return each
    return None


class Explainer:
    """Tells stories to one asker, and notes the actors that the asker's own handles keep alive."""

    def __init__(self, state: SchedulerState, asker: Process) -> None:
        self._state = state
        self._asker = asker
        self._handles: dict[str, str] = {}
        self._stalled = False
        self._followed: set[Task] = set()

    def story(self, subject: str) -> Story:
        if thing := find(self._state, self._asker, subject):
            return self.story_of(thing)
        entry = self._state.entries.get(subject)
        if entry and entry.value is None and entry.recipe:  # A stream's item.
            story = self.story_of(entry.recipe.task)
            return replace(story, text=f"This item was lost with its node. {story.text}")
        if loss := self._loss(subject):
            return Story(Status.LOST, loss)
        if entry and entry.value:
            status = Status.FAILED if entry.value.error else Status.DONE
            return Story(status, entry.value.note or "The value is ready.")
        text = f"The cluster knows of no task, cell, actor or group called {subject!r}."
        return Story(Status.UNKNOWN, text)

    def story_of(self, thing: Task | Actor | Group) -> Story:
        if isinstance(thing, Actor):
            status, text = Status(thing.state), self.actor(thing)
        elif isinstance(thing, Group):
            status, text = Status(thing.state), self.group(thing)
        else:
            status, text = task_status(thing), self.task(thing)
            if status is Status.DONE and (loss := self._loss(thing.id)):
                status, text = Status.LOST, f"{text} {loss}"
        lease = thing.lease if isinstance(thing, Actor | Task) and status is not Status.WAITING else None
        return Story(status, text, place_of(lease) if lease else "", self._stalled, self._handles)

    def _loss(self, ref_id: str) -> str:
        entry = self._state.entries.get(ref_id)
        segment = self._state.segments.get(entry.value.segment) if entry and entry.value else None
        return loss_of(segment) if segment and not segment.stores else ""

    def everything(self) -> Story:
        state = self._state
        firsts = (
            next((t for t in sched_class.queue if t.state is QUEUED), None) for sched_class in state.waiting
        )
        mine = [task for task in firsts if task and task.definition.owner is self._asker.owner]
        held_up = (lease.current if lease.activity else lease.held_up_call for lease in state.leases.values())
        mine += (task for task in held_up if task and task.definition.owner is self._asker.owner)
        if not mine:
            return Story(Status.UNKNOWN, "Nothing is waiting for resources.")
        lines = [self.task(task) for task in mine[:10]]
        return Story(Status.WAITING, "\n".join(lines), handles=self._handles)

    def task(self, task: Task) -> str:
        text = self._task(task)
        if task.loss:
            text += f" It {'ran' if task.state in ENDED else 'runs'} again as its value is gone: {task.loss}."
        return text

    def _paused(self, lease: Lease) -> str:
        task = lease.paused
        if not (task and task.stream):
            return ""
        self._stalled = True
        ahead = plural(task.stream.produced - task.stream.taken, "item")
        return (
            f"{capitalized(label(task.definition))} is paused, {ahead} ahead of its reader. "
            "Read its stream to the end, or drop or cancel it."
            + " An actor with a higher concurrency= takes calls meanwhile."
            * bool(lease.held_up_call)
        )

    def _task(self, task: Task) -> str:
        state, who, lease = self._state, capitalized(label(task.definition)), task.lease
        where = f" on {place_of(lease)}" if lease else ""
        if task.state is DONE:
            return f"{who} finished{where} in {show_duration(task.seconds)}."
        if task.state is FAILED:
            return f"{who} failed{where}: {task.note}"
        if task.state is CANCELLED:
            return task.note or f"{who} was cancelled."
        if task.missing:
            root = task
            while root.missing and (inputs := [d for d in root.deps if d in state.tasks]):
                root = state.tasks[inputs[0]]
            waits = f"{who} waits for {plural(task.missing, 'input')}."
            return waits if root is task else f"{waits} {self.task(root)}"
        if lease and is_running(task) and lease.activity:
            self._stalled = True
            return f"{who} waits{where} for {lease.activity}."
        if lease and lease.paused is task:
            return self._paused(lease)
        if lease and is_running(task):
            text = f"{who} has been running{where} for {show_duration(state.now - lease.start_of(task))}."
            waited = (
                [state.tasks[each] for each in lease.blocked.ids if each in state.tasks]
                if lease.blocked
                else []
            )
            if waited:
                text += f" It waits for {label(waited[0].definition)}, and has lent its CPUs."
                if task not in self._followed and len(self._followed) < _WAITS_TOLD:
                    self._followed.add(task)
                    text += f" {self.task(waited[0])}"
            return text
        if lease and lease.current:
            text, request = (
                f"{who} is queued{where} behind {label(lease.current.definition)}.",
                lease.sched_class.request,
            )
            if request.asynchronous and not request.concurrency:
                self._stalled = True
                text += " Async calls overlap only in an actor that was given concurrency=."
            return f"{text} {self._paused(lease)}".strip()
        if actor := state.actors.get(task.definition.task_spec.actor):
            if actor.state is ActorState.ALIVE:
                paused = self._paused(actor.lease) if actor.lease else ""
                return f"{who} is queued behind earlier calls to {label(actor.definition)}. {paused}".strip()
            return f"{who} waits for its {actor.definition.task_spec.kind}. {self.actor(actor)}"
        assert task.definition.sched_class
        return f"{who} waits for {self._wait(task, task.definition.sched_class)}"

    def actor(self, actor: Actor) -> str:
        who, lease = capitalized(label(actor.definition)), actor.lease
        if actor.state is ActorState.DEAD:
            return actor.death.note
        if lease is None:
            return self.task(self._state.tasks[actor.id])
        if actor.state is ActorState.STARTING and lease.activity:
            self._stalled = True
            return f"{who} waits on {place_of(lease)} for {lease.activity}."
        if actor.state is ActorState.STARTING:
            return f"{who} is running its constructor on {place_of(lease)}."
        calls = plural(len(lease.tasks) + len(actor.ready), "call")
        kept_alive_by = self._what_keeps_alive(actor)
        return f"{who} is alive on {place_of(lease)}, with {calls} to answer. {kept_alive_by}".strip()

    def group(self, group: Group) -> str:
        if group.state is GroupState.REMOVED:
            return group.removal_reason
        if group.state is GroupState.WAITING:
            return self.task(self._state.tasks[group.id])
        nodes = listed(dict.fromkeys(bundle.node.name for bundle, _ in group.bundles))
        return f"{capitalized(label(group.definition))} is ready on {nodes}."

    def _wait(self, task: Task, sched_class: SchedulingClass) -> str:
        state, request = self._state, sched_class.request
        group = state.groups.get(request.group)
        if group and group.state is GroupState.WAITING:
            return f"its placement group. {self.group(group)}"
        self._stalled = True
        sentences = [f"{describe(request, sched_class.default_cpus)}{' in its group' if group else ''}."]
        if sched_class.fails_at is not None:
            left = show_duration(max(0, sched_class.fails_at - state.now))
            sentences.append(f"The node that could hold it was lost; it fails in {left} unless one joins.")
        bundles = dict.fromkeys(request.bundles)
        able = [
            capacity
            for capacity in placement.places(state, request)
            if any(
                not isinstance(capacity.emptied().fit(each, 0, False), str) for each in bundles or [request]
            )
        ]
        for capacity in able[:_NODES_TOLD]:
            sentences += self._obstacle(task, sched_class, capacity)
        parent = state.tasks.get(task.definition.task_spec.parent)
        if not group and parent and parent.lease and parent.lease.capacity.is_bundle:
            sentences.append("It is outside the group of the work that submitted it; group= puts it inside.")
        if len(able) > _NODES_TOLD:
            sentences.append(
                f"{plural(len(able) - _NODES_TOLD, 'other node')} could hold it too, but not now."
            )
        for pool in state.pools.values():
            if placement.may_provide(state, sched_class, pool):
                sentences.append(
                    f"Pool {pool.promise.pool}: {pool.promise.status or 'a node will be asked for'}."
                )
        ahead = next(
            (n for n, each in enumerate(islice(sched_class.queue, 100_000)) if each is task), 100_000
        )
        if ahead:
            sentences.append(
                f"{'At least ' * (ahead == 100_000)}{ahead:,} with the same request will go first."
            )
        return " ".join(dict.fromkeys(sentences))

    def _obstacle(self, task: Task, sched_class: SchedulingClass, capacity: Capacity) -> list[str]:
        state, node, request = self._state, capacity.node, sched_class.request
        short: Obstacle | str | None
        if sched_class.kind == "group":
            trial, short = capacity.copy(), Obstacle.RESERVATION if state.reservation else None
            for bundle in request.bundles:
                grant = trial.fit(bundle, 0)
                if isinstance(grant, str):
                    short = grant
                    break
                trial.adjust(grant, -1)
        else:
            fit = admission.try_fit(state, sched_class, task, capacity)
            short = None if isinstance(fit, Grant) else fit
        if short is None:
            return []
        if short is Obstacle.NODE_NOT_READY:
            return [f"Node {node.name} is {node.describe_state()}."]
        if short is Obstacle.WORKER_LIMIT:
            return [
                f"On {node.name}, so many like tasks have a process but no CPU that it waits for one to end."
            ]
        if short is Obstacle.RESERVATION and state.reservation:
            first = label(state.reservation.task.definition)
            return [f"On {node.name}, resources are kept back for {first}, which goes first."]
        sentences = []
        for index, usage in node.gpu_usage.items() if short == "gpus" and not capacity.is_bundle else ():
            memory = node.gpus[index].memory or 0
            who = "other programs"
            if usage.notebook:
                who += f", the notebook with {show_size(usage.notebook)} among them,"
            filled = f"On {node.name}, {who} fill {show_size(usage.others)} of GPU {index}'s"
            if usage.others and request.gpu_memory and index in (request.gpu_ids or [index]):
                sentences.append(f"{filled} {show_size(memory)}.")
            elif (usage.others - usage.notebook) * 2 > memory > 0 and not request.gpu_ids:
                sentences.append(f"{filled} {show_size(memory)}; gpu_ids={index} takes it anyway.")
        return sentences[:4] + self._holders(sched_class, capacity, short)

    def _holders(self, sched_class: SchedulingClass, capacity: Capacity, short: Obstacle | str) -> list[str]:
        """Who has what is short, which is a resource or, with `MAX_WORKERS`, a place among the workers."""
        node, wanted = capacity.node, sched_class.request.gpu_ids

        def has_it(grant: Grant) -> bool:
            if short == "gpus":
                return any(not wanted or index in wanted for index, _ in grant.gpus)
            return short is Obstacle.MAX_WORKERS or short in grant.amounts

        grants: list[tuple[Actor | Task | Group, Grant]] = [
            (work, lease.grant)
            for lease in node.leases
            if lease.capacity is capacity or short is Obstacle.MAX_WORKERS
            if not (lease.blocked and short == "cpus") and (work := lease.actor or lease.current)
        ]
        if not capacity.is_bundle and short is not Obstacle.MAX_WORKERS:
            grants += [(g, grant) for g in node.groups for b, grant in g.bundles if b.node is node]
        holders = list(dict.fromkeys(holder for holder, grant in grants if has_it(grant)))
        if not holders:
            return []
        names = Counter(self._whose(each) for each in holders)
        who = listed(name if count == 1 else f"{name} ({count} of them)" for name, count in names.items())
        if short == "gpus":
            pretend = "simulated " * any(gpu.simulated for gpu in node.gpus.values())
            held = {index for _, grant in grants for index, _ in grant.gpus}
            ids = sorted(held.intersection(wanted) if wanted else held)
            what = f"{pretend}GPU {show_ids(ids)} {'is' if len(ids) == 1 else 'are'} held by"
        elif isinstance(short, Obstacle):
            what = f"all {node.spec.max_workers} workers that max_workers allows are held by"
        else:
            free, total = max(0, capacity.free[short]), capacity.total[short]
            whole = show_resource(short, total)
            if free:
                what = f"{show_resource(short, total - free)} (of {whole}) went to"
            else:
                what = f"{'the' if short == 'cpus' and total <= UNIT else 'all'} {whole} went to"
        sentences = [f"On {node.name}, {what} {who}."]
        for holder in holders[:4]:
            if isinstance(holder, Actor):
                sentences.append(self._what_keeps_alive(holder))
            elif isinstance(holder, Group):
                way = f" or `%cluster cancel {holder.id}`" * (holder.definition.owner is self._asker.owner)
                sentences.append(
                    f"{capitalized(label(holder.definition))} keeps its share until .remove(){way}."
                )
        running = [holder.lease for holder in holders if isinstance(holder, Task) and holder.lease]
        if running and all(lease.paused for lease in running):
            sentences += map(self._paused, running[:2])
        elif running:
            self._stalled = False
            sentences.append("It can start when enough of that work finishes or is cancelled.")
        return [sentence for sentence in sentences if sentence]

    def _whose(self, thing: Actor | Task | Group) -> str:
        name, origin = label(thing.definition), thing.definition.task_spec.origin
        if thing.definition.owner is not self._asker.owner:
            return f"{name} of another notebook"
        return f"{name} from {origin}" if origin and origin != thing.definition.task_spec.name else name

    def _what_keeps_alive(self, actor: Actor) -> str:
        task_spec, who = actor.definition.task_spec, capitalized(label(actor.definition))
        if actor.state is ActorState.DEAD:
            return f"{who} is being stopped."
        if task_spec.kind == "workspace":
            return f"`%cluster close {task_spec.name}` ends that workspace."
        if task_spec.request.name:
            return f"{who} lives until nbc.kill(nbc.get_actor({task_spec.name!r}))."
        if actor.id in self._asker.holds:
            self._handles[actor.id] = who
            return ""
        if call := actor.lease.current if actor.lease else None:
            way = f"; `%cluster cancel {call.id}` stops that" * (call.definition.owner is self._asker.owner)
            return f"{who} lives at least until it has answered {label(call.definition)}{way}."
        return f"{who} is kept alive by a handle in other work, or by calls that it has yet to answer."


def task_status(task: Task) -> Status:
    """Users are told only whether an unfinished task runs or waits."""
    if task.state in ENDED:
        return Status(task.state)
    return Status.RUNNING if is_running(task) and not (task.lease and task.lease.activity) else Status.WAITING
