"""Remote functions, and waiting for what they return."""

import asyncio
import ctypes
import dataclasses
import functools
import io
import os
import random
import subprocess
import sys
import threading
import traceback
import warnings

import numpy as np
import pandas as pd
import pytest

import nbcluster as nbc
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
def add(a, b=0):
    return a + b


@nbc.remote
def call(function, *args):
    return function(*args)


def test_every_way_to_get_a_result():
    ref = add.remote(1, b=2)

    async def awaited():
        return await add.remote(2, 2)

    assert (nbc.get(ref), nbc.get([ref, ref], timeout=30), ref.result(), ref.done()) == (3, [3, 3], 3, True)
    assert asyncio.run(awaited()) == 4
    assert nbc.get([]) == []
    assert nbc.get(call.remote(os.getpid)) != os.getpid()


def test_any_callable_can_be_remote():
    async def later(x):
        await asyncio.sleep(0)
        return x

    callables = [later, lambda x: x, abs, int, functools.partial(max, 0)]
    assert [nbc.remote(each).remote(5).result() for each in callables] == [5] * 5


def test_calling_a_remote_function_directly_says_what_to_type():
    with pytest.raises(TypeError, match=r"add\.remote"):
        add(1, 2)
    assert add.__wrapped__(1, 2) == 3


def test_a_ref_argument_arrives_as_its_value_and_one_in_a_container_as_a_ref():
    ref = nbc.put(20)
    assert add.remote(ref, b=add.remote(ref, 2)).result() == 42
    seen = call.remote(lambda box: (type(box["it"][0]).__name__, nbc.get(box["it"])), {"it": [ref]})
    assert seen.result() == ("Ref", [20])


@pytest.mark.slow
def test_a_long_chain_and_a_wide_fan_in():
    ref = nbc.put(0)
    for _ in range(300):
        ref = add.remote(ref, 1)
    parts = [add.remote(ref, n) for n in range(2000)]
    assert call.remote(lambda *all: sum(all), *parts).result() == 300 * 2000 + sum(range(2000))


def test_many_inputs_too_large_for_one_message_all_arrive():
    parts = [nbc.put(bytes([n]) * 200_000) for n in range(12)]
    assert call.remote(lambda *all: [part[-1] for part in all], *parts).result() == list(range(12))


def test_arguments_and_globals_are_private_copies_as_of_the_call(gate):
    namespace = {"settings": {"rate": 1}, "scale": 1}
    exec(
        "def read(data, _):\n settings['rate'] += 10; data[0] += 1\n return settings['rate'], scale, data[0]",
        namespace,
    )
    read, data, later = nbc.remote(namespace["read"]), np.zeros(100_000), call.remote(gate.pause)
    first, again = read.remote(data, later), read.remote(data, later)
    namespace["settings"]["rate"], namespace["scale"], data[0] = 2, 5, 7
    second = read.remote(data, later)
    gate.open()
    assert nbc.get([first, again, second]) == [(11, 1, 1), (11, 1, 1), (12, 5, 8)]
    assert (namespace["settings"], data[0]) == ({"rate": 2}, 7)


def test_rebinding_a_constant_global_reaches_the_next_call():
    namespace = {"scale": 2}
    exec("def helper(): return scale\ndef read(): return helper()", namespace)
    read = nbc.remote(namespace["read"])
    first = read.remote()
    namespace["scale"] = 3
    assert nbc.get([first, read.remote()]) == [2, 3]


@pytest.mark.parametrize("rng", [random.Random(0), np.random.default_rng(0)])
def test_a_captured_random_generator_warns_once(rng):
    draw = nbc.remote(lambda: rng.random())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        refs = [draw.remote()]
        assert not caught
        refs += [draw.remote() for _ in range(3)]
    assert [(each.filename, "`rng`" in str(each.message)) for each in caught] == [(__file__, True)]
    assert len(set(nbc.get(refs))) == 1


def test_an_exception_keeps_its_type_cause_and_only_the_users_frames():
    class Rejected(Exception):
        def __init__(self, code, *, why):
            super().__init__(f"{code}: {why}")
            self.code = code

    def reject():
        try:
            {}["missing"]
        except KeyError as error:
            raise Rejected(7, why="no") from error

    with pytest.raises(Rejected, match="7: no") as caught:
        add.remote(call.remote(reject)).result()
    assert caught.value.code == 7 and isinstance(caught.value.__cause__, KeyError)
    assert [frame.name.rpartition(".")[2] for frame in traceback.extract_tb(caught.tb)][-2:] == [
        "call",
        "reject",
    ]
    assert "runner.py" not in "".join(traceback.format_tb(caught.tb))


