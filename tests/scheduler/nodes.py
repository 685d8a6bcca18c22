"""A simulated node. It keeps books of its own, to catch a wrong grant that the scheduler's would hide."""

from collections import Counter, deque
from dataclasses import dataclass, field

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from tests.scheduler import stores
from tests.scheduler.processes import Frame, Process


@dataclass(eq=False)
class NodeLease:
    order: m.Open
    worker: Process
    queue: deque = field(default_factory=deque)
    running: dict = field(default_factory=dict)
    interrupted: set = field(default_factory=set)
    last_call: dict = field(default_factory=dict)
    last_result: tuple = ("", None)
    has_lent: bool = False
    dying: bool = False


class Node:
    def __init__(self, world, spec, submitted, judge=lambda *_: None):
        self.world, self.spec, self.submitted, self.judge = world, spec, submitted, judge
        self.id = world.name("node")
        self.leases, self.workers, self.task_specs = {}, {}, {}
        self.idle = []
        self.alive = True
        self.store = stores.Store(world, self.send)
        world.connect(self, "node")
        self.send(m.Join(spec))

    def send(self, message):
        if self.alive:
            self.world.to_head(self.id, message)

    def leave(self, reason, may_return=False, lingering=0.0):
        """With `lingering`, the head gives it up while it still works and sends, as in a partition."""

        def end():
            self.alive = False
            for worker, _ in self.workers.values():
                worker.frames.clear()

        if self.id in self.world.peers:
            self.world.disconnect(self.id, reason, may_return)
            self.world.after(lingering, end) if lingering else end()

    def freeze(self, seconds):
        """It goes on with what it is sent, but nothing is heard from it. After that long it is lost."""
        self.world.connections[self.id].is_mute = True
        self.world.after(seconds, lambda: self.leave("it was silent"))

    def receive(self, message):
        lease = self.leases.get(getattr(message, "lease", ""))
        match message:
            case m.TaskSpec():
                self.task_specs[message.id] = message
            case m.Open():
                self._open(message)
            case m.Run() if lease:
                lease.queue.append((message, self.task_specs[message.task_spec]))
                self.world.seen["sent ahead"] += len(lease.queue) > 1 and not lease.order.actor
                self.world.after(self.world.rng.choice([0, 0, 0.02]), lambda: self._take(lease))
            case m.Recall() if lease:
                self._recall(lease)
            case m.Interrupt() if lease:
                self._interrupt(lease, message)
            case m.Close(kill=True) if lease:
                self.kill(lease)
            case m.Close() if lease:
                assert not lease.running and not lease.queue, "a lease with work was closed"
                del self.leases[message.lease]
                self.idle.append(lease.worker)
                if lease.dying:
                    self._exited(lease.worker)
            case m.Relay() if message.process in self.workers:
                self.workers[message.process][0].receive(message.message)
            case m.Forget() if not self.task_specs.pop(message.id, None):
                for worker in [worker for worker in self.idle if self.workers[worker.id][1] == message.id]:
                    self._exited(worker)
                self.store.receive(message)
            case m.Replicate() | m.Read():
                self.store.receive(message)
            case m.Stop():
                self.leave(message.reason)

    def _open(self, order):
        worker = next((each for each in self.idle if self.workers[each.id][1] == order.client), None)
        if worker and not order.actor:
            self.idle.remove(worker)
        else:
            name = self.world.name("worker")
            worker = Process(
                self.world, name, lambda it: self.send(m.Relay(name, it)), self.submitted, self.judge
            )
            worker.store, worker.node_name = self.store, self.spec.name
            self.workers[name] = worker, order.client
        lease = self.leases[order.lease] = NodeLease(order, worker)

        def lent(blocked):
            lease.has_lent = True
            self.world.seen["CPUs lent"] += 1
            blocked.forever = blocked.forever and order.request.concurrency <= 1
            worker.send(blocked)

        worker.lent = lent
        self._audit(order)
        self.send(m.Opened(order.lease, worker.id, int(order.lease)))

    def _audit(self, order):
        spec, request = self.spec, order.request
        assert request.node in ("", spec.name) and set(request.labels) <= set(spec.labels)
        assert len(order.gpus) == request.gpu_count and request.gpu_ids in ((), order.gpus)
        assert set(order.cores) <= set(spec.cores) and (order.cores or not request.cpus)
        total = {"cpus": spec.cpus, "memory": spec.memory, "workers": spec.max_workers or 10**9}
        total |= {gpu.index: UNIT for gpu in spec.gpus} | dict(spec.resources)
        used = Counter()
        for lease in self.leases.values():
            request = lease.order.request
            floats = (
                lease.order.kind in ("task", "cell") and not request.group and not request.reserve_nothing
            )
            cpus = UNIT * floats if request.cpus is None else request.cpus
            used.update(
                cpus=cpus * (not lease.has_lent), memory=request.memory, workers=not request.reserve_nothing
            )
            used.update(dict(request.resources))
            for index in lease.order.gpus:
                share = request.gpu_memory * UNIT // spec.gpus[index].memory
                used[index] += max(share, min(request.gpus, UNIT)) or UNIT
        assert all(used[name] <= total.get(name, 0) for name in used), f"granted twice: {used} of {total}"

    def _take(self, lease):
        concurrency = lease.order.request.concurrency or 1
        while self.alive and lease.queue and len(lease.running) < concurrency and not lease.dying:
            self._begin(lease, *lease.queue.popleft())

    def _begin(self, lease, run, task_spec):
        if run.id in lease.interrupted:
            self.send(m.Done(run.lease, run.id, m.failure(m.CANCELLED, "interrupted")))
            return
        frame = lease.running[run.id] = Frame(lease.worker, run.id, resume=run.resume)
        frame.acquire(*(ref for ref in run.args.refs if ref != run.args.segment))
        task, began = self.submitted.get(run.id.partition(".again")[0]), self.world.now
        stamp = f"{run.id} {self.id} {run.lease}".encode()
        if task and task_spec.actor:
            assert lease.last_call.get(task.caller, -1) < task.number, "calls ran out of order"
            lease.last_call[task.caller] = task.number

        def program(frame):
            if failure := (yield from self._load_inputs(lease, frame, run, task_spec)):
                return failure
            if task:
                self._count_start(task, task_spec, stamp)
            value = (yield from task.program(frame) if task else iter([0.1])) or m.Value()
            value.data = stamp + value.data
            if task and value.segment:
                task.was_large = True
            return value

        def ended(value):
            self._finish(lease, frame, value, self.world.now - began)

        lease.worker.start(frame, program, ended)

    def _load_inputs(self, lease, frame, run, task_spec):
        """Returns the outcome of work that cannot begin."""
        for dep, value in run.deps:
            if value.error == m.NOT_HANDED_ON:
                last, result = lease.last_result
                is_kept = last == dep and not (result.error or result.refs)
                self.world.seen[f"a result was {'' if is_kept else 'not '}handed on"] += 1
                if not is_kept:
                    return m.Value(error=m.NOT_HANDED_ON)
                if known := self.submitted.get(dep):
                    known.fed = self.id, run.id
        for dep, value in run.deps:
            if value.error == m.NOT_HANDED_ON:
                continue
            if value.error and value.error != m.INPUT_LOST:
                assert value.error == "ObjectLostError", "it started without an input"
                return m.Value(error=m.RAISED, note=value.note)
            if not value.error and (yield from stores.load(frame, dep, value)):
                continue
            if task_spec.kind == "task":
                self.world.seen["a task went back for a lost input"] += 1
                return m.Value(segment=value.segment, error=m.INPUT_LOST, note="It is gone.")
            self.world.seen["work waited in its worker for a lost input"] += 1
            if not (yield from stores.get(frame, dep)):
                return m.Value(error=m.RAISED, note="ObjectLostError: It is gone.")
        return None

    def _count_start(self, task, task_spec, stamp):
        task.starts += 1
        # A run that only makes a stream's lost items again does not give the stream its end.
        if self.id in self.world.state.nodes and b".again" not in stamp:
            task.latest_start = stamp
        kind = f"streaming {task_spec.kind}" if task_spec.streams else task_spec.kind
        assert task.starts <= 1 + task.repeats, f"a {kind} ran {task.starts} times, too often: {stamp}"
        if self.world.connections[self.id].is_mute and not task.repeats:
            self.world.seen[f"ran unheard, and must not run again: {kind}"] += 1

    def _finish(self, lease, frame, value, seconds):
        del lease.running[frame.task]
        lease.last_result = frame.task, value
        self.send(m.Done(lease.order.lease, frame.task, value, seconds))
        frame.drop(*list(frame.held))
        self.world.after(0, lambda: self._take(lease))

    def _recall(self, lease):
        taken = [run.id for run, _ in lease.queue]
        lease.queue.clear()
        self.world.seen["taken back"] += len(taken)
        self.send(m.Returned(lease.order.lease, taken))

    def _interrupt(self, lease, message):
        if message.id not in lease.running and all(run.id != message.id for run, _ in lease.queue):
            return
        if not lease.order.actor:
            self._recall(lease)
        frame = lease.running.get(message.id)
        if frame is None:
            lease.interrupted |= {message.id} if lease.order.actor else set()
        elif message.how == "kill" or (not lease.order.actor and self.world.chance(0.2)):
            self.kill(lease, m.CANCELLED)
        elif not lease.dying:
            lease.worker.stop(frame)
            self._finish(lease, frame, m.failure(m.CANCELLED, "interrupted"), 0.0)

    def kill(self, lease, error="WorkerLostError"):
        """The worker stops at once, and the node finds out a little later."""

        def reap():
            if self.leases.pop(lease.order.lease, None):
                del self.workers[lease.worker.id]
                self.send(m.Exited(lease.worker.id, lease.order.lease, error, "died.", list(lease.running)))

        if not lease.dying:
            lease.dying = True
            lease.worker.frames.clear()
            self.world.after(self.world.rng.uniform(0, 0.1), reap)

    def _exited(self, worker):
        self.idle.remove(worker)
        del self.workers[worker.id]
        self.send(m.Exited(worker.id, "", "WorkerLostError", "was stopped.", []))
