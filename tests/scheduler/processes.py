"""Simulated clients and workers. A program is a generator that yields seconds to sleep, or a Wait."""

import itertools
from dataclasses import dataclass, field

from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.scheduler.scheduler import ClientJoined, PeerLeft


@dataclass
class Wait:
    ids: list
    count: int | None = None
    timeout: float | None = None


@dataclass
class SimulatedTask:
    """What a task's arguments would say."""

    name: str
    request: Request
    program: object
    """Takes the Frame that it runs in."""
    caller: object
    number: int
    starts: int = 0
    latest_start: bytes = b""


@dataclass(eq=False)
class Frame:
    """One run of a program, and the Refs that it holds."""

    process: "Process"
    task: str = ""
    held: list = field(default_factory=list)
    steps: object = None
    wait: Wait | None = None
    ended: object = None

    def _new(self):
        self.held.append(made := self.process.new_id())
        self.process.counts[made] = 1
        return made

    def acquire(self, *ids):
        for each in ids:
            self.held.append(each)
            self.process.counts[each] = self.process.counts.get(each, 0) + 1
            if self.process.counts[each] == 1:
                self.process.send(m.Acquire(each))

    def drop(self, *ids):
        for each in ids:
            self.held.remove(each)
            self.process.counts[each] -= 1
            if not self.process.counts[each]:
                self.process.send(m.Release([each]))

    def value(self, refs=(), store=None):
        if store is None:
            return m.Value(refs=tuple(refs))
        segment = self._new()
        self.process.send(m.Announce(segment, 10**6, store))
        return m.Value(refs=(*refs, segment), segment=segment)

    def put(self, value):
        self.process.send(m.Put(made := self._new(), value))
        return made

    def define(self, kind, name, request, actor=""):
        made, tag = self._new(), f"{self.process.id}-0"
        refs = (actor,) * bool(actor)
        self.process.send(
            m.TaskSpec(made, kind, name, request, actor=actor, tag=tag, parent=self.task, refs=refs)
        )
        return made

    def submit(self, kind, name, request, program=None, deps=(), refs=(), actor="", count=1):
        process, task_spec = self.process, self.define(kind, name, request, actor)
        made = [self._new() for _ in range(count)]
        for each in made:
            process.submitted[each] = SimulatedTask(name, request, program, self, len(process.submitted))
            process.unsettled.add(each)
            process.send(
                m.Submit(each, task_spec, m.Value(refs=tuple(dict.fromkeys((*deps, *refs)))), tuple(deps))
            )
        self.drop(task_spec)
        return made

    def ask(self, query):
        """For `yield from`. None if the head knows no such thing."""
        process = self.process
        process.send(m.Ask(question := process.new_id(), query))
        while question not in process.answers:
            yield 0.005
        answer = process.answers.pop(question)
        assert not answer.error or isinstance(query, m.FindActor), f"{query}: {answer.error}"
        return None if answer.error else query.decode_answer(answer.data)


class Process:
    """`judge` sees every outcome. `submitted` is shared by the whole cluster."""

    def __init__(self, world, name, send, submitted, judge):
        self.world, self.id, self.send, self.submitted, self.judge = world, name, send, submitted, judge
        self.counts, self.outcomes, self.answers = {}, {}, {}
        self.unsettled = set()
        self.frames = []
        self.lent = None
        """Called with a Blocked, in a worker."""
        self._numbers = itertools.count(1)
        self._watched = set()

    def new_id(self):
        return f"{self.id}-{next(self._numbers)}"

    def start(self, frame, program, ended=lambda result: None):
        frame.steps, frame.ended = program(frame), ended
        self.frames.append(frame)
        self._advance(frame)

    def stop(self, frame):
        self.frames.remove(frame)
        if frame.wait and self.lent:
            self.lent(m.Blocked([]))

    def _advance(self, frame):
        if frame not in self.frames:
            return
        try:
            step = next(frame.steps)
        except StopIteration as stop:
            self.frames.remove(frame)
            frame.ended(stop.value)
            return
        if not isinstance(step, Wait):
            self.world.after(step, lambda: self._advance(frame))
        elif (missing := self._missing(step)) <= 0:
            self.world.after(0, lambda: self._advance(frame))
        else:
            frame.wait = step
            ids = [each for each in dict.fromkeys(step.ids) if each not in self.outcomes]
            if foreign := [each for each in ids if each not in self.unsettled and each not in self._watched]:
                self._watched.update(foreign)
                self.send(m.Watch(foreign))
            if self.lent:
                self.lent(m.Blocked(ids, missing, step.timeout is None))
            if step.timeout is not None:
                self.world.after(step.timeout, lambda: self._resume(frame, step))

    def _missing(self, wait):
        return (wait.count or len(set(wait.ids))) - len(self.outcomes.keys() & wait.ids)

    def _resume(self, frame, wait):
        if frame.wait is wait and frame in self.frames:
            frame.wait = None
            if self.lent:
                self.lent(m.Blocked([]))
            self._advance(frame)

    def receive(self, message):
        if isinstance(message, m.Answer):
            self.answers[message.id] = message
        elif isinstance(message, m.Settled):
            assert message.id not in self.outcomes, f"{message.id} settled twice"
            self.judge(message.id, message.value)
            self.outcomes[message.id] = message.value
            self.unsettled.discard(message.id)
            for frame in list(self.frames):
                if frame.wait and self._missing(frame.wait) <= 0:
                    self._resume(frame, frame.wait)


class Client(Process):
    def __init__(self, world, submitted, judge=lambda *_: None):
        name = world.name("client")
        super().__init__(world, name, lambda message: world.to_head(name, message), submitted, judge)
        world.peers[name] = self
        world.to_head(name, ClientJoined())

    def leave(self):
        if self.world.peers.pop(self.id, None):
            self.frames.clear()
            self.world.to_head(self.id, PeerLeft("it ended"))