def test_get_raises_the_first_error_without_waiting_for_later_refs(gate):
    with pytest.raises(TypeError):
        nbc.get([add.remote(1), add.remote(1, "a"), call.remote(gate.pause)])
    gate.open()


def test_a_timeout_says_what_the_task_does_and_leaves_it_running(gate):
    ref = call.remote(gate.pause, "late")
    gate.reached()

    def complaint():
        with pytest.raises(TimeoutError) as caught:
            nbc.get(ref, timeout=0.05)
        return str(caught.value)

    until(lambda: "has been running on local" in complaint())  # A head that is slow to say is not waited for.
    with pytest.raises(TimeoutError):
        ref.result(timeout=0)
    assert not ref.done()
    gate.open()
    assert ref.result() == "late"


def test_wait_returns_as_many_as_asked_in_the_order_given(gate):
    slow, quick = call.remote(gate.pause), [add.remote(n) for n in range(3)]
    assert nbc.wait([slow, *quick], num_returns=3) == (quick, [slow])
    assert nbc.wait([slow, *quick]) == (quick[:1], [slow, *quick[1:]])
    assert nbc.wait([slow], timeout=0.05) == nbc.wait([slow], timeout=np.int64(0)) == ([], [slow])
    with pytest.raises(ValueError, match="only 1"):
        nbc.wait([slow], num_returns=2)
    gate.open()


def test_as_completed_yields_in_the_order_of_finishing(gate):
    slow, quick = call.remote(gate.pause), add.remote(1)
    with pytest.raises(TimeoutError):
        list(nbc.as_completed([slow], timeout=0.05))
    finishing = nbc.as_completed([slow, quick])
    assert next(finishing) == quick
    gate.open()
    assert list(finishing) == [slow]


@pytest.mark.parametrize("function", [nbc.get, nbc.wait, nbc.as_completed])
@pytest.mark.parametrize("value", [3, [3], {"a": 1}, "ref", None])
def test_waiting_for_what_is_not_a_ref_is_a_type_error(function, value):
    with pytest.raises(TypeError, match="Refs"):
        function(value)


def test_map_keeps_order_and_takes_several_iterables():
    assert add.map(range(500)) == list(range(500))
    assert add.map(iter("ab"), ["x", nbc.put("y")]) == ["ax", "by"]
    assert add.map([]) == []


def test_map_finishes_every_item_before_it_raises(gate):
    @nbc.remote
    def invert(n):
        gate.arrive(n)
        return 1 / n

    with pytest.raises(ZeroDivisionError) as caught:
        invert.map([0, 1, 2, "a"])
    assert len(gate.arrivals()) == 4
    for results in (caught.value.results, invert.map([0, 1, 2, "a"], return_exceptions=True)):
        assert [type(each) for each in results] == [ZeroDivisionError, float, float, TypeError]


def test_a_slow_map_shows_progress(gate, monkeypatch):
    class Terminal(io.StringIO):
        def write(self, text):
            if "pause" in text and "0/1" in text:
                gate.open()
            return len(text)

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr("nbcluster.api.eager_map.EXPLAIN_AFTER", 0.01)
    assert nbc.remote(gate.pause, time_limit=60).map(["seen"]) == ["seen"]


def test_dropping_a_ref_does_not_cancel_its_task(gate):
    later = call.remote(gate.pause, "first")
    call.remote(lambda _: gate.arrive("second"), later)
    del later
    nbc.resources()
    gate.open()
    assert gate.reached(2) == ["first", "second"]


def test_threads_can_share_the_client():
    totals = {}

    def work(n):
        totals[n] = sum(nbc.get([add.remote(n, k) for k in range(200)]))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {n: 200 * n + sum(range(200)) for n in range(6)}


def test_prints_of_every_kind_arrive_before_the_result(capsys):
    def chatter():
        print("python")
        print("warning", file=sys.stderr)
        os.system("echo shell")
        ctypes.CDLL(None).puts(b"C")

    call.remote(chatter).result()
    assert capsys.readouterr() == ("python\nshell\nC\n", "warning\n")


