"""Finding work that can never run, because all that could make way for it is waiting for it.

Start by supposing that every worker blocked with no timeout is stuck. Acquit each one whose wait could
end if only the stuck ones kept what they hold, and repeat. Whoever is left is deadlocked.
"""

from typing import NamedTuple

from nbcluster.protocol.request import describe
from nbcluster.protocol.states import ActorState
from nbcluster.scheduler.policies import placement
from nbcluster.scheduler.state.records import Actor, Capacity, Lease, SchedulingClass, Task
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    NEEDS_INPUTS,
    QUEUED,
    SENT,
    LeaseState,
)
from nbcluster.scheduler.state.wording import label


class Deadlock(NamedTuple):
    victim: Task
    """The task whose failure breaks the cycle."""
    explanation: str


class _WaitGraph:
    """What could still happen if the `stuck` leases never ended."""

    def __init__(self, state: SchedulerState, stuck: dict[Lease, None]) -> None:
        self.state = state
        self.stuck = stuck
        self._sched_classes: dict[SchedulingClass, list[Lease] | None] = {}
        self._obstacles: dict[str, tuple[Task, list[Lease]] | None] = {}

    def obstacle(self, object_id: str) -> tuple[Task, list[Lease]] | None:
        """The task that keeps this from settling, and the stuck leases in its way; None if it can settle."""
        known = self._obstacles
        todo = [object_id]
        entered = set()
        while todo:
            current = todo[-1]
            task = self.state.tasks.get(current)
            if task and task.stream and task.stream.produced > task.stream.taken:
                task = None  # Its reader waits only for the next item, which is on its way.
            before = self._must_follow(task) if task and current not in known else []
            if current not in entered and (unknown := [each for each in before if each not in known]):
                entered.add(current)
                todo += unknown
                continue
            todo.pop()
            if current not in known:
                found = next(filter(None, map(known.get, before)), None)
                holders = self._holders(task) if task and not found else None
                known[current] = (task, holders) if task and holders else found
        return known[object_id]

    def _must_follow(self, task: Task) -> list[str]:
        task_spec = task.definition.task_spec
        inputs = list(task.deps) if task.state is NEEDS_INPUTS else []
        actor = self.state.actors.get(task_spec.actor)
        if actor and task.state is QUEUED and (line := actor.held_back.get(task.definition.caller)):
            inputs += [line[0].id] * (line[0].order < task.order)
        return [
            each for each in (*inputs, task_spec.actor, task_spec.request.group) if each in self.state.tasks
        ]

    def _holders(self, task: Task) -> list[Lease] | None:
        actor = self.state.actors.get(task.definition.task_spec.actor)
        lease = actor.lease if actor else task.lease
        if lease:
            # A task that was sent ahead is on its way back from a worker that blocks.
            is_held = task in lease.running or (actor and len(lease.tasks) >= lease.at_once)
            return [lease] if lease in self.stuck and is_held else None
        sched_class = task.definition.sched_class
        if task.state is not QUEUED or sched_class is None:
            return None
        if sched_class not in self._sched_classes:
            self._sched_classes[sched_class] = self._in_the_way(sched_class)
        return self._sched_classes[sched_class]

    def _in_the_way(self, sched_class: SchedulingClass) -> list[Lease] | None:
        state = self.state
        pools = [pool for pool in state.pools.values() if placement.may_provide(state, sched_class, pool)]
        if any(pool.promise.open_ended for pool in pools):
            return None
        holders: list[Lease] = []
        later = [capacity for pool in pools for capacity in placement.promised(state, sched_class, pool)]
        for capacity in placement.places(state, sched_class.request):
            left, holders_here = self._left_of(capacity, sched_class)
            holders += holders_here
            node, limit = capacity.node, capacity.node.spec.max_workers
            workers = [lease for lease in node.leases if lease in self.stuck] if limit else []
            counted = sum(not lease.sched_class.request.reserve_nothing for lease in workers)
            if (
                limit
                and counted >= limit
                and sched_class.kind != "group"
                and not sched_class.request.reserve_nothing
            ):
                holders += workers
            else:
                later.append(left)
        return None if placement.fits_ever(sched_class, later) else holders

    def _left_of(self, capacity: Capacity, sched_class: SchedulingClass) -> tuple[Capacity, list[Lease]]:
        left = capacity.emptied()
        holders = []
        for lease in capacity.node.leases:
            if lease.capacity is not capacity:
                continue
            if lease in self.stuck:
                left.adjust(lease.grant, -1)
                left.adjust(lease.lendable, +1)
                if lease.grant.gpus or lease.grant.amounts.keys() - {"cpus"}:
                    holders.append(lease)
            elif (lease.grant.gpus or lease.grant.amounts) and (referrer := self._referrer_of(lease.actor)):
                left.adjust(lease.grant, -1)
                holders.append(referrer)
        for group in () if capacity.is_bundle else capacity.node.groups:
            creator = self.state.actors.get(group.creator) or self.state.tasks.get(group.creator)
            if creator and creator.lease and creator.lease in self.stuck:
                holders.append(creator.lease)
                for bundle, grant in group.bundles:
                    if bundle.node is capacity.node:
                        left.adjust(grant, -1)
        return left, holders

    def _referrer_of(self, actor: Actor | None) -> Lease | None:
        """A stuck lease whose handle keeps this actor alive, if no one who could kill it has another."""
        if actor is None or actor.state is ActorState.DEAD or actor.definition.task_spec.request.name:
            return None
        holders = [process.lease for process in self.state.processes.values() if actor.id in process.holds]
        return holders[0] if holders and all(lease in self.stuck for lease in holders) else None

    def trap(self, lease: Lease) -> tuple[Task, list[Lease]] | None:
        """What keeps a blocked lease from running again, if anything does."""
        wait = lease.blocked
        assert wait
        found = list(filter(None, map(self.obstacle, wait.ids)))
        if len(found) <= len(wait.ids) - wait.count:
            return None
        # What has not started is the cause, where an actor's calls also wait for each other.
        return min(found, key=lambda each: each[0] in each[1][0].running)


