"""The real scheduler with scripted nodes and a clock that the caller moves, for clusters of any size."""

import heapq
import itertools
import math
import threading
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from nbcluster.api import config, session
from nbcluster.client.client import Client
from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import ACTOR_OPTIONS, parse_bundle, parse_request
from nbcluster.scheduler.scheduler import ClientJoined, PeerLeft, Scheduler

GB = 10**9
FOREVER = math.inf


class ScriptedCluster(Client):
    """It is also the client, so the panel can read it as it reads any cluster."""

    def __init__(self):
        super().__init__("notebook", session.frontend)
        self.scheduler = Scheduler()
        self.now = 1000.0
        self.log = "joined\n"
        self.silent = False
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._scripts = {}
        self._endings = []
        self._workers = {}
        self._pids = itertools.count(41200, 7)
        self._idle = {}
        self._starts = defaultdict(dict)
        self._busy_until = defaultdict(float)
        for client in ("notebook", "colleague"):
            self._handle(client, ClientJoined())

    @contextmanager
    def adopted(self):
        before = session.active
        session.active = session.Session(self, config.Config(), cluster_file=Path("lab.json"))
        try:
            yield self
        finally:
            session.active = before

    def send(self, message):
        if not self.silent:
            self._handle("notebook", [message])

    def receive(self, messages):
        super().receive([each for each in messages if not isinstance(each, m.Notice)])

    def snapshot(self, node_filter=""):
        return self.ask(m.GetSnapshot(node_filter))

    def join(self, name, cpus=4, gpus=0, model="NVIDIA A100", memory=64 * GB, simulated=False, **spec):
        devices = tuple(m.Gpu(index, f"GPU-{index}", model, 80 * GB, simulated) for index in range(gpus))
        self._handle(
            name, [m.Join(m.NodeSpec(name, cpus * UNIT, tuple(range(cpus)), memory, devices, **spec))]
        )

    def lose(self, name, reason="it stopped answering"):
        self._handle(name, PeerLeft(reason))

    def say(self, node, text):
        self._handle(node, [m.Logged(text)])

    def report(self, node, **usage):
        self._handle(node, [m.Usage(**usage)])

    def submit(self, title, count=1, kind="task", origin="In[1]", seconds=FOREVER, **options):
        """Returns the first one's id. `seconds` and `fails=` may be functions of a running number."""
        sender, actor = options.pop("by", "notebook"), options.pop("actor", "")
        fails, group = options.pop("fails", ""), options.pop("group", "")
        bundles = tuple(map(parse_bundle, options.pop("bundles", ())))
        request = replace(parse_request(options, ACTOR_OPTIONS), group=group)
        if bundles:
            request = replace(request, bundles=bundles, strategy="spread")
        method = title.rpartition(".")[2] if "." in title else "unnamed"
        task_spec = m.TaskSpec(
            f"{sender}-t{next(self._ids)}", kind, title, request, actor=actor, method=method, origin=origin
        )
        instant = kind in ("actor", "workspace") and seconds == FOREVER
        self._scripts[task_spec.id] = (0 if instant else seconds, fails, itertools.count())
        submits = [m.Submit(f"{sender}-s{next(self._ids)}", task_spec.id, m.Value()) for _ in range(count)]
        self._handle(sender, [task_spec, *submits])
        self.advance(0)
        return submits[0].id

    def advance(self, seconds):
        until = self.now + seconds
        while self._endings and self._endings[0][0] <= until:
            self.now, _, node, done = heapq.heappop(self._endings)
            self._handle(node, [done])
        self.now = until

    def _handle(self, sender, event):
        with self._lock:
            events = [(sender, event)]
            while events:
                for each in events:
                    self.scheduler.handle(*each, self.now)
                commands = self.scheduler.commands()
                self.receive(commands.pop("notebook", ()))
                events = [
                    (node, replies)
                    for node, messages in commands.items()
                    if (replies := [reply for message in messages for reply in self._obey(node, message)])
                ]

    def _obey(self, node, message):
        if isinstance(message, m.Open):
            idle = self._idle.setdefault((node, message.gpus), [])
            pid = idle.pop() if idle else next(self._pids)
            self._workers[message.lease] = pid, idle
            yield m.Opened(message.lease, f"worker{pid}", pid)
        elif isinstance(message, m.Close):
            pid, idle = self._workers.pop(message.lease)
            if message.kill:
                started = [task for task, at in self._starts[message.lease].items() if at <= self.now]
                yield m.Exited(f"worker{pid}", message.lease, "WorkerLostError", "was killed.", started)
            else:
                idle.append(pid)
        elif isinstance(message, m.Interrupt):
            seconds = max(0, self.now - self._starts[message.lease][message.id])
            yield m.Done(message.lease, message.id, m.failure(m.CANCELLED, "It was cancelled."), seconds)
        elif isinstance(message, m.Ask):
            yield m.Answer(message.id, m.encode(self.log))
        elif isinstance(message, m.Run):
            *script, numbers = self._scripts[message.task_spec]
            number = next(numbers)
            seconds, failure = (each(number) if callable(each) else each for each in script)
            value = m.failure(m.RAISED, failure) if failure else m.Value()
            done = m.Done(message.lease, message.id, value, seconds)
            start = self._starts[message.lease][message.id] = max(self.now, self._busy_until[message.lease])
            end = self._busy_until[message.lease] = start + seconds
            heapq.heappush(self._endings, (end, next(self._ids), node, done))