def test_a_flood_of_prints_keeps_its_start_and_its_end(capsys):
    call.remote(lambda: os.system("seq 1000000")).result()
    out = capsys.readouterr().out
    assert out.startswith("1\n2\n") and out.endswith("999999\n1000000\n")
    assert "lines dropped" in out and out.count("\n") < 900_000


def test_env_is_set_before_the_interpreter_starts_and_does_not_leak():
    look = nbc.remote(lambda: (os.environ.get("PYTHONHASHSEED"), hash("text")))
    seeded = look.options(env={"PYTHONHASHSEED": 0})
    wanted = subprocess.check_output(
        [sys.executable, "-c", "print(hash('text'))"], env={**os.environ, "PYTHONHASHSEED": "0"}
    )
    assert seeded.remote().result() == ("0", int(wanted))
    assert look.remote().result()[0] == os.environ.get("PYTHONHASHSEED")


def test_context_describes_the_work():
    context = call.options(cpus=1, gpu_ids=1).remote(nbc.context).result()
    assert (context.node, context.gpu_ids, context.rank, context.world_size, context.attempt) == (
        "local",
        [1],
        0,
        1,
        0,
    )
    assert len(context.cpu_ids) == 1
    with pytest.raises(nbc.ClusterError, match="only inside"):
        nbc.context()


def test_listings_are_dataclasses_that_show_as_tables(gate):
    ref = call.options(name="<b>fit</b>", gpu_ids=1).remote(gate.pause)
    (pid,) = gate.reached()
    row = until(lambda: next((task for task in nbc.tasks() if task.id == ref.id and task.pid), None))
    assert (row.name, row.state, row.node, row.pid, row.gpu_ids) == (
        "<b>fit</b>",
        "running",
        "local",
        int(pid),
        [1],
    )
    resources = nbc.resources()
    assert (resources.total["cpus"], resources.free["cpus"], resources.free["gpus"]) == (2, 1, 1)
    assert resources.total["memory"] > 1e8
    (node,) = nbc.nodes()
    assert (node.name, node.alive, node.cpus, node.labels) == ("local", True, 2, {})
    assert [(gpu.index, gpu.simulated) for gpu in node.gpus] == [(0, True), (1, True)]
    for listing in (nbc.tasks(), nbc.nodes(), nbc.workers()):
        assert dataclasses.is_dataclass(listing[0]) and len(pd.DataFrame(listing)) == len(listing)
        assert "<table" in listing._repr_html_() and "<b>" not in listing._repr_html_()
    assert "1 (simulated)" in repr(nbc.tasks()[-5:]) and "0-1 (simulated)" in repr(nbc.nodes())
    gate.open()
    ref.result()
    assert {task.id: task.state for task in nbc.tasks()}[ref.id] == "done"


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"num_gpus": 1}, TypeError, "gpus="),
        ({"restarts": 1}, TypeError, "restarts"),
        ({"cpus": -1}, ValueError, "cpus"),
        ({"memory": "lots"}, ValueError, "memory"),
        ({"gpus": 1.5}, ValueError, "gpus"),
        ({"bundle": 0}, ValueError, "group"),
    ],
)
def test_a_bad_option_is_named_before_anything_runs(options, error, words):
    with pytest.raises(error, match=words):
        add.options(**options)
    with pytest.raises(error, match=words):
        nbc.remote(**options)(len)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cpus": 3}, "asks for 3 CPUs, but no node has more than 2 CPUs"),
        ({"gpus": 3}, "3 GPUs, but no node has more than 2 GPUs"),
        ({"gpu_ids": 2}, "local has GPU 0-1"),
        ({"gpu_memory": "1TB"}, "the largest GPU has 17.2 GB"),
        ({"memory": "900TB"}, "900 TB of memory, but no node has more than"),
        ({"resources": {"licence": 1}}, "no node has any licence"),
        ({"node": "elsewhere"}, "no such node. The cluster has local"),
        ({"labels": {"zone": "a"}}, "no node matches"),
    ],
)
def test_an_impossible_request_fails_at_once_even_while_its_input_is_pending(options, words, gate):
    for argument in (1, call.remote(gate.pause)):
        with pytest.raises(nbc.UnschedulableError, match=words):
            add.options(**options).remote(argument).result(timeout=30)
    gate.open()


def test_asking_for_no_gpu_undoes_an_earlier_gpu_memory():
    visible = nbc.remote(lambda: nbc.context().gpu_ids, gpu_memory="1GB")
    assert visible.options(gpus=0).remote().result() == []