def find(state: SchedulerState) -> Deadlock | None:
    stuck = {
        lease: None
        for lease in state.blocked
        if lease.blocked
        and lease.blocked.forever
        and lease.state is LeaseState.OPEN
        and not lease.sched_class.request.time_limit
        if lease.blocked.calls == min(len(lease.tasks), lease.at_once)
        if all(task.state is SENT for task in lease.running)
    }
    while stuck:
        graph = _WaitGraph(state, stuck)
        traps = {lease: trap for lease in stuck if (trap := graph.trap(lease))}
        if len(traps) == len(stuck):
            return _one_cycle(traps)
        stuck = dict.fromkeys(traps)
    return None


def _one_cycle(traps: dict[Lease, tuple[Task, list[Lease]]]) -> Deadlock:
    lease = next(reversed(traps))
    path: list[Lease] = []
    while lease not in path:
        path.append(lease)
        lease = traps[lease][1][0]
    cycle = path[path.index(lease) :]
    steps, advice = [], ["Return the Ref instead of waiting for it."]

    def name(work: Task | Actor, lease: Lease) -> str:
        return label(work.definition) + f" (pid {lease.pid})" * (len(cycle) > 1)

    for lease in cycle:
        wanted, (holder, *_) = traps[lease]
        running, occupant = lease.current, holder.actor or holder.current
        assert running and occupant
        awaited = name(wanted, holder) if holder.current is wanted else label(wanted.definition)
        step = f"{name(running, lease)} waits for {awaited}"
        if wanted.definition.task_spec.actor and wanted not in holder.running:
            step += f", which is queued on the busy {name(occupant, holder)}"
            advice.append(
                f"Or give the actor concurrency={holder.at_once + 1}, so that it answers while it waits."
            )
        elif wanted.state is QUEUED and wanted.definition.sched_class:
            need = describe(wanted.definition.request, wanted.definition.sched_class.default_cpus)
            if limit := holder.node.spec.max_workers:
                need += f" and a worker (max_workers is {limit})"
            step += f", which needs {need}, held by {name(occupant, holder)}"
            advice.append("Or ask for less in the work that waits: only its CPUs are lent meanwhile.")
        steps.append(step)
    text = f"Deadlock: {'; '.join(steps)}. {' '.join(dict.fromkeys(advice))}"
    # Fail what has not started, if there is such a thing: its waiter gets the error and can go on.
    victims = [traps[lease][0] for lease in cycle]
    victim = next((task for task in victims if not (task.lease and task.lease.current is task)), victims[0])
    return Deadlock(victim, text)
