"""Deciding what runs next. It runs once after each batch of events, over only what they changed."""

import heapq

from nbcluster.scheduler import actors, crowds, groups, leases, placement, queues, starvation
from nbcluster.scheduler.capacity import Capacity, Grant
from nbcluster.scheduler.state import Lease, Owner, Shape, Stage, State, Task

AHEAD_SECONDS = 0.02
"""A worker is sent about this much work ahead, so that it never waits for the head."""
MOST_AHEAD = 512
_STALLED = 0.1


def dispatch(state: State) -> None:
    refill = []
    touched, state.touched = state.touched, {}
    for lease in touched:
        if lease.actor:
            state.called[lease.actor] = None
        elif not lease.closing:
            if _may_continue(state, lease):
                refill.append(lease)
            elif not lease.tasks:
                leases.close(state, lease)
            leases.note_load(state, lease)
    while state.woken:
        woken, state.woken = state.woken, {}
        refill += _place_all(state, woken)
        for shape in woken:
            _take_back_for(state, shape)
        if state.hold:
            starvation.drop_if_served(state)
    for lease in refill:
        _send_ahead(state, lease)
    if state.called:
        called, state.called = state.called, {}
        for actor in called:
            actors.send_calls(state, actor)


def _may_continue(state: State, lease: Lease) -> bool:
    """Whether a lease may take more of its queue. If other work waits, it ends and competes again."""
    shape = lease.shape
    task = queues.first(state, shape)
    if task is None or len(state.waiting) > 1 or lease.node.state != "ready" or shape.request.single_use:
        return False
    if shape.kind != "task" or lease.capacity.free.get("cpus", 0) < 0:
        return False
    if shape.request.group and state.groups[shape.request.group].state != "ready":
        return False
    if any(other.request.priority > shape.request.priority for other in state.loaded):
        return False
    if not lease.tasks:
        if _home(state, task) not in (None, lease.node.capacity):
            return False
        leases.send(state, lease, shape.queue.popleft())
    return True


def _place_all(state: State, shapes: dict[Shape, None]) -> list[Lease]:
    """Highest priority first, then owners in turn; within an owner the deepest, then the oldest."""
    lines: dict[Owner, list[tuple[int, int, int, Shape]]] = {}
    for shape in shapes:
        if task := queues.first(state, shape):
            heapq.heappush(lines.setdefault(shape.owner, []), _rank(shape, task))
    opened: list[Lease] = []
    while lines:
        owner = min(lines, key=lambda each: (lines[each][0][0], each.turn))
        line = lines[owner]
        shape = heapq.heappop(line)[-1]
        task = queues.first(state, shape)
        if task and _place(state, shape, task, opened):
            if state.hold and state.hold.task is task:
                starvation.drop_if_served(state)
            if task := queues.first(state, shape):
                heapq.heappush(line, _rank(shape, task))
        if not line:
            del lines[owner]
    return opened


def _rank(shape: Shape, task: Task) -> tuple[int, int, int, Shape]:
    return -shape.request.priority, -shape.depth, task.order, shape


def _home(state: State, task: Task) -> Capacity | None:
    """The node that has the task's largest input."""
    if not task.args.refs or len(state.nodes) < 2:
        return None
    values = (entry.value for ref in task.args.refs if (entry := state.entries.get(ref)))
    names = [task.args.segment, *(value.segment for value in values if value)]
    segments = [state.segments[name] for name in names if name in state.segments]
    if not segments:
        return None
    stores = max(segments, key=lambda segment: segment.size).stores
    return next((state.nodes[store].capacity for store in stores if store in state.nodes), None)


