"""Putting ready work in the queue of its shape, and failing what could never run."""

from nbcluster.protocol import messages as m
from nbcluster.scheduler import explain, objects, placement
from nbcluster.scheduler.state import Plan, Shape, Stage, State, Task, capital, label

RETURN_GRACE = 20.0
"""Seconds that accepted work waits for a lost node to come back, if no other node could hold it."""
_IDLE_SHAPE = 5.0


def shape_of(state: State, plan: Plan, grace: float = 0.0) -> Shape:
    shape = plan.shape
    if shape is None or shape.retired:
        key = (plan.owner, plan.template.kind, plan.depth, plan.request)
        shape = state.shapes.get(key)
        if shape is None:
            shape = state.shapes[key] = Shape(plan.owner, plan.template.kind, plan.depth, plan.request)
            shape.candidates = dict.fromkeys(placement.places(state, plan.request))
            if not placement.is_feasible(state, shape):
                shape.doomed_at = state.now + grace
        plan.shape = shape
    shape.used = state.now
    return shape


def refuse(state: State, task: Task, shape: Shape) -> None:
    text = explain.impossible(state, shape, capital(label(task.plan)))
    objects.settle(state, task, m.failure("UnschedulableError", text))


def _rivals(state: State, shape: Shape) -> list[str]:
    """The nodes that a request's `gpu_ids` could mean, if there are several."""
    nodes = placement.gpu_nodes(state, shape.request) if shape.request.gpu_ids else []
    return nodes if len(nodes) > 1 else []


def would_refuse(state: State, plan: Plan) -> bool:
    group = state.groups.get(plan.request.group)
    if plan.request.group and (group is None or group.state == "removed"):
        return True
    shape = shape_of(state, plan)
    return shape.doomed_at is not None or bool(_rivals(state, shape))


def enqueue(state: State, task: Task, front: bool = False) -> None:
    shape = shape_of(state, task.plan)
    if shape.doomed_at is not None and (shape.doomed_at <= state.now or not front):
        refuse(state, task, shape)
        return
    if shape.request.gpu_ids and not front and (nodes := _rivals(state, shape)):
        text = explain.ambiguous(shape, nodes, capital(label(task.plan)))
        objects.settle(state, task, m.failure("UnschedulableError", text))
        return
    task.stage, task.lease = Stage.QUEUED, None
    if not shape.queue:
        state.waiting[shape] = state.woken[shape] = None
    if front:
        shape.queue.appendleft(task)
    else:
        shape.queue.append(task)


def first(state: State, shape: Shape) -> Task | None:
    """The task at the head of a queue. Cancelled ones are dropped here, not searched for."""
    queue = shape.queue
    while queue:
        if queue[0].stage is Stage.QUEUED:
            return queue[0]
        queue.popleft()
    state.waiting.pop(shape, None)
    return None


def reconsider(state: State, shape: Shape, grace: float = 0.0) -> None:
    """The nodes, pools or bundles have changed: find this shape's places anew."""
    shape.candidates = dict.fromkeys(placement.places(state, shape.request))
    state.woken[shape] = None
    if placement.is_feasible(state, shape):
        shape.doomed_at = None
    elif shape.doomed_at is None:
        shape.doomed_at = state.now + (0 if shape.request.node else grace)
    _fail_if_doomed(state, shape)


def reconsider_all(state: State, grace: float = 0.0) -> None:
    for shape in list(state.shapes.values()):
        if shape.queue or shape.leases:
            reconsider(state, shape, grace)
        else:
            retire(state, shape)


def _fail_if_doomed(state: State, shape: Shape) -> None:
    if shape.doomed_at is not None and shape.doomed_at <= state.now:
        while task := first(state, shape):
            refuse(state, task, shape)


def retire(state: State, shape: Shape) -> None:
    if not shape.retired:
        shape.retired = True
        shape.candidates = {}
        del state.shapes[shape.owner, shape.kind, shape.depth, shape.request]
        for capacity in placement.places(state, shape.request):
            capacity.watchers.pop(shape, None)


def tick(state: State) -> None:
    for shape in list(state.shapes.values()):
        _fail_if_doomed(state, shape)
        if not first(state, shape) and not shape.leases and state.now - shape.used > _IDLE_SHAPE:
            retire(state, shape)
