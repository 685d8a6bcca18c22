"""Running tasks and plain actors in one real worker, and what the node hears of them."""

import asyncio
import os
import sys
import threading
import traceback

import pytest

import nbcluster as nbc
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.worker.runner import Noted
from tests.support.waiting import is_running, until
from tests.support.workers import arguments, value_of


def test_tasks_run_in_order_on_the_main_thread(worker):
    tasks = [
        worker.submit(lambda n, by: (n * by, threading.current_thread().name), n, by=2) for n in range(3)
    ]
    assert [worker.result(task) for task in tasks] == [(n, "MainThread") for n in (0, 2, 4)]
    assert [done.id for done in worker.messages(m.Done)] == tasks


def test_inputs_fill_the_places_of_their_refs(worker):
    args = arguments(None, 2, function=lambda a, b, c: (a, b, c), c=None, holes={0: "x", "c": "y"})
    task = worker.assign(worker.define(), args, deps=(("x", value_of([1])), ("y", value_of("three"))))
    assert worker.result(task) == ([1], 2, "three")


def test_a_coroutine_is_run_to_its_end(worker):
    assert worker.call(lambda: asyncio.sleep(0, "done")) == "done"


@pytest.mark.parametrize(("constant", "counts"), [(True, [1, 2]), (False, [1, 1])])
def test_only_a_constant_function_is_loaded_once_for_many_tasks(worker, constant, counts):
    calls = [constant]
    count = value_of(lambda: calls.append(None) or len(calls) - 1)
    task_spec = worker.define(function=count, constant=constant)
    assert [worker.result(worker.assign(task_spec, arguments())) for _ in counts] == counts


def test_a_new_allocation_sets_the_environment_and_the_context(worker):
    worker.allocation = m.Allocation("b", (0,), (3,), {"RANK": "1", "WORLD_SIZE": "4"}, (3,))
    task = worker.assign(worker.define(), arguments(function=lambda: nbc.context()), attempt=2)
    context = worker.result(task)
    assert (context.node, context.rank, context.world_size, context.attempt) == ("b", 1, 4, 2)


def test_only_a_task_with_a_time_limit_reports_its_start(worker):
    worker.call(int)
    limited = worker.assign(worker.define(request=Request(time_limit=60)), arguments(function=int))
    worker.result(limited)
    assert worker.messages(m.Started) == [m.Started(limited)]


def test_a_noted_result_carries_its_note_and_is_no_error(worker):
    task = worker.submit(lambda: Noted([1], "it failed halfway"))
    assert worker.result(task) == [1]
    assert worker.expect(m.Done, id=task).value.note == "it failed halfway"


def test_an_exception_keeps_its_type_and_only_the_users_frames(worker):
    def divide():
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as raised:
        worker.call(divide)
    assert traceback.extract_tb(raised.tb)[-1].name.endswith("divide")
    note = worker.expect(m.Done).value.note
    assert "in divide" in note and "runner.py" not in note.replace("test_runner.py", "")


def throw(error):
    """A task that raises this."""

    def task():
        raise error

    return task


@pytest.mark.parametrize(
    ("task", "error", "words"),
    [
        (lambda: sys.exit(3), nbc.ClusterError, r"work called sys\.exit\(3\)"),
        (throw(KeyboardInterrupt()), nbc.ClusterError, "work raised KeyboardInterrupt"),
        (lambda: [threading.Lock()], nbc.SerializationError, "The result of work cannot be pickled"),
    ],
    ids=["exit", "interrupt", "unpicklable"],
)
def test_what_would_end_or_hang_the_worker_becomes_an_error(worker, task, error, words):
    with pytest.raises(error, match=words):
        worker.call(task)


def test_an_argument_that_cannot_be_loaded_fails_only_its_task(worker):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(nbc.SerializationError, match="An argument was pickled, but cannot be loaded"):
        worker.call(id, Unloadable())


def test_a_result_whose_class_cannot_be_hashed_fails_only_its_task(worker):
    def make():
        return type("Unhashable", (type,), {"__hash__": None})("Odd", (), {})()

    with pytest.raises(TypeError, match="unhashable"):
        worker.call(make)


def test_an_exception_that_cannot_be_described_fails_only_its_task(worker):
    def task():
        class Broken(BaseException):
            def __repr__(self):
                return self.never_set

        raise Broken

    with pytest.raises(nbc.ClusterError, match="work raised a Broken that cannot be described"):
        worker.call(task)


def test_a_forked_child_that_returns_does_not_answer_for_the_task(worker):
    def fork():
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        return "the child"

    assert worker.call(fork) == 0
    assert len(worker.messages(m.Done)) == 1


def test_a_missing_module_names_the_node_where_the_import_first_failed(worker):
    with pytest.raises(ModuleNotFoundError, match=r"'not_installed' \(on node a, whose Python is") as first:
        worker.call(__import__, "not_installed")
    worker.allocation = m.Allocation("b", (), (), {})
    with pytest.raises(ModuleNotFoundError) as passed_on:
        worker.call(throw(first.value))
    assert (str(passed_on.value), passed_on.value.name) == (str(first.value), "not_installed")


@pytest.mark.parametrize("args", [("no driver (on node seven)",), ("no driver", 7)])
def test_the_node_is_added_to_whatever_the_error_says(worker, args):
    error = ModuleNotFoundError(*args)
    with pytest.raises(ModuleNotFoundError) as raised:
        worker.call(throw(error))
    assert str(raised.value).startswith(f"{error} (on node a, ")


def test_an_actor_keeps_its_state_through_a_failure_and_is_let_go_at_the_end(fresh_worker, tmp_path):
    class Log:
        def __init__(self, path):
            self.file = path.open("w")

        def write(self, text):
            self.file.write(text)

    worker = fresh_worker
    worker.become(Log, tmp_path / "log", time_limit=60)
    calls = [worker.submit_method("write", text) for text in ("one ", 2, "three")]
    with pytest.raises(TypeError):
        worker.result(calls[1])
    worker.result(calls[2])
    assert [started.id for started in worker.messages(m.Started)][1:] == calls
    worker.handle.begin_lease("lease", None, "", "")
    worker.handle.ask_to_exit()
    until(lambda: not is_running(worker.handle.pid))
    assert (tmp_path / "log").read_text() == "one three"
