"""Workers taking a lease, being kept or warm, and exiting."""

from nbcluster.protocol import messages as m
from nbcluster.scheduler.lifecycle import actors, clients, leases, tasks
from nbcluster.scheduler.state.records import Lease, Node, Process
from nbcluster.scheduler.state.scheduler_state import SchedulerState
from nbcluster.scheduler.state.transitions import LeaseState


def opened(state: SchedulerState, node: Node, message: m.Opened) -> None:
    """A worker took a lease. The lease may have ended already, but the worker lives on."""
    lease = state.leases.get(message.lease)
    if lease is None or lease.node is not node:
        return
    process = node.processes.get(message.process)
    if process is None:
        process = Process(message.process, lease.sched_class.owner, node)
        state.processes[process.id] = node.processes[process.id] = process
    if lease.actor:
        process.owner = lease.actor.owner
    process.lease, lease.process, lease.pid = lease, process, message.pid


def keep(state: SchedulerState, process: Process, message: m.Keep) -> None:
    if process.node:
        _note_gpus(process.node.kept_workers, process, message.seconds)


def warm(state: SchedulerState, process: Process, message: m.Warm) -> None:
    if process.node:
        _note_gpus(process.node.warm_workers, process, message.seconds)


def _note_gpus(by_worker: dict[str, tuple[int, ...]], process: Process, seconds: float) -> None:
    """Record the GPUs on which a worker will hold values while it is idle. With 0 seconds it holds none."""
    if process.lease and seconds:
        by_worker[process.id] = tuple(index for index, _ in process.lease.grant.gpus)
    else:
        by_worker.pop(process.id, None)


def cool(state: SchedulerState, asker: Process, message: m.Cool) -> None:
    process = state.processes.get(message.process)
    if process and process.node and process.owner is asker.owner:
        state.send(process.id, message)


def tell_if_kept(state: SchedulerState, node: Node, process_id: str, reason: str) -> None:
    """Its owner must know that it has ended before the work that needed it fails."""
    if node.kept_workers.pop(process_id, None) is not None:
        state.send(node.processes[process_id].owner.id, m.KeptWorkerEnded(process_id, reason))


def expel(state: SchedulerState, process: Process, reason: str) -> None:
    """Have its node kill a worker. The node's other work goes on."""
    process.is_expelled = True
    state.send(process.id, m.Stop(reason))


def worker_exited(state: SchedulerState, node: Node, message: m.Exited) -> None:
    tell_if_kept(state, node, message.process, message.reason)
    node.warm_workers.pop(message.process, None)
    lease = state.leases.get(message.lease)
    if lease and lease.node is node:
        error, reason = message.error, message.reason
        if lease.state is LeaseState.KILLING:
            # A lease is also killed when its actor ends, but then no work is left to hear this reason.
            error, reason = "WorkerLostError", "was stopped, as its placement group lost a node."
        lease_lost(state, lease, error, reason, message.started)
    if process := node.processes.pop(message.process, None):
        clients.forget_process(state, process)


def lease_lost(state: SchedulerState, lease: Lease, error: str, reason: str, started: list[str]) -> None:
    for task in lease.running:
        if task.id in started:
            leases.record(state, lease, task, state.now - lease.start_of(task), has_error=True)
    if lease.actor:
        actors.lost(state, lease.actor, lease, error, reason, started)
    else:
        tasks.lost(state, lease, error, reason, started)
