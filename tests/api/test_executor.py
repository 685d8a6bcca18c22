"""`nbc.Executor` against the specification of `concurrent.futures`."""

import asyncio
import concurrent.futures as cf
import os
import subprocess
import sys
import threading
import time
import weakref

import pytest

import nbcluster as nbc
from tests.support.waiting import until


@pytest.fixture
def pool(shared_cluster):
    with nbc.Executor() as executor:
        yield executor


@pytest.fixture
def gate(tmp_path):
    """`gate.hold` is work that runs until `gate.open()`."""

    class Gate:
        @staticmethod
        def hold():
            while not (tmp_path / "open").exists():
                time.sleep(0.01)
            return "released"

        @staticmethod
        def open():
            (tmp_path / "open").touch()

    yield Gate
    Gate.open()


@pytest.fixture
def one_at_a_time(shared_cluster, gate):
    with nbc.Executor(cpus=2) as executor:
        yield executor
        gate.open()


def test_a_call_runs_in_another_process_and_gives_a_real_future(pool):
    future = pool.submit(os.getpid)
    assert isinstance(pool, cf.Executor) and isinstance(future, cf.Future)
    assert future.result() != os.getpid()
    assert (future.done(), future.running(), future.cancel(), future.cancelled()) == (
        True,
        False,
        False,
        False,
    )
    assert future.exception() is None


def test_keywords_may_have_any_name(pool):
    future = pool.submit(lambda *args, **kwargs: (args, kwargs), 1, fn=2, self=3)
    assert future.result() == ((1,), {"fn": 2, "self": 3})


def test_an_exception_keeps_its_type(pool):
    future = pool.submit(divmod, 1, 0)
    assert type(future.exception()) is ZeroDivisionError
    with pytest.raises(ZeroDivisionError):
        future.result()


def test_what_cannot_be_pickled_fails_its_own_future(pool):
    futures = [pool.submit(id, threading.Lock()), pool.submit(lambda: threading.Lock())]
    assert [type(future.exception()) for future in futures] == [nbc.SerializationError] * 2
    assert pool.submit(abs, -1).result() == 1


def test_a_crash_fails_one_future_and_does_not_break_the_pool(shared_cluster):
    with nbc.Executor(retries=0) as pool:
        assert type(pool.submit(os._exit, 3).exception()) is nbc.WorkerLostError
        assert pool.submit(abs, -1).result() == 1


def test_map_keeps_order_and_raises_in_place(pool):
    assert list(pool.map(pow, range(50), range(40), chunksize=7)) == [n**n for n in range(40)]
    results = pool.map(divmod, [4, 4, 4], [2, 0, 1])
    assert next(results) == (2, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_timeouts_raise_the_standard_error_and_leave_the_call_running(one_at_a_time, gate):
    future = one_at_a_time.submit(gate.hold)
    for wait in (future.result, future.exception):
        for timeout in (0, 0.01):
            with pytest.raises(cf.TimeoutError):
                wait(timeout)
    with pytest.raises(cf.TimeoutError):
        list(one_at_a_time.map(abs, [1], timeout=0.01))
    gate.open()
    assert future.result() == "released"


def test_only_a_call_that_has_not_started_can_be_cancelled(one_at_a_time, gate, tmp_path):
    running = one_at_a_time.submit(gate.hold)
    waiting = one_at_a_time.submit((tmp_path / "ran").touch)
    until(running.running)
    assert not waiting.running()
    assert not running.cancel()
    assert waiting.cancel() and waiting.cancel() and waiting.cancelled() and waiting.done()
    with pytest.raises(cf.CancelledError):
        waiting.result()
    gate.open()
    assert cf.wait([running, waiting]).done == {running, waiting}
    assert running.result() == "released"
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_cancelled_call_never_ran_even_if_it_was_sent_ahead(pool, tmp_path):
    def touch(number):
        (tmp_path / str(number)).touch()

    futures = [pool.submit(touch, number) for number in range(1500)]
    futures[100].result()
    cancelled = {number for number in range(100, 1500, 29) if futures[number].cancel()}
    cf.wait(futures)
    assert {int(path.name) for path in tmp_path.iterdir()} == set(range(1500)) - cancelled


def test_wait_and_as_completed_mix_with_other_executors(pool, gate):
    with cf.ThreadPoolExecutor() as threads:
        held, failing, local = pool.submit(gate.hold), pool.submit(divmod, 1, 0), threads.submit(gate.hold)
        try:
            assert cf.wait([held, failing, local], return_when=cf.FIRST_EXCEPTION).done == {failing}
            order = cf.as_completed([held, failing, local])
            assert next(order) is failing
        finally:
            gate.open()
        assert set(order) == {held, local}


def test_callbacks_run_in_order_may_use_the_cluster_and_may_fail(one_at_a_time, gate):
    calls = []
    future, exits = one_at_a_time.submit(gate.hold), one_at_a_time.submit(gate.hold)
    future.add_done_callback(lambda it: calls.append(it.result()))
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda _: calls.append(nbc.remote(abs).remote(-2).result()))
    exits.add_done_callback(sys.exit)
    last = one_at_a_time.submit(abs, -3)
    gate.open()
    assert last.result() == 3
    assert calls == ["released", 2]


