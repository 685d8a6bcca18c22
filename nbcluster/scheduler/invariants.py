"""What must hold after every step. The simulation checks it; a real head does not pay for it."""

from collections import Counter

from nbcluster.protocol.states import ActorState, GroupState, NodeState
from nbcluster.scheduler.lifecycle import recipes, small_values
from nbcluster.scheduler.policies import admission, placement
from nbcluster.scheduler.state.records import Capacity
from nbcluster.scheduler.state.resources import Grant
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import (
    ENDED,
    QUEUED,
    SENT,
    LeaseState,
)


def check(state: SchedulerState) -> None:
    _check_grants(state)
    _check_groups(state)
    _check_tasks(state)
    _check_holds(state)
    _check_values(state)
    _check_waits(state)


def _check_grants(state: SchedulerState) -> None:
    """Nothing is granted twice. Only a lender that has resumed may overdraw, and only CPUs."""
    expected: dict[Capacity, Capacity] = {node.capacity: node.whole.copy() for node in state.nodes.values()}
    for group in state.groups.values():
        for bundle, grant in group.bundles:
            expected[bundle] = bundle.emptied()
            if bundle.node.alive:
                expected[bundle.node.capacity].adjust(grant, -1)
    for lease in state.leases.values():
        assert lease.node.alive and lease in lease.node.leases and lease in lease.sched_class.leases
        assert lease.tasks or lease.actor or lease.state is not LeaseState.OPEN or lease is state.parked, (
            "an idle lease holds resources"
        )
        expected[lease.capacity].adjust(lease.grant, -1)
        if lease.blocked:
            expected[lease.capacity].adjust(lease.lendable, +1)
    for capacity, wanted in expected.items():
        assert (capacity.free, capacity.slot_free, capacity.gpu_free) == (
            wanted.free,
            wanted.slot_free,
            wanted.gpu_free,
        )
        assert all(free >= 0 for free in capacity.gpu_free.values()), "a GPU is granted twice"
        assert all(free >= 0 for name, free in capacity.free.items() if name != "cpus")


def _check_groups(state: SchedulerState) -> None:
    for group in state.groups.values():
        request = group.definition.request
        assert len(group.bundles) in (0, len(request.bundles)), "a group is partly reserved"
        if group.state is not GroupState.READY:
            assert group.leases or not group.bundles, "a group that is not ready keeps its bundles"
            continue
        nodes = {bundle.node for bundle, _ in group.bundles}
        assert nodes and all(node.alive for node in nodes)
        assert request.strategy != "strict_pack" or len(nodes) == 1
        assert request.strategy != "strict_spread" or len(nodes) == len(request.bundles)


def _check_tasks(state: SchedulerState) -> None:
    """Each unfinished task is in exactly one place, from which something will move it on."""
    lines = [sched_class.queue for sched_class in state.waiting]
    for actor in state.actors.values():
        lines += [actor.ready, *actor.held_back.values()]
    queued = Counter(task for line in lines for task in line)
    for task in state.tasks.values():
        assert task.state not in ENDED
        if task.state is SENT:
            assert task.lease and task.lease.id in state.leases and task.lease.tasks[task.id] is task
        elif task.state is QUEUED:
            assert queued[task] == 1, f"{task.id} is queued {queued[task]} times"
        else:
            entries = (state.entries[dep] for dep in task.deps)
            assert task.missing == sum(task in (entry.dependents or ()) for entry in entries) > 0


def _check_values(state: SchedulerState) -> None:
    """Whatever has no value yet will get one, and the budgets' books are right."""
    coming = {*state.tasks, *state.segments, *state.definitions}
    for task in state.tasks.values():
        if task.stream:
            coming.update(f"{task.stream.id}.{index}" for index in task.stream.lost)
    for object_id, entry in state.entries.items():
        assert entry.value or object_id in coming, f"nothing computes {object_id}"
    assert state.in_memory.keys() <= state.entries.keys()
    assert sum(state.in_memory.values()) == state.in_memory_size <= small_values.HEAD_BUDGET
    for process in state.processes.values():
        assert process.pushed.keys() <= process.holds
        assert sum(process.pushed.values()) == process.pushed_size <= small_values.PROCESS_BUDGET
    users = Counter(entry.recipe for entry in state.entries.values())
    users.update(each for recipe in state.recipes for each in recipe.inputs.values())
    assert all(recipe.users == users[recipe] > 0 for recipe in state.recipes)
    size = sum(map(recipes.size_of, state.recipes)) + sum(pin.size for pin in state.pins.values())
    assert size == state.recipes_size <= recipes.BUDGET


def _check_waits(state: SchedulerState) -> None:
    """Nothing waits that could be placed now: every release has looked again at what waits for it."""
    assert not (state.parked and (state.parked.tasks or state.waiting)), "a lease is parked, and work waits"
    for sched_class in state.waiting:
        task = next((task for task in sched_class.queue if task.state is QUEUED), None)
        places = placement.places(state, sched_class.request)
        if task and sched_class.kind != "group":
            fits = (admission.try_fit(state, sched_class, task, place) for place in places)
            assert not any(isinstance(fit, Grant) for fit in fits), f"{task.id} waits, and could run"
        elif task and not state.reservation and not state.groups[task.id].bundles:
            ready = [place for place in places if place.node.state is NodeState.READY]
            assert not placement.lay_out(sched_class.request, ready), f"group {task.id} waits, and would fit"


def _check_holds(state: SchedulerState) -> None:
    holds = Counter(list(state.pins))
    for process in state.processes.values():
        holds.update(process.holds)
    for task in state.tasks.values():
        holds.update((task.definition.task_spec.id, *task.args.refs))
    for entry in state.entries.values():
        holds.update(entry.value.refs if entry.value else ())
    for definition in state.definitions.values():
        holds.update(definition.task_spec.refs)
    for actor in state.actors.values():
        if actor.state is not ActorState.DEAD:
            holds.update((actor.definition.task_spec.id, *actor.args.refs))
    holds.update(actor.id for actor in state.names.values())
    holds.update(
        group.definition.task_spec.id
        for group in state.groups.values()
        if group.state is not GroupState.REMOVED
    )
    for hook in state.on_join:
        holds.update((hook.task_spec, *hook.args.refs))
    for object_id, entry in state.entries.items():
        assert entry.ref_count == holds[object_id] > 0, (
            f"{object_id}: {entry.ref_count} holds, {holds[object_id]} holders"
        )
