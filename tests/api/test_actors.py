"""Actors: order, names, lifetimes, restarts and concurrency."""

import asyncio
import contextlib
import functools
import gc
import os
import pickle
import threading
from concurrent.futures import CancelledError

import pytest

import nbcluster as nbc
from tests.support.waiting import is_running, until


@pytest.fixture(autouse=True)
def no_actor_is_left(shared_cluster):
    yield
    for actor in nbc.actors():
        if actor.state != "dead" and actor.name.startswith("named"):
            nbc.kill(nbc.get_actor(actor.name))


@nbc.remote
class Log:
    def __init__(self, *first):
        self.items = list(first)

    def add(self, item):
        """Append an item."""
        self.items.append(item)
        return len(self.items)

    def read(self):
        return self.items

    def call(self, function, *args):
        return function(*args)


@nbc.remote
def call(function, *args):
    return function(*args)


def pid_of(actor):
    return actor.call.remote(os.getpid).result()


def test_one_callers_calls_run_in_order_even_behind_a_late_input(gate):
    log = Log.remote(nbc.put("first"))
    log.add.remote(call.remote(gate.pause, "late"))
    for n in range(3000):
        log.add.remote(n)
    assert call.remote(lambda: log.add.remote("another caller").result()).result() == 2
    gate.open()
    assert log.read.remote().result() == ["first", "another caller", "late", *range(3000)]


def test_an_exception_or_a_failed_input_fails_only_that_call():
    log = Log.remote()
    failures = [log.call.remote(int, "a"), log.add.remote(call.remote(int, "a"))]
    assert log.add.remote("x").result() == 1
    for ref in failures:
        with pytest.raises(ValueError, match="invalid literal"):
            ref.result()


def test_a_handle_knows_its_methods_and_a_misspelt_one_fails_at_once():
    log = Log.remote()
    assert dir(log) == ["add", "call", "read"] and "Append an item" in log.add.__doc__
    with pytest.raises(AttributeError, match=r"no method 'raed'\. Did you mean 'read'"):
        log.raed.remote()
    with pytest.raises(TypeError, match=r"\.add\.remote"):
        log.add(1)
    with pytest.raises(TypeError, match=r"Log\.remote"):
        Log()
    assert not hasattr(log, "_ipython_canary_method_should_not_exist_")
    assert pickle.loads(pickle.dumps(log)) == log


def test_an_actor_reserves_no_cpu_unless_it_asks():
    logs = [Log.remote(), Log.options(cpus=1).remote()]
    nbc.get([log.read.remote() for log in logs])
    assert nbc.resources().free["cpus"] == 1


def test_a_handle_outlives_the_task_that_made_it():
    log = call.remote(lambda: Log.remote("made in a task")).result()
    assert call.remote(lambda box: box[0].add.remote(1).result(), [log]).result() == 2
    assert log.read.remote().result() == ["made in a task", 1]


def test_an_unnamed_actor_ends_with_its_last_handle_once_its_calls_are_done(gate):
    log = Log.remote()
    pid, kept = pid_of(log), nbc.put([log])
    del log
    last = kept.result()[0].call.remote(gate.pause, "finished")
    del kept
    gate.reached()
    assert nbc.actors()[0].state == "alive"
    gate.open()
    assert last.result() == "finished"
    until(lambda: not is_running(pid))


def test_a_caught_error_does_not_keep_an_actor_alive():
    def use():
        log = Log.remote()
        with contextlib.suppress(ValueError):
            log.call.remote(int, "a").result()
        return pid_of(log)

    gc.disable()
    try:
        pid = use()
        until(lambda: not is_running(pid))
    finally:
        gc.enable()


def test_two_tasks_on_one_worker_are_two_callers():
    log, on_one_worker = Log.remote(), call.options(gpu_ids=0)

    def first():
        return log.add.remote(on_one_worker.remote(lambda: log.add.remote("second").result()))

    assert on_one_worker.remote(first).result().result(timeout=60) == 2


def test_an_actor_that_ends_by_itself_closes_its_files(tmp_path):
    @nbc.remote
    class Writer:
        def __init__(self):
            self.file = (tmp_path / "out").open("w")

        def write(self):
            self.file.write("buffered")

    Writer.remote().write.remote().result()
    until(lambda: (tmp_path / "out").read_text() == "buffered")