def test_shutdown_waits_refuses_new_calls_and_leaves_the_cluster(pool):
    futures = [pool.submit(time.sleep, 0.02) for _ in range(4)]
    pool.shutdown()
    assert all(future.done() for future in futures)
    for refused in (lambda: pool.submit(abs, 1), lambda: pool.map(abs, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused()
    assert "nbcluster-executor" not in [thread.name for thread in threading.enumerate()]
    assert nbc.remote(abs).remote(-1).result() == 1


def test_shutdown_can_cancel_what_has_not_started(one_at_a_time, gate):
    running, *waiting = [one_at_a_time.submit(gate.hold) for _ in range(5)]
    until(running.running)
    one_at_a_time.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in waiting) and not running.done()
    gate.open()
    assert running.result() == "released"


def test_options_come_from_the_executor_and_from_a_remote_function(shared_cluster):
    def granted():
        return len(nbc.context().gpu_ids), os.environ.get("COLOUR")

    with nbc.Executor(env={"COLOUR": "red"}) as pool:
        assert pool.submit(nbc.remote(granted, gpus=1)).result() == (1, "red")
    with pytest.raises(TypeError, match="Did you mean gpus="):
        nbc.Executor(num_gpus=1)


def test_a_task_that_waits_for_its_own_executor_lends_its_cpus(one_at_a_time):
    def outer():
        with nbc.Executor(cpus=2) as inner:
            return sum(inner.map(abs, [-1, -2]))

    assert one_at_a_time.submit(outer).result() == 3


def test_asyncio_runs_calls_in_it_and_cancels_them(one_at_a_time, gate, tmp_path):
    async def main():
        run = asyncio.get_running_loop().run_in_executor
        held = run(one_at_a_time, gate.hold)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(run(one_at_a_time, (tmp_path / "ran").touch), 0.01)
        gate.open()
        return await asyncio.gather(held, *(run(one_at_a_time, pow, 2, n) for n in range(3)))

    assert asyncio.run(main()) == ["released", 1, 2, 4]
    assert not (tmp_path / "ran").exists()


def test_futures_fail_when_the_cluster_goes(one_at_a_time, gate):
    futures = [one_at_a_time.submit(gate.hold) for _ in range(2)]
    nbc.shutdown()
    assert [type(future.exception()) for future in futures] == [nbc.ClusterLostError] * 2
    assert not any(future.cancel() or future.running() for future in futures)
    nbc.init(cpus=2, simulate_gpus=2, gpu_ids=[])


def test_a_program_does_not_end_before_its_futures(tmp_path):
    script = (
        "import time, nbcluster as nbc\n"
        "pool = nbc.Executor()\n"
        "pool.submit(lambda: time.sleep(0.3) or 7).add_done_callback(lambda it: print(it.result()))\n"
        "pool.shutdown(wait=False)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "7\n"


def test_max_workers_caps_what_runs_and_the_rest_keep_their_arguments(shared_cluster, gate, tmp_path):
    with nbc.Executor(1) as pool:
        running, items = pool.submit(gate.hold), [1]
        queued, cancelled = pool.submit(sum, items), pool.submit((tmp_path / "ran").touch)
        items.append(2)
        until(running.running)
        assert nbc.remote(abs).remote(-1).result() == 1  # So a CPU was free for it.
        with pytest.raises(cf.TimeoutError):
            queued.result(0.01)
        assert not queued.running() and cancelled.cancel() and cf.wait([cancelled]).done
        gate.open()
    assert (queued.result(), (tmp_path / "ran").exists()) == (1, False)
    with pytest.raises(ValueError, match="max_workers"):
        nbc.Executor(max_workers=0)


def test_a_task_lends_its_cpus_to_calls_that_are_still_queued(one_at_a_time):
    def outer():
        with nbc.Executor(1, cpus=2) as inner:
            return [inner.submit(abs, -n) for n in range(3)][-1].result()

    assert one_at_a_time.submit(outer).result() == 2


def test_an_initializer_runs_once_in_each_worker_and_all_that_it_sets_lasts(run_script):
    source = """
        import os, random
        model, state, count = None, {}, 0

        def load(name):
            global model, count
            model, count = name.upper(), 10
            state["pid"], os.environ["READY"] = os.getpid(), "yes"
            random.seed(1)

        def helper():
            return model

        def use(crashes):
            global count
            if crashes and not os.path.exists("crashed"):
                open("crashed", "w").close()
                os._exit(1)
            count += 1
            return helper(), state["pid"] == os.getpid(), os.environ["READY"], count, random.randrange(100)

        nbc.init(cpus=2)
        with nbc.Executor(1, initializer=load, initargs=("bert",)) as pool:
            print(*pool.map(use, [False, False, True]), sep="\\n")
            print(nbc.remote(lambda: os.environ.get("READY")).remote().result())
        print(nbc.remote(abs, cpus=2).remote(-1).result())
    """
    first, second = (f"('BERT', True, 'yes', {end})" for end in ("11, 17", "12, 72"))
    assert run_script(source).splitlines() == [first, second, first, "None", "1"]


def test_an_initializer_that_fails_breaks_its_executor(shared_cluster):
    with nbc.Executor(initializer=divmod, initargs=(1, 0)) as pool:
        with pytest.raises(cf.BrokenExecutor, match="ZeroDivisionError"):
            pool.submit(abs, 1).result()
        with pytest.raises(cf.BrokenExecutor):
            pool.submit(abs, 1)
    with pytest.raises(TypeError, match="callable"):
        nbc.Executor(initializer=1)


def test_chunksize_makes_fewer_tasks_and_an_error_keeps_its_place(pool):
    def chunked(a, b):
        return a // b

    results = pool.map(chunked, [nbc.put(8), *range(9)], [1, 1, 1, 1, 1, 1, 0, 1, 1, 1], chunksize=4)
    assert [next(results) for _ in range(6)] == [8, 0, 1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert sum(task.name == "chunked" for task in nbc.tasks()) == 3
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=-1)


def test_it_keeps_no_callable_argument_or_result_alive(pool, gate):
    class Thing:
        def copy(self, other):
            return other

    unfinished, thing, argument = pool.submit(gate.hold), Thing(), Thing()
    result = pool.submit(thing.copy, argument).result()
    alive = weakref.WeakSet([thing, argument, result])
    del thing, argument, result
    until(lambda: not alive)
    gate.open()
    assert unfinished.result() == "released"


@pytest.mark.slow
def test_a_queued_call_says_why_it_waits(shared_cluster, capsys):
    in_the_way, said = nbc.remote(type("Hog", (), {}), cpus=2).remote(), []
    until(lambda: not nbc.resources().free["cpus"])

    def make_room():
        until(lambda: said.append(capsys.readouterr().err) or "Hog" in "".join(said))
        nbc.kill(in_the_way)

    threading.Thread(target=make_room).start()
    with nbc.Executor(initializer=int) as pool:
        assert pool.submit(abs, -1).result() == 1
