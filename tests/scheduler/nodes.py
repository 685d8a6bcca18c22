"""A simulated node. It keeps books of its own, to catch a wrong grant that the scheduler's would hide."""

from collections import Counter, deque
from dataclasses import dataclass, field

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.scheduler.machine import PeerLeft
from tests.scheduler.processes import Frame, Process


@dataclass(eq=False)
class Post:
    order: m.Open
    worker: Process
    queue: deque = field(default_factory=deque)
    running: dict = field(default_factory=dict)
    interrupted: set = field(default_factory=set)
    last_call: dict = field(default_factory=dict)
    has_lent: bool = False
    dying: bool = False


class Node:
    def __init__(self, world, spec, jobs, judge=lambda *_: None):
        self.world, self.spec, self.jobs, self.judge = world, spec, jobs, judge
        self.id = world.name("node")
        self.posts, self.workers, self.templates = {}, {}, {}
        self.idle = []
        self.alive = True
        world.peers[self.id] = self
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

        if self.world.peers.pop(self.id, None):
            self.world.to_head(self.id, PeerLeft(reason, may_return))
            self.world.after(lingering, end) if lingering else end()

    def receive(self, message):
        post = self.posts.get(getattr(message, "lease", ""))
        match message:
            case m.Template():
                self.templates[message.id] = message
            case m.Open():
                self._open(message)
            case m.Run() if post:
                post.queue.append((message, self.templates[message.template]))
                self.world.seen["sent ahead"] += len(post.queue) > 1 and not post.order.actor
                self.world.after(self.world.rng.choice([0, 0, 0.02]), lambda: self._take(post))
            case m.Recall() if post:
                self._recall(post)
            case m.Interrupt() if post:
                self._interrupt(post, message)
            case m.Close(kill=True) if post:
                self.kill(post)
            case m.Close() if post:
                assert not post.running and not post.queue, "a lease with work was closed"
                del self.posts[message.lease]
                self.idle.append(post.worker)
                if post.dying:
                    self._exited(post.worker)
            case m.Relay() if message.process in self.workers:
                self.workers[message.process][0].receive(message.message)
            case m.Forget() if not self.templates.pop(message.id, None):
                for worker in [worker for worker in self.idle if self.workers[worker.id][1] == message.id]:
                    self._exited(worker)
            case m.Replicate():
                self.world.seen["a value moved off a draining node"] += 1
                self.world.after(0.05, lambda: self.send(m.Copied(message.segment)))
            case m.Stop():
                self.leave(message.reason)

    def _open(self, order):
        worker = next((each for each in self.idle if self.workers[each.id][1] == order.client), None)
        if worker and not order.actor:
            self.idle.remove(worker)
        else:
            name = self.world.name("worker")
            worker = Process(self.world, name, lambda it: self.send(m.Relay(name, it)), self.jobs, self.judge)
            self.workers[name] = worker, order.client
        post = self.posts[order.lease] = Post(order, worker)

        def lent(blocked):
            post.has_lent = True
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
        for post in self.posts.values():
            request = post.order.request
            floats = post.order.kind == "task" and not request.group and not request.reserve_nothing
            cpus = UNIT * floats if request.cpus is None else request.cpus
            used.update(
                cpus=cpus * (not post.has_lent), memory=request.memory, workers=not request.reserve_nothing
            )
            used.update(dict(request.resources))
            for index in post.order.gpus:
                share = request.gpu_memory * UNIT // spec.gpus[index].memory
                used[index] += max(share, min(request.gpus, UNIT)) or UNIT
        assert all(used[name] <= total.get(name, 0) for name in used), f"granted twice: {used} of {total}"

    def _take(self, post):
        lanes = post.order.request.concurrency or 1
        while self.alive and post.queue and len(post.running) < lanes and not post.dying:
            self._begin(post, *post.queue.popleft())

    def _begin(self, post, run, template):
        if run.id in post.interrupted:
            self.send(m.Done(run.lease, run.id, m.failure(m.CANCELLED, "interrupted")))
            return
        frame = post.running[run.id] = Frame(post.worker, run.id)
        stamp = f"{self.id} {run.lease}".encode()
        if job := self.jobs.get(run.id):
            job.starts += 1
            if self.id in self.world.state.nodes:
                job.latest_start = stamp
            once = template.kind == "task" and not template.request.retries
            assert not once or job.starts == 1, f"{run.id} ran twice without a retry"
            if template.kind == "call":
                assert post.last_call.get(job.caller, -1) < job.number, "calls ran out of order"
                post.last_call[job.caller] = job.number
        assert all(value and not value.error for _, value in run.deps), "it started without an input"
        frame.acquire(*(ref for ref in run.args.refs if ref != run.args.segment))
        began = self.world.now

        def ended(value):
            value = value or m.Value()
            value.data = stamp
            self._finish(post, frame, value, self.world.now - began)

        post.worker.start(frame, job.program if job else lambda _: iter([0.1]), ended)

    def _finish(self, post, frame, value, seconds):
        del post.running[frame.task]
        self.send(m.Done(post.order.lease, frame.task, value, seconds))
        frame.drop(*list(frame.held))
        self.world.after(0, lambda: self._take(post))

    def _recall(self, post):
        taken = [run.id for run, _ in post.queue]
        post.queue.clear()
        self.world.seen["taken back"] += len(taken)
        self.send(m.Returned(post.order.lease, taken))

    def _interrupt(self, post, message):
        if message.id not in post.running and all(run.id != message.id for run, _ in post.queue):
            return
        if not post.order.actor:
            self._recall(post)
        frame = post.running.get(message.id)
        if frame is None:
            post.interrupted |= {message.id} if post.order.actor else set()
        elif message.kill or (not post.order.actor and self.world.chance(0.2)):
            self.kill(post, m.CANCELLED)
        elif not post.dying:
            post.worker.stop(frame)
            self._finish(post, frame, m.failure(m.CANCELLED, "interrupted"), 0.0)

    def kill(self, post, error="WorkerLostError"):
        """The worker stops at once, and the node finds out a little later."""

        def reap():
            if self.posts.pop(post.order.lease, None):
                del self.workers[post.worker.id]
                self.send(m.Exited(post.worker.id, post.order.lease, error, "died.", list(post.running)))

        if not post.dying:
            post.dying = True
            post.worker.frames.clear()
            self.world.after(self.world.rng.uniform(0, 0.1), reap)

    def _exited(self, worker):
        self.idle.remove(worker)
        del self.workers[worker.id]
        self.send(m.Exited(worker.id, "", "WorkerLostError", "was stopped.", []))
