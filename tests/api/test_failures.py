"""Bad input, crashes, retries and cancelling. Each gives one clear error, and the next task works."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError

import pytest

import nbcluster as nbc
from nbcluster.api import session
from tests.support.waiting import is_running, until


@pytest.fixture(autouse=True)
def next_task_works(shared_cluster):
    yield
    assert call.remote(abs, -1).result(timeout=60) == 1


@nbc.remote
def call(function, *args):
    return function(*args)


def test_an_unpicklable_argument_is_named_with_the_path_to_the_culprit():
    @nbc.remote
    def fit(rate, trainer): ...

    with pytest.raises(nbc.SerializationError, match=r"`trainer\['log'\]\[0\]` is a .*lock"):
        fit.remote(0.1, {"log": [threading.Lock()]})
    with pytest.raises(nbc.SerializationError, match="lock"):
        nbc.put(threading.Lock())


def test_an_unpicklable_global_is_named():
    lock = threading.Lock()
    with pytest.raises(nbc.SerializationError, match=r"`.*lock.*` is a"):
        nbc.remote(lambda: lock.locked()).remote()


def test_an_unpicklable_result_fails_only_its_task():
    with pytest.raises(nbc.SerializationError, match=r"result of call .*`result\[1\]` is a generator"):
        call.remote(lambda: [0, (n for n in "ab")]).result()


def test_a_value_that_cannot_be_loaded_fails_on_either_side():
    class Brittle:
        def __reduce__(self):
            return int, ("not a number",)

    for ref in (call.remote(id, Brittle()), call.remote(Brittle), call.remote(id, nbc.put(Brittle()))):
        with pytest.raises(nbc.SerializationError, match="cannot be loaded: ValueError"):
            ref.result()


def test_an_exception_with_an_unpicklable_part_keeps_its_type():
    def fail():
        raise LookupError("gone", threading.Lock())

    with pytest.raises(LookupError, match="gone"):
        call.remote(fail).result()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: sys.exit(3), r"called sys\.exit\(3\)"),
        (lambda: exec("raise KeyboardInterrupt"), "raised KeyboardInterrupt"),
    ],
)
def test_what_would_stop_a_program_is_a_plain_error(function, words):
    with pytest.raises(nbc.ClusterError, match=words):
        call.remote(function).result()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: os._exit(7), "exited with code 7"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    ],
)
def test_a_crash_is_named(function, words):
    with pytest.raises(nbc.WorkerLostError, match=words):
        call.options(retries=0).remote(function).result()


def test_a_crash_is_seen_although_a_forked_child_keeps_the_sockets_open(gate):
    def crash():
        if not os.fork():
            gate.pause()
        while not gate.arrivals():
            time.sleep(0.01)
        os._exit(1)

    with pytest.raises(nbc.WorkerLostError):
        call.options(retries=0).remote(crash).result(timeout=60)
    until(lambda: not is_running(int(gate.arrivals()[0])))


def test_a_worker_that_cannot_start_fails_its_task_with_what_it_printed():
    with pytest.raises(nbc.WorkerLostError, match="PYTHONHASHSEED"):
        call.options(env={"PYTHONHASHSEED": "soon"}).remote(abs, 1).result(timeout=60)


def test_a_task_that_closes_its_output_and_wanders_off_does_not_harm_the_next(capsys):
    def wreck():
        sys.stdout.close()
        os.chdir("/")

    def look():
        print("still here")
        return os.getcwd()

    on_one_worker = call.options(gpu_ids=0)
    on_one_worker.remote(wreck).result()
    assert on_one_worker.remote(look).result() == os.getcwd()
    assert capsys.readouterr().out == "still here\n"


def test_a_lost_worker_is_retried_twice_by_default(gate):
    def crash():
        gate.arrive(nbc.context().attempt)
        os._exit(1)

    with pytest.raises(nbc.WorkerLostError, match="tried 3 times"):
        call.remote(crash).result()
    assert gate.arrivals() == ["0", "1", "2"]


def test_the_codes_own_exception_is_never_retried(gate):
    with pytest.raises(ZeroDivisionError):
        call.options(retries=5).remote(lambda: (gate.arrive(), 1 / 0)).result()
    assert len(gate.arrivals()) == 1


def test_tasks_queued_behind_a_crash_run_once_and_use_no_retry(gate):
    @nbc.remote(retries=1)
    def step(n):
        attempt = nbc.context().attempt
        if n == 300 and not attempt:
            os._exit(1)
        gate.arrive(n)
        return attempt

    assert step.map(range(600)) == [n == 300 for n in range(600)]
    assert sorted(map(int, gate.arrivals())) == list(range(600))


def test_cancel_interrupts_running_code_and_keeps_the_worker(gate):
    def work():
        try:
            gate.pause()
        except KeyboardInterrupt:
            gate.arrive("interrupted")
            raise

    ref = call.remote(work)
    (pid,) = gate.reached()
    dependent = call.remote(abs, ref)
    assert ref.cancel() and ref.done() and not ref.cancel()
    for each in (ref, dependent):
        with pytest.raises(CancelledError):
            each.result()
    assert gate.reached(2)[1] == "interrupted"
    until(lambda: nbc.resources().free["cpus"] == 2)
    assert is_running(int(pid))


def test_a_cancelled_task_that_waited_never_runs(gate):
    blocker = call.options(cpus=2).remote(gate.pause, "blocker")
    queued, after = call.remote(gate.arrive, "queued"), call.remote(gate.arrive, "after")
    assert queued.cancel()
    gate.open()
    nbc.get([blocker, after])
    assert gate.arrivals() == ["blocker", "after"] and not after.cancel()


def test_cancel_reaches_subprocesses_and_nested_tasks(gate):
    def parent():
        sleeper = subprocess.Popen(["sleep", "600"])
        gate.arrive(sleeper.pid)
        multiprocessing.get_context("fork").Process(target=gate.pause).start()
        call.remote(gate.pause).result()

    ref = call.remote(parent)
    pids = set(map(int, gate.reached(3))) - {worker.pid for worker in nbc.workers()}
    ref.cancel()
    assert len(pids) == 2
    until(lambda: not any(map(is_running, pids)) and nbc.resources().free["cpus"] == 2)


def test_interrupting_a_map_cancels_what_is_left(gate, request):
    def interrupt():
        gate.reached(2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        nbc.remote(gate.pause).map(range(50), progress=False)
    until(lambda: nbc.resources().free["cpus"] == 2)
    assert len(gate.arrivals()) == 2


@pytest.mark.parametrize("method", ["map", "imap"])
def test_an_interrupt_just_after_a_submission_cancels_that_one_too(gate, monkeypatch, method):
    client = session.client()
    submit = client.submit

    def interrupted(*arguments):
        submit(*arguments)
        gate.reached()
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(getattr(nbc.remote(gate.pause), method)(range(50)))
    until(lambda: nbc.resources().free["cpus"] == 2)


@pytest.mark.slow
def test_code_that_ignores_a_cancel_holds_its_gpu_until_it_is_killed(gate):
    def stubborn():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        gate.pause()

    ref = call.options(gpu_ids=0).remote(stubborn)
    pid = int(gate.reached()[0])
    ref.cancel()
    assert not call.options(gpu_ids=0).remote(os.path.exists, f"/proc/{pid}").result(timeout=60)
    assert len(gate.arrivals()) == 1


def test_quick_tasks_are_not_stuck_behind_one_that_turns_out_long(gate):
    @nbc.remote
    def step(n):
        if n == 400:
            gate.pause()

    refs = [step.remote(n) for n in range(800)]
    assert nbc.wait(refs, num_returns=799, timeout=60)[1] == [refs[400]]
    gate.open()
