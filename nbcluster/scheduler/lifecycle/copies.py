"""Copying segments in the background: off a node that drains, and to a second place as a backup."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import show_size
from nbcluster.protocol.states import NodeState
from nbcluster.scheduler.lifecycle import objects
from nbcluster.scheduler.state.records import Node, Process, Segment
from nbcluster.scheduler.state.scheduler_state import SchedulerState

TRIES = 6
"""They go to different stores in turn, each after twice the pause."""
_FIRST_PAUSE = 0.5
_AT_ONCE = 16
_BYTES_AT_ONCE = 10**9


def back_up(state: SchedulerState, process: Process, message: m.BackUp) -> None:
    owner = process.owner
    for segment_id in sorted(objects.reachable(state, [message.id]) & state.segments.keys()):
        segment = state.segments[segment_id]
        node = state.nodes.get(segment.stores[0]) if segment.stores else None
        if node is None or node.is_embedded or segment.backed_up_for or segment.result:
            continue
        if owner.backed_up + segment.size > message.limit:
            text = (
                f"Only node {node.name} has {message.what} ({show_size(segment.size)}). A second copy would "
                f"pass backup_limit, which is {show_size(message.limit)}."
            )
            state.send(process.id, m.Notice(text))
            continue
        segment.backed_up_for = owner
        owner.backed_up += segment.size
        _queue(state, node, segment_id)


def evacuate(state: SchedulerState, node: Node) -> tuple[bool, bool]:
    """Move what only draining nodes have. Returns whether some still moves, and whether some never will."""
    if node in state.copying:
        return True, False
    stranded = [each for each in node.segments if not _lasting_stores(state, state.segments[each])]
    for segment_id in stranded:
        if state.segments[segment_id].failed_copies < TRIES:
            _queue(state, node, segment_id)
    return node in state.copying, bool(stranded)


def _lasting_stores(state: SchedulerState, segment: Segment) -> list[str]:
    return [store for store in segment.stores if store == m.HEAD or state.nodes[store] not in state.draining]


def _needs_copy(state: SchedulerState, segment: Segment) -> bool:
    stores = _lasting_stores(state, segment)
    if len(stores) != 1 or not segment.backed_up_for:
        return not stores
    return stores[0] != m.HEAD and not state.nodes[stores[0]].is_embedded


def _queue(state: SchedulerState, node: Node, segment_id: str) -> None:
    node.to_copy.append(segment_id)
    state.copying[node] = None


def _target(state: SchedulerState, source: Node, segment: Segment) -> str:
    """The emptiest nodes, then the head's disk. A backup goes to none that would end with its source."""
    nodes = [it for it in state.nodes.values() if it.state is NodeState.READY and it.id not in segment.stores]
    if source not in state.draining:
        machine, job = source.spec.machine, (source.spec.pool, source.spec.job)
        nodes = [it for it in nodes if it.spec.machine != machine]
        nodes = [it for it in nodes if not it.spec.job or (it.spec.pool, it.spec.job) != job]
    nodes.sort(key=lambda node: (node.is_embedded, node.usage.stored))
    targets = [*(node.id for node in nodes[:2]), m.HEAD]
    return targets[segment.failed_copies % len(targets)]


def _advance(state: SchedulerState, node: Node) -> None:
    size = sum(segment.size for each in node.sending if (segment := state.segments.get(each)))
    while node.to_copy and len(node.sending) < _AT_ONCE and (size < _BYTES_AT_ONCE or len(node.sending) < 2):
        segment_id = node.to_copy.popleft()
        segment = state.segments.get(segment_id)
        if segment and segment_id not in node.sending and _needs_copy(state, segment):
            target = node.sending[segment_id] = _target(state, node, segment)
            state.outbox[target].append(m.Replicate(segment_id))
            size += segment.size
    if not (node.to_copy or node.sending or node.resting):
        del state.copying[node]


def copied(state: SchedulerState, store: str, message: m.Copied) -> None:
    """A store has pulled a segment, or has failed to, whether or not it was asked from here."""
    segment_id, segment = message.segment, state.segments.get(message.segment)
    if not message.error:
        objects.add_copy(state, store, segment_id)
    for node in [node for node in state.copying if node.sending.get(segment_id) == store]:
        del node.sending[segment_id]
        if segment and message.error:
            _failed(state, node, segment_id, message.error)
        _advance(state, node)


def _failed(state: SchedulerState, node: Node, segment_id: str, error: str) -> None:
    segment = state.segments[segment_id]
    segment.failed_copies += 1
    if segment.failed_copies < TRIES:
        node.resting[segment_id] = state.now + _FIRST_PAUSE * 2 ** (segment.failed_copies - 1)
    elif node.failed_to_copy is not node.state:
        node.failed_to_copy = node.state
        fate = "It is lost if that node ends."
        if node in state.draining and node.stop_at is None:
            fate = "The node stays until that value's Ref or variable is dropped."
        what = f"A value of {show_size(segment.size)} could not be copied from node {node.name}"
        state.broadcast(m.Notice(f"{what} in {TRIES} tries: {error.rstrip('.')}. {fate}"))


def node_left(state: SchedulerState, gone: Node) -> None:
    """Its segments no longer list it. Copies to it begin anew, and so do the backups that it had."""
    state.copying.pop(gone, None)
    for node in state.copying:
        for segment_id in [each for each, target in node.sending.items() if target == gone.id]:
            del node.sending[segment_id]
            node.to_copy.appendleft(segment_id)
    for segment_id in gone.segments:
        segment = state.segments[segment_id]
        if segment.backed_up_for and segment.stores and segment.stores[0] != m.HEAD:
            _queue(state, state.nodes[segment.stores[0]], segment_id)


def tick(state: SchedulerState) -> None:
    for node in list(state.copying):
        for segment_id in [each for each, due in node.resting.items() if due <= state.now]:
            del node.resting[segment_id]
            node.to_copy.append(segment_id)
        for segment_id in [each for each in node.sending if each not in state.segments]:
            del node.sending[segment_id]
        _advance(state, node)