def try_fit(state: State, shape: Shape, task: Task, capacity: Capacity) -> Grant | str:
    """The grant, or what stands in its way: a resource, `workers`, `crowd`, `hold` or `node`."""
    node = capacity.node
    # A new node runs only its `on_join` functions, one at a time, in the order that they were added.
    open_to_it = node.state == "ready" or task.id == next(iter(node.preparing), None)
    if not open_to_it and not (node.alive and capacity.is_bundle):
        return "node"
    grant = capacity.fit(shape.request, shape.default_cpus)
    if isinstance(grant, str):
        return grant
    if not placement.has_worker_room(node, shape.request):
        return "workers"
    if crowds.is_crowded(shape, node, grant):
        return "crowd"
    if state.hold and state.hold.node is node and starvation.binds(state.hold, shape, task):
        grant = starvation.beside_hold(state.hold, capacity).fit(shape.request, shape.default_cpus)
        return "hold" if isinstance(grant, str) else grant
    return grant


def _find_room(state: State, shape: Shape, task: Task) -> tuple[Capacity, Grant] | None:
    candidates = shape.candidates
    home = _home(state, task)
    while candidates:
        capacity = home if home in candidates and home else next(iter(candidates))
        grant = try_fit(state, shape, task, capacity)
        del candidates[capacity]
        if not isinstance(grant, str):
            candidates[capacity] = None  # At the back, so that work spreads over the nodes.
            return capacity, grant
        capacity.watchers[shape] = state.counter
    candidates.clear()  # A dict that was emptied key by key stays slow to iterate.
    return None


def _place(state: State, shape: Shape, task: Task, opened: list[Lease]) -> bool:
    if shape.kind == "group":
        return _place_group(state, shape, task)
    room = _find_room(state, shape, task)
    if room is None:
        return False
    shape.queue.popleft()
    lease = leases.open_lease(state, shape, task, *room)
    leases.send(state, lease, task)
    opened.append(lease)
    return True


def _place_group(state: State, shape: Shape, task: Task) -> bool:
    if state.groups[task.id].bundles:
        return False  # It is being placed again, and work is still leaving its old bundles.
    everywhere = placement.places(state, shape.request)
    usable = [capacity for capacity in everywhere if capacity.node.state == "ready"]
    layout = placement.lay_out(shape.request, usable)
    hold = state.hold
    if layout and hold and starvation.binds(hold, shape, task) and hold.node.capacity in dict(layout):
        rest = starvation.beside_hold(hold, hold.node.capacity)
        layout = placement.lay_out(shape.request, [rest if c.node is hold.node else c for c in usable])
        layout = layout and [(place.node.capacity, grant) for place, grant in layout]
    if layout is None:
        for capacity in everywhere:
            capacity.watchers[shape] = state.counter
        return False
    shape.queue.popleft()
    groups.reserve(state, task, layout)
    return True


def _send_ahead(state: State, lease: Lease) -> None:
    shape = lease.shape
    queue, request = shape.queue, shape.request
    if not queue or shape.kind != "task" or not request.retries or request.time_limit or request.single_use:
        return
    if lease.blocked or lease.recalling or lease.closing:
        return
    depth = min(MOST_AHEAD, int(AHEAD_SECONDS / (shape.seconds + 1e-5)))
    if len(lease.tasks) > depth // 2:
        return
    for _ in range(min(depth - len(lease.tasks), -(-len(queue) // len(shape.leases)))):
        task = queue.popleft()
        if task.stage is Stage.QUEUED:
            leases.send(state, lease, task)
    queues.first(state, shape)
    leases.note_load(state, lease)


def _take_back_for(state: State, shape: Shape) -> None:
    """Recall tasks that were sent ahead, if they stand before more urgent work or a CPU is idle."""
    if shape.queue:
        for other in state.loaded:
            if other.request.priority < shape.request.priority:
                for lease in other.loaded:
                    leases.recall(state, lease)
    elif shape.loaded:
        lease = max(shape.loaded, key=lambda each: len(each.tasks) * (not each.recalling))
        if lease.current and _find_room(state, shape, lease.current):
            leases.recall(state, lease)


def tick(state: State) -> None:
    """Tasks that were sent ahead of one that turns out to be long go back to their queue."""
    for shape in state.loaded:
        for lease in shape.loaded:
            if state.now - lease.progressed > _STALLED:
                shape.seconds = max(shape.seconds, state.now - lease.progressed)
                leases.recall(state, lease)
