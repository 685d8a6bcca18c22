import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor

import joblib
import numpy
import pytest
from joblib import Parallel, delayed

import nbcluster as nbc
from nbcluster import system
from nbcluster.client import shipping


@pytest.fixture
def backend(shared_cluster):
    with joblib.parallel_config(backend="nbcluster"):
        yield


@pytest.mark.slow
def test_a_grid_search_runs_in_the_cluster_and_finds_what_it_finds_here(shared_cluster):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    def search():
        scoring = {"accuracy": "accuracy", "pid": lambda *_: os.getpid()}
        tree = DecisionTreeClassifier(random_state=0)
        grid = GridSearchCV(tree, {"max_depth": [1, 2, 3]}, cv=3, scoring=scoring, refit="accuracy")
        return grid.fit(*load_iris(return_X_y=True)).cv_results_

    here = search()
    with joblib.parallel_config(backend="nbcluster"):
        there = search()
    assert list(there["mean_test_accuracy"]) == list(here["mean_test_accuracy"])
    assert set(there["split0_test_pid"]) <= {worker.pid for worker in nbc.workers()}


def test_results_keep_their_order_as_a_list_and_as_a_generator(backend):
    assert Parallel()(delayed(pow)(n, 2) for n in range(500)) == [n * n for n in range(500)]
    assert list(Parallel(return_as="generator")(delayed(abs)(-n) for n in range(20))) == list(range(20))


def test_its_other_keywords_are_a_tasks_options(shared_cluster):
    with joblib.parallel_config(backend="nbcluster", gpus=1):
        assert Parallel()(delayed(lambda: len(nbc.context().gpu_ids))() for _ in range(2)) == [1, 1]


def test_an_error_is_raised_and_stops_the_other_calls(backend):
    def fail_or_linger(number):
        while number:
            time.sleep(0.01)
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        Parallel()(delayed(fail_or_linger)(number) for number in range(6))
    assert Parallel()(delayed(abs)(-n) for n in range(3)) == [0, 1, 2]


def test_what_cannot_be_pickled_is_an_error_even_in_a_late_batch(backend):
    locks = numpy.full(200_000, threading.Lock())
    with pytest.raises(nbc.SerializationError):
        Parallel()(delayed(len)(item) for item in ["text"] * 30 + [locks])


def test_a_large_array_is_stored_once_for_each_call(backend, monkeypatch):
    stored, store = [], shipping._store
    monkeypatch.setattr(shipping, "_store", lambda *args: stored.append(args[1].size) or store(*args))
    array = numpy.zeros(2_000_000)
    with Parallel(batch_size=1) as parallel:
        for value in (1, 2):
            array[:] = value
            calls = (delayed(lambda a, *, b: a[0] + b[-1])(array, b=array) for _ in range(10))
            assert parallel(calls) == [2 * value] * 10
    assert sum(size >= array.nbytes for size in stored) == 2


def test_a_task_that_uses_it_lends_its_cpus(shared_cluster):
    @nbc.remote(cpus=2)
    def outer():
        with joblib.parallel_config(backend="nbcluster"):
            return Parallel()(delayed(abs)(-n) for n in range(3))

    assert outer.remote().result() == [0, 1, 2]


@pytest.mark.parametrize("imports", ["joblib, nbcluster", "nbcluster, joblib"])
def test_it_is_registered_whichever_is_imported_first(imports):
    script = f"import {imports}; print('nbcluster' in joblib.parallel.BACKENDS)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_parallels_own_keywords_are_options_too_even_with_one_job(shared_cluster):
    def see():
        return len(nbc.context().gpu_ids), os.environ["MARK"], os.environ["OMP_NUM_THREADS"]

    with joblib.parallel_config(backend="nbcluster", inner_max_num_threads=3, idle_worker_timeout=9):
        parallel = Parallel(1, gpus=1, initializer=lambda mark: os.environ.update(MARK=mark), initargs=("a",))
        assert parallel(delayed(see)() for _ in range(2)) == [(1, "a", "3")] * 2
    with pytest.raises(TypeError, match="Did you mean gpus="):
        Parallel(backend="nbcluster", num_gpus=1)([])


