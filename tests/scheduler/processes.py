"""Simulated clients and workers. A program is a generator that yields seconds to sleep, or a Wait."""

import itertools
from collections import deque
from dataclasses import dataclass, field

from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from tests.scheduler.stores import SEGMENT_SIZE, store_of


@dataclass
class Wait:
    ids: list
    count: int | None = None
    timeout: float | None = None
    until: object = None
    """A condition to wait for, instead of the outcomes of `ids`."""
    pauses: bool = False


@dataclass
class Inbox:
    """The reader's end of a stream."""

    items: deque = field(default_factory=deque)
    received: int = 0


@dataclass
class SimulatedTask:
    """What a task's arguments would say."""

    name: str
    request: Request
    program: object
    """Takes the Frame that it runs in."""
    caller: object
    number: int
    repeats: int
    """How often it may run again."""
    deps: tuple = ()
    has_failed: bool = False
    fed: tuple = ()
    """The node and the task to which its result was last handed on."""
    starts: int = 0
    latest_start: bytes = b""
    was_large: bool = False


@dataclass(eq=False)
class Frame:
    """One run of a program, and the Refs that it holds."""

    process: "Process"
    task: str = ""
    held: list = field(default_factory=list)
    steps: object = None
    wait: Wait | None = None
    ended: object = None
    resume: m.Resume | None = None
    taken: int = 0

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
            self.process.release(each)

    def value(self, refs=(), store=None, size=0):
        """A large one if `store` is given: a node's name, the head's, or True for this worker's own."""
        process = self.process
        if store is None:
            return m.Value(b" " * size, tuple(refs))
        segment = self._new()
        process.send(m.Announce(segment, SEGMENT_SIZE, process.node_name if store is True else store))
        if store == m.HEAD:
            process.world.head.disk.files[segment] = bytes(SEGMENT_SIZE)
        else:
            (process.store if store is True else store_of(process.world, store)).segments.add(segment)
        return m.Value(refs=(*refs, segment), segment=segment)

    def put(self, value):
        made = self._new()
        value.data = f"{made} ".encode() + value.data
        self.process.send(m.Put(made, value))
        return made

    def define(self, kind, name, request, actor="", streams=False):
        made, tag = self._new(), f"{self.process.id}-0"
        refs = (actor,) * bool(actor)
        self.process.send(
            m.TaskSpec(
                made, kind, name, request, actor=actor, tag=tag, parent=self.task, refs=refs, streams=streams
            )
        )
        return made

    def submit(self, kind, name, request, program=None, deps=(), refs=(), actor="", count=1, task_spec=""):
        process, streams = self.process, hasattr(program, "count")
        if task_spec:
            self.acquire(task_spec)
        task_spec = task_spec or self.define(kind, name, request, actor, streams)
        repeats = request.restarts if kind in ("actor", "workspace") else request.retries
        if actor:
            repeats = process.submitted[actor].request.retries
        made = [self._new() for _ in range(count)]
        for each in made:
            process.submitted[each] = SimulatedTask(
                name, request, program, self, len(process.submitted), repeats, tuple(deps)
            )
            if streams:
                process.inboxes[each] = Inbox()
            process.unsettled.add(each)
            process.send(
                m.Submit(each, task_spec, m.Value(refs=tuple(dict.fromkeys((*deps, *refs)))), tuple(deps))
            )
        self.drop(task_spec)
        return made

    def outcome(self, object_id, timeout=None):
        """For `yield from`. None at the timeout."""
        yield Wait([object_id], timeout=timeout)
        return self.process.outcomes.get(object_id)

    def ask(self, query):
        """For `yield from`. None if the head knows no such thing."""
        process = self.process
        process.send(m.Ask(question := process.new_id(), query))
        yield Wait([], until=lambda: question in process.answers)
        answer = process.answers.pop(question)
        assert not answer.error or isinstance(query, m.FindActor), f"{query}: {answer.error}"
        return None if answer.error else query.decode_answer(answer.data)


class Process:
    """`judge` sees every outcome. `submitted` is shared by the whole cluster."""

    def __init__(self, world, name, send, submitted, judge):
        self.world, self.id, self.send, self.submitted, self.judge = world, name, send, submitted, judge
        self.counts, self.outcomes, self.answers, self.inboxes = {}, {}, {}, {}
        self.store = self.node_name = None
        self.unsettled = set()
        self.frames = []
        self.lent = None
        """Called with a Blocked, in a worker."""
        self._numbers = itertools.count(1)
        self._watched = set()

    def new_id(self):
        return f"{self.id}-{next(self._numbers)}"

    def release(self, object_id):
        self.counts[object_id] -= 1
        if not self.counts[object_id]:
            self.send(m.Release([object_id]))
            if inbox := self.inboxes.get(object_id):
                self.world.seen["an open stream was dropped"] += object_id in self.unsettled
                while inbox.items:
                    self.release(inbox.items.pop())

    def watch(self, ids):
        self._watched.update(ids)
        self.send(m.Watch(ids))

    def start(self, frame, program, ended=lambda result: None):
        frame.steps, frame.ended = program(frame), ended
        self.frames.append(frame)
        self._advance(frame)

    def stop(self, frame):
        self.frames.remove(frame)
        if frame.wait and frame.wait.ids and self.lent:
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
            foreign = [each for each in ids if each not in self.unsettled and each not in self._watched]
            if foreign and not step.until:
                self.watch(foreign)
            if self.lent and step.ids:
                self.lent(m.Blocked(ids or step.ids, missing, step.timeout is None and not step.pauses))
            if step.timeout is not None:
                self.world.after(step.timeout, lambda: self._resume(frame, step))

    def _missing(self, wait):
        if wait.until:
            return int(not wait.until())
        return (wait.count or len(set(wait.ids))) - len(self.outcomes.keys() & wait.ids)

    def _resume(self, frame, wait):
        if frame.wait is wait and frame in self.frames:
            frame.wait = None
            if self.lent and wait.ids:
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
            if message.id in self.inboxes and not message.value.error:
                count = self.submitted[message.id].program.count
                assert self.inboxes[message.id].received == count, f"{message.id} ended without all its items"
        elif isinstance(message, m.Item):
            self._add_item(message)
        elif isinstance(message, m.Taken):
            for frame in self.frames:
                frame.taken = message.count if frame.task == message.id else frame.taken
        elif isinstance(message, m.Notice):
            self.world.notices.append((self.id, message.text))
        for frame in list(self.frames):
            if frame.wait and self._missing(frame.wait) <= 0:
                self._resume(frame, frame.wait)

    def _add_item(self, item):
        inbox = self.inboxes[item.stream]
        assert item.stream in self.unsettled, f"{item.id} came after its stream's end"
        assert item.id == f"{item.stream}.{inbox.received}", f"{item.id} is repeated or out of order"
        inbox.received += 1
        self.outcomes[item.id], self.counts[item.id] = item.value, 1
        if self.counts[item.stream]:
            inbox.items.append(item.id)
        else:
            self.release(item.id)


class Client(Process):
    def __init__(self, world, submitted, judge=lambda *_: None):
        name = world.name("client")
        super().__init__(world, name, lambda message: world.to_head(name, message), submitted, judge)
        world.connect(self, "client")

    def leave(self):
        if self.id in self.world.peers:
            self.frames.clear()
            self.world.disconnect(self.id, "it ended")
