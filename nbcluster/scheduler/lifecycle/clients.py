"""Clients joining and leaving, and what ends when its owner does."""

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import actors, groups, objects, parking, queues, tasks
from nbcluster.scheduler.state.records import Owner, Process
from nbcluster.scheduler.state.scheduler_state import SchedulerState


def client_joined(state: SchedulerState, process_id: str) -> None:
    state.processes[process_id] = Process(process_id, Owner(process_id))


def forked(state: SchedulerState, process: Process, message: m.Forked) -> None:
    if (parent := state.processes.get(message.parent)) and not (process.node or process.holds):
        process.owner = parent.owner


def client_left(state: SchedulerState, process: Process, failure: str = "") -> None:
    """`failure` is empty if it meant to leave."""
    forget_process(state, process)
    if process.is_notebook:
        owner_ended(state, process.owner)
    for name in [name for name, pool in state.pools.items() if pool.process == process.id]:
        del state.pools[name]
        if failure:
            text = f"Pool {name} has ended, and its nodes with it: {failure}. `nbc.add_nodes` starts another."
            state.broadcast(m.Notice(text))
        queues.reconsider_all(state)


def forget_process(state: SchedulerState, process: Process) -> None:
    del state.processes[process.id]
    state.fail_forwarded(process.id)
    objects.remove_refs(state, sorted(process.holds))


def owner_ended(state: SchedulerState, owner: Owner) -> None:
    """End what an owner made, except detached actors, calls on them, and results that others wait for."""
    owner.alive = False
    parking.close(state)
    for actor in [actor for actor in state.actors.values() if actor.owner is owner]:
        actors.end(state, actor, "ended with the notebook or program that made it.")
    groups.creator_ended(state, owner.id)
    for hook in [hook for hook in state.on_join if state.definitions[hook.task_spec].owner is owner]:
        state.on_join.remove(hook)
        objects.remove_refs(state, (hook.task_spec, *hook.args.refs))
    to_cancel = []
    roots: list[str] = []
    for task in state.tasks.values():
        target = state.actors.get(task.definition.task_spec.actor or task.id)
        if task.definition.owner is owner and not (target and target.definition.request.detached):
            to_cancel.append(task)
        else:
            roots += task.args.refs
    if to_cancel:
        roots += (
            held for other in state.processes.values() if other.owner is not owner for held in other.holds
        )
        wanted = objects.reachable(state, roots)
        for task in to_cancel:
            if task.id not in wanted:
                tasks.cancel(state, task, "cancel", "the notebook or program that submitted it has ended")
    for node in state.nodes.values():
        state.outbox[node.id].append(m.Forget(owner.id))