def test_n_jobs_caps_what_runs_at_once(shared_cluster, gate):
    parallel = Parallel(2, "nbcluster", return_as="generator", batch_size=1, cpus=0.25)
    results = parallel(delayed(gate.pause)(n) for n in range(4))
    gate.reached(2)
    assert [task.state for task in nbc.tasks() if task.state != "done"].count("running") == 2
    assert "waiting" not in {task.state for task in nbc.tasks()}
    gate.open()
    assert list(results) == [0, 1, 2, 3]


def test_two_calls_under_one_configuration_do_not_end_each_other(backend, gate):
    results = Parallel(return_as="generator")(delayed(gate.pause)(n) for n in [7])
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(divmod)(1, 0)])
    gate.open()
    assert list(results) == [7]


@pytest.mark.parametrize("order", "CF")
def test_writes_to_a_memmap_and_to_any_view_of_it_reach_its_file(backend, tmp_path, order):
    def write(row, whole, views):
        whole[row, 0] = views["reversed"][row] = views["plain"][row] = row + 1
        whole.flush()

    shared = numpy.memmap(tmp_path / "out", "i4", "w+", offset=12, shape=(3, 50_000), order=order)
    views = {"reversed": shared[::-1, 1], "plain": numpy.asarray(shared)[:, 2]}
    Parallel()(delayed(write)(row, shared, views) for row in range(3))
    assert shared[:, :4].tolist() == [[1, 3, 1, 0], [2, 2, 2, 0], [3, 1, 3, 0]]


def test_a_memmap_that_cannot_be_shared_can_be_read_and_refuses_writes(backend, tmp_path, monkeypatch):
    shared = numpy.memmap(tmp_path / "out", "i4", "w+", shape=3)
    shared[:] = 2
    monkeypatch.setattr(system, "machine_id", lambda: "another machine than the nodes'")
    assert Parallel()([delayed(sum)(shared)]) == [6]
    with pytest.raises(ValueError, match=r"read-only.*Return the values"):
        Parallel()([delayed(shared.__setitem__)(0, 1)])


def test_a_managers_proxies_work(backend):
    with multiprocessing.get_context("spawn").Manager() as manager:
        items, lock = manager.list(), manager.Lock()
        Parallel()(
            delayed(lambda n, lock: lock.acquire() and [items.append(n), lock.release()])(n, lock)
            for n in range(3)
        )
        assert sorted(items) == [0, 1, 2]


def test_an_initializers_globals_reach_the_calls_and_its_error_is_raised(shared_cluster):
    notebook = {"__name__": "__main__", "model": None}
    exec("def load(name):\n    global model\n    model = name\ndef use():\n    return model", notebook)
    parallel = Parallel(2, "nbcluster", initializer=notebook["load"], initargs=("bert",))
    assert parallel([delayed(notebook["use"])()]) == ["bert"]
    with pytest.raises(BrokenExecutor, match="ZeroDivisionError"):
        Parallel(2, "nbcluster", initializer=lambda: 1 / 0)(delayed(abs)(n) for n in range(9))


def test_options_that_one_job_leaves_out_and_a_memmap_outside_joblib_warn(shared_cluster, tmp_path):
    with joblib.parallel_config("nbcluster", gpus=1), pytest.warns(UserWarning, match="without gpus="):
        assert Parallel(1)([delayed(os.getpid)()]) == [os.getpid()]
    with nbc.Executor() as pool, pytest.warns(UserWarning, match="its writes do not reach the file"):
        assert pool.submit(len, numpy.memmap(tmp_path / "out", "i4", "w+", shape=3)).result() == 3