def test_making_a_gpu_actor_again_takes_over_the_only_gpu():
    for options in ({}, {}, {"name": "named"}, {"name": "named"}):
        trainer = Log.options(gpu_ids=0, **options).remote()
        assert trainer.call.remote(nbc.context).result(timeout=60).gpu_ids == [0]


def test_a_named_actor_needs_no_handle_and_is_found_from_anywhere():
    Log.options(name="named").remote("kept")
    assert call.remote(lambda: nbc.get_actor("named").add.remote(1).result()).result() == 2
    assert nbc.get_actor("named").read.remote().result() == ["kept", 1]
    nbc.kill(nbc.get_actor("named"))
    with pytest.raises(ValueError, match="no actor called 'named'"):
        nbc.get_actor("named")


def test_if_exists():
    def make(item, **options):
        return Log.options(name="named twice", **options).remote(item)

    first = make("first")
    assert make("second", if_exists="reuse") == first
    with pytest.raises(ValueError, match="exists already"):
        make("third", if_exists="error")
    assert [actor.state for actor in nbc.actors() if actor.name == "named twice"] in (["alive"], ["starting"])
    assert first.read.remote().result() == ["first"]
    assert make("fourth").read.remote().result() == ["fourth"]
    with pytest.raises(nbc.ActorDiedError, match="replaced"):
        first.read.remote().result()


def test_tasks_that_race_to_reuse_a_name_get_the_same_actor():
    def join(n):
        return Log.options(name="named", if_exists="reuse").remote().add.remote(n).result()

    assert sorted(nbc.remote(join).map(range(6))) == [1, 2, 3, 4, 5, 6]


def test_kill_fails_running_queued_and_later_calls_and_frees_the_gpu(gate):
    log = Log.options(gpus=1, restarts=3).remote()
    refs = [log.call.remote(gate.pause), log.read.remote()]
    pid = int(gate.reached()[0])
    nbc.kill(log)
    assert not is_running(pid) and nbc.resources().free["gpus"] == 2
    nbc.kill(log)
    for ref in (*refs, log.read.remote()):
        with pytest.raises(nbc.ActorDiedError, match=r"nbc\.kill"):
            ref.result()
    with pytest.raises(TypeError, match="get_actor"):
        nbc.kill("a name")


def test_a_failed_constructor_fails_calls_with_the_cause():
    @nbc.remote(gpus=1)
    class Broken:
        def __init__(self):
            raise FileNotFoundError("weights.pt\n  Download it first.")

        def step(self): ...

    broken = Broken.remote()
    for _ in range(2):
        with pytest.raises(
            nbc.ActorDiedError, match=r"constructor raised FileNotFoundError: weights\.pt Download"
        ) as caught:
            broken.step.remote().result()
        assert isinstance(caught.value.__cause__, FileNotFoundError)
    until(lambda: nbc.resources().free["gpus"] == 2)


def test_an_impossible_actor_fails_its_calls():
    with pytest.raises(nbc.UnschedulableError, match="3 GPUs"):
        Log.options(gpus=3).remote().read.remote().result()


def test_a_restart_loses_the_state_and_the_running_call_but_no_other():
    log = Log.options(restarts=1).remote(nbc.put("argument"))
    log.add.remote("lost")
    crash, after = log.call.remote(os._exit, 3), log.add.remote("after")
    with pytest.raises(nbc.ActorDiedError, match=r"code 3.*being restarted"):
        crash.result()
    assert (after.result(), log.read.remote().result()) == (2, ["argument", "after"])
    assert log.call.remote(nbc.context).result().attempt == 1
    for ref in (log.call.remote(os._exit, 4), log.read.remote()):
        with pytest.raises(nbc.ActorDiedError, match=r"code 4.*used its 1 restart"):
            ref.result()


def test_with_retries_the_running_call_survives_a_restart():
    log = Log.options(restarts=1, retries=1).remote()
    assert log.call.remote(lambda: nbc.context().attempt or os._exit(1)).result() == 1


def test_cancelling_a_call_keeps_the_actor(gate):
    log = Log.remote()
    running, queued = log.call.remote(gate.pause), log.add.remote("cancelled")
    gate.reached()
    assert queued.cancel() and running.cancel()
    assert log.read.remote().result(timeout=60) == []


