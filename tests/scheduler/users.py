"""What simulated notebooks, tasks and actors do. Work called `feasible` fits on a node that never fails."""

from msgspec.structs import replace

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import STRATEGIES, Request
from tests.scheduler import stores, streams
from tests.scheduler.processes import Wait

ANCHOR = "anchor"
GB = 10**9
COUNTED = 2000
"""The size of a small value that counts against budgets."""
CPUS_ONLY = [Request(), Request(), Request(cpus=UNIT), Request(cpus=2 * UNIT), Request(cpus=UNIT // 2)]
FEASIBLE = [
    *CPUS_ONLY,
    Request(cpus=0),
    Request(cpus=4 * UNIT),
    Request(gpus=UNIT),
    Request(gpus=UNIT),
    Request(gpus=2 * UNIT),
    Request(gpus=UNIT // 2),
    Request(gpu_memory=6 * GB),
    Request(gpu_ids=(1,), node=ANCHOR),
    Request(memory=5 * GB),
    Request(resources=(("licence", UNIT),)),
    Request(resources=(("pooled", UNIT),)),
]
DOUBTFUL = [
    Request(cpus=9 * UNIT),
    Request(gpu_ids=(0,)),
    Request(node="n0"),
    Request(node="n1", reserve_nothing=True),
    Request(labels=(("zone", "b"),), gpus=UNIT),
]
BUNDLES = [Request(cpus=UNIT), Request(cpus=2 * UNIT), Request(cpus=UNIT, gpus=UNIT), Request(gpus=UNIT // 2)]

_ACTS = ["task"] * 6 + ["call", "read"] * 3 + ["actor", "group", "member", "look", "cancel"] * 2
_ACTS += ["chain", "stream", "cell", "back up", "get"] * 2
_ACTS += [
    "burst",
    "quick chain",
    "quick chain",
    "one by one",
    "put",
    "drop",
    "end",
    "wait",
    "find",
    "share",
    "on_join",
]
_ACTS_AT_RISK = (
    _ACTS + ["chain", "read", "call"] * 10 + ["stream", "stream", "actor", "cell", "get", "back up"] * 4
)
_LOOKS = (m.GetSnapshot(), m.ListTasks(), m.ListActors(), m.ListGroups(), m.ListNodes(), m.Why())


class Users:
    def __init__(self, world, tame, preempted):
        self.world, self.rng, self.tame, self.preempted = world, world.rng, tame, preempted
        self.shared = []
        """Results that one notebook has shown to the others."""

    def _request(self, choices=FEASIBLE):
        doubtful = choices is FEASIBLE and self.world.chance(0.12)
        request = self.rng.choice(DOUBTFUL if doubtful else choices)
        if self.preempted and self.world.chance(0.7):
            doubtful, request = True, Request(labels=(("zone", "b"),))
        options = {"retries": self.rng.choice([0, 2, 2]), "priority": self.rng.choice([0, 0, 0, 0, 1, -1])}
        return "doubtful" if doubtful else "feasible", replace(request, **options)

    def _some(self, items, most=2):
        return self.rng.sample(items, min(len(items), self.rng.randint(0, most)))

    # What runs in workers.

    def quick(self, frame):
        yield 0.6 if self.world.chance(0.02) else 0.001

    def leaf(self, frame):
        yield self.rng.choice([0.001, 0.05, 0.3, 1.5])
        if self.world.chance(0.07):
            return m.Value(error=m.RAISED, note="ValueError: no")
        return self._value(frame)

    def link(self, frame):
        yield from self.quick(frame)
        if self.world.chance(0.02):
            return m.Value(error=m.RAISED, note="ValueError: no")
        return frame.value(store=True) if self.world.chance(0.03) else None

    def large(self, frame):
        yield self.rng.choice([0.001, 0.05, 0.3])
        return frame.value(store=True)

    def _value(self, frame):
        if self.world.chance(0.35):
            return frame.value(store=True)
        return frame.value(size=self.rng.choice([0, COUNTED]))

    def reader(self, actors):
        def program(frame):
            stream = self._stream(frame, [], actors, CPUS_ONLY, [3, 10])
            while (item := (yield from streams.take(frame, stream))) and self.world.chance(0.95):
                yield from stores.get(frame, item)
                yield self.rng.choice([0, 0.2])

        return program

    def parent(self, depth, inputs=(), actors=()):
        def program(frame):
            yield 0.01
            children = list(inputs)
            for _ in range(self.rng.randint(1, 2)):
                children += self._task(frame, depth + 1, children, actors)
            for actor in actors:
                children += frame.submit(
                    "call", "call", Request(), self.leaf, self._some(children, 1), actor=actor
                )
            if self.world.chance(0.75):
                yield Wait(children, self.rng.choice([None, None, 1]), self.rng.choice([None, None, 0.5]))
                for child in [each for each in self._some(children, 1) if each in frame.process.outcomes]:
                    yield from stores.get(frame, child)
            return frame.value(self._some(children), self.rng.choice([None, None, True]))

        return program

    def group_maker(self, frame):
        group, bundles = self._group(frame)
        yield Wait([group])
        yield Wait(self._members(frame, group, bundles))
        if self.world.chance(0.7):
            frame.process.send(m.End(group, "it was no longer wanted"))

    def actor_maker(self, frame):
        (actor,) = frame.submit("actor", *self._request(), self.leaf)
        yield Wait(frame.submit("call", "call", Request(), self.leaf, actor=actor, count=2))

    # What any program may do.

    def _task(self, frame, depth, known, actors=()):
        deps = self._some(known) if self.world.chance(0.4) else []
        if depth > 1 or self.world.chance(0.6):
            return frame.submit("task", *self._request(), self.leaf, deps, count=self.rng.choice([1, 1, 3]))
        inputs, actors = self._some(known, 1), self._some(actors, 1)
        program = self.rng.choice(
            [self.parent(depth, inputs, actors)] * 3
            + [self.group_maker, self.actor_maker, self.reader(actors)]
        )
        request = self._request(CPUS_ONLY if self.tame else FEASIBLE)
        return frame.submit("task", *request, program, deps, [*inputs, *actors])

    def _chain(self, frame, known):
        """Large values, each made from the last, of which only some stay held."""
        made = self._some(known, 1)
        for _ in range(self.rng.randint(2, 4)):
            name, request = self._request()
            made += frame.submit(
                "task",
                name,
                replace(request, retries=self.rng.choice([0, 1, 3, 3, 3])),
                self.large,
                made[-1:],
            )
        dropped = [each for each in made[:-1] if each not in known and self.world.chance(0.7)]
        frame.drop(*dropped)
        return [each for each in made if each not in known and each not in dropped]

    def _quick_chain(self, frame):
        """For `yield from`. It is sent ahead, and may be cancelled in the middle of that."""
        name, request = self._request(CPUS_ONLY)
        made = []
        for _ in range(14):
            made += frame.submit("task", name, request, self.link, made[-1:])
        if self.world.chance(0.3):
            yield Wait([made[6]], timeout=1.0)
            frame.process.send(m.Cancel(self.rng.choice(made[7:]), self.rng.choice(["cancel", "ask"])))
        return made

    def _one_by_one(self, frame):
        """For `yield from`. Each call may find the lease of the last."""
        name, request = self._request(CPUS_ONLY)
        made, task_spec = [], frame.define("task", name, request)
        for _ in range(4):
            made += frame.submit("task", name, request, self.link, task_spec=task_spec)
            yield Wait(made[-1:], timeout=0.5)
        if self.world.chance(0.2):
            frame.process.send(m.Cancel(task_spec))
        frame.drop(task_spec)
        return made

    def _stream(self, frame, known, actors, requests=FEASIBLE, counts=(0, 3, 10, streams.ENDLESS)):
        program = streams.Generator(self.rng.choice(counts), self._value, self.rng.choice([0.001, 0.1]))
        deps = self._some(known, 1)
        if actors and self.world.chance(0.3):
            return frame.submit("call", "call", Request(), program, deps, actor=self.rng.choice(actors))[0]
        return frame.submit("task", *self._request(requests), program, deps)[0]

    def _cells(self, frame, known, workspaces):
        if self.world.chance(0.5):
            return frame.submit("cell", *self._request(), self.leaf, self._some(known, 1))
        if not workspaces:
            name, request = self._request(CPUS_ONLY)
            request = replace(request, retries=0, restarts=self.rng.choice([0, 2]))
            workspaces += frame.submit("workspace", name, request, self.leaf)
        return frame.submit("cell", "call", Request(), self.leaf, actor=workspaces[0], count=3)

    def _group(self, frame):
        bundles = tuple(self.rng.choices(BUNDLES, k=self.rng.randint(1, 3)))
        strategy = self.rng.choice(STRATEGIES)
        fits = len(bundles) == 1 or (len(bundles) == 2 and strategy != "strict_spread")
        request = Request(bundles=bundles, strategy=strategy, priority=self.rng.choice([0, 0, 1]))
        self.world.seen[f"group: {strategy}"] += 1
        return frame.submit("group", "feasible" if fits else "doubtful", request)[0], bundles

    def _members(self, frame, group, bundles):
        def with_a_child(inner):
            yield Wait(inner.submit("task", "member", Request(group=group, bundle=number), self.leaf))

        number = self.rng.randrange(len(bundles))
        request = replace(bundles[number], group=group, bundle=self.rng.choice([None, number]), retries=1)
        first = frame.submit("task", "feasible", request, self.rng.choice([self.leaf, with_a_child]))
        return first + frame.submit("task", "feasible", request, self.leaf, first)

    def _actor(self, frame, known, groups):
        name, request = self._request()
        request = replace(request, restarts=self.rng.choice([0, 2]), concurrency=self.rng.choice([0, 0, 3]))
        if groups and self.world.chance(0.3):
            name, request = "member", Request(group=self.rng.choice(groups)[0], restarts=request.restarts)
        elif self.world.chance(0.3):
            rule, detached = self.rng.choice(["", "replace", "reuse"]), self.world.chance(0.3)
            request = replace(request, name=self.rng.choice("ab"), if_exists=rule, detached=detached)
        return frame.submit("actor", name, request, self.leaf, self._some(known, 1))

    def notebook(self, frame):
        rng, send = self.rng, frame.process.send
        refs, actors, groups, made, workspaces, open_streams = [], [], [], [], [], []
        for _ in range(rng.randint(10, 40)):
            yield rng.choice([0, 0, 0.01, 0.3, 0.8])
            act = rng.choice(_ACTS_AT_RISK if self.preempted else _ACTS)
            if act == "task":
                refs += self._task(frame, 0, refs, actors)
            elif act == "chain":
                refs += self._chain(frame, refs)
            elif act == "stream":
                open_streams.append(self._stream(frame, refs, actors))
            elif act == "read" and open_streams:
                stream = rng.choice(open_streams)
                for _ in range(rng.randint(1, 6)):
                    if not (item := (yield from streams.take(frame, stream, 0.3))):
                        break
                    refs.append(item)
                if self.world.chance(0.2):
                    open_streams.remove(stream)
                    frame.drop(stream)
            elif act == "cell":
                refs += self._cells(frame, refs, workspaces)
            elif act == "back up":
                for each in self._some([each for each in refs if each in frame.process.outcomes], 6):
                    send(m.BackUp(each, 3 * stores.SEGMENT_SIZE, "a variable"))
            elif act == "get":
                for each in self._some(refs, 3):
                    yield from stores.get(frame, each, 0.3)
            elif act == "burst":
                refs += frame.submit("task", *self._request(), self.quick, count=25)
            elif act == "quick chain":
                refs += yield from self._quick_chain(frame)
            elif act == "one by one":
                refs += yield from self._one_by_one(frame)
            elif act == "put":
                refs.append(
                    frame.put(frame.value(self._some(refs), rng.choice([None, ANCHOR, m.HEAD]), COUNTED))
                )
            elif act == "actor":
                actors += self._actor(frame, refs, groups)
                made.append(actors[-1])
            elif act == "call" and actors:
                others = self._some(actors, 1)
                program = self.leaf if self.tame or self.world.chance(0.6) else self.parent(1, (), others)
                deps, actor = self._some(refs, 1), rng.choice(actors)
                refs += frame.submit(
                    "call", "call", Request(), program, deps, others, actor, rng.randint(1, 4)
                )
            elif act == "group":
                groups.append(self._group(frame))
                made.append(groups[-1][0])
            elif act == "member" and groups:
                refs += self._members(frame, *rng.choice(groups))
            elif act == "cancel" and refs:
                send(
                    m.Cancel(
                        rng.choice(refs[-8:] + open_streams[-1:]),
                        rng.choice(["cancel", "interrupt", "ask", "abort", "kill", "unless running"]),
                    )
                )
            elif act == "drop" and (things := rng.choice([refs] if self.tame else [refs, actors])):
                frame.drop(things.pop(rng.randrange(len(things))))
            elif act == "end" and made:
                send(m.End(rng.choice(made), "was ended."))
            elif act == "wait":
                yield Wait(self._some(refs, 3), timeout=1.0)
            elif act == "find" and (found := (yield from frame.ask(m.FindActor(rng.choice("ab"))))):
                frame.acquire(found.id)
                actors.append(found.id)
            elif act == "share":
                frame.acquire(*(theirs := [each for each in self._some(self.shared) if each not in refs]))
                self.shared += [each for each in self._some(refs) if each in self.world.state.entries]
                refs += theirs
            elif act == "on_join" and self.world.chance(0.4):
                task_spec = frame.define("task", "prepare", Request(reserve_nothing=True))
                send(m.OnJoin(task_spec, m.Value(), (), (ANCHOR,)))
            elif act == "look":
                yield from frame.ask(rng.choice(_LOOKS))
                for thing in self._some(refs + made + open_streams, 3):
                    yield from frame.ask(m.Why(thing))
        yield Wait(refs, timeout=6.0)
        frame.drop(*open_streams)
        for thing in made + workspaces:
            send(m.End(thing, "was ended."))
        yield Wait(refs + sorted(frame.process.unsettled - set(refs)))
        for each in refs:
            yield from stores.get(frame, each)