def test_concurrency_runs_that_many_calls_at_once_and_no_more(gate):
    log = Log.options(concurrency=3).remote()
    refs = [log.call.remote(gate.pause, n) for n in range(5)]
    gate.reached(3)
    states = {task.id: task.state for task in nbc.tasks()}
    assert [states[ref.id] for ref in refs] == ["running"] * 3 + ["waiting"] * 2
    assert sorted(gate.arrivals()) == ["0", "1", "2"]
    gate.open()
    assert nbc.get(refs) == list(range(5))


@nbc.remote
class Meeting:
    def __init__(self, size=0):
        self.size, self.full, self.notes = size, asyncio.Event(), []

    async def attend(self):
        self.notes.append(threading.get_ident())
        if len(self.notes) == self.size:
            self.full.set()
        try:
            await self.full.wait()
        except asyncio.CancelledError:
            self.notes.append("cancelled")
            raise

    async def note(self, item, delay):
        await asyncio.sleep(delay)
        self.notes.append(item)

    async def relay(self, box):
        return await box[0]

    def read(self):
        return self.notes


def test_more_async_calls_than_a_socket_holds_can_wait_for_each_other():
    meeting = Meeting.options(concurrency=1500).remote(1500)
    nbc.get([meeting.attend.remote() for _ in range(1500)], timeout=60)
    assert len(set(meeting.read.remote().result())) == 1


def test_async_calls_keep_their_order_without_concurrency():
    meeting = Meeting.remote()
    meeting.note.remote("slow", 0.1), meeting.note.remote("quick", 0)
    assert meeting.read.remote().result() == ["slow", "quick"]
    assert meeting.relay.remote([call.remote(abs, -2)]).result() == 2


def test_cancelling_an_async_call_cancels_its_coroutine():
    meeting = Meeting.options(concurrency=2).remote(2)
    ref = meeting.attend.remote()
    until(lambda: meeting.read.remote().result())
    ref.cancel()
    with pytest.raises(CancelledError):
        ref.result()
    until(lambda: "cancelled" in meeting.read.remote().result())


def test_an_actor_class_can_be_subclassed():
    @nbc.remote
    class Shouting(Log):
        def add(self, item):
            return super().add(item.upper())

    log = Shouting.remote()
    log.add.remote("a")
    assert log.read.remote().result() == ["A"]


def test_a_replacement_that_no_node_could_hold_leaves_the_old_actor():
    old = Log.options(name="named log").remote("kept")
    with pytest.raises(nbc.UnschedulableError, match="lives on"):
        Log.options(name="named log", gpus=3).remote()
    assert old.read.remote().result() == ["kept"]
    assert nbc.get_actor("named log") == old


def test_methods_know_their_class_by_its_name():
    @nbc.remote
    class Tally:
        made = 0

        def __init__(self):
            Tally.made += 1

        def look(self):
            return Tally.made, self.made, isinstance(self, Tally)

    assert Tally.remote().look.remote().result() == (1, 1, True)


class Base:
    def __init__(self, start):
        self.start = start

    def total(self):
        return self.start

    @classmethod
    def label(cls):
        return "base"


def passed_on(method):
    return lambda self: method(self)


@nbc.remote
class Child(Base):
    def __init__(self):
        super(Child, self).__init__(1)  # noqa: UP008

    @passed_on
    def total(self):
        return sum(super(Child, self).total() for _ in range(2))

    @classmethod
    @functools.cache
    def label(cls):
        return f"child of {super(Child, cls).label()}"  # noqa: UP008


def test_super_takes_the_name_of_an_actor_class():
    child = Child.remote()
    assert (child.total.remote().result(), child.label.remote().result()) == (2, "child of base")
    assert Child.__wrapped__().total() == 2


def test_an_actor_class_can_be_extended_in_the_older_ways():
    @nbc.remote
    class Grandchild(Child):
        def __init__(self, extra):
            Child.__init__(self)
            self.extra = extra

        def total(self):
            return super(Grandchild, self).total() + self.extra, issubclass(type(self), Child)  # noqa: UP008

    assert Grandchild.remote(5).total.remote().result() == (7, True)
