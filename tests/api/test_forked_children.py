"""A forked child, such as a DataLoader's worker, uses its parent's Refs and handles."""

import multiprocessing

import numpy as np
import pytest

import nbcluster as nbc
from tests.support.waiting import until

pytestmark = [
    pytest.mark.usefixtures("shared_cluster"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@nbc.remote
class Counter:
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total


def in_child(function):
    """What it returns or raises in a forked process."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def run():
        try:
            theirs.send(function())
        except Exception as error:
            theirs.send(error)

    child = context.Process(target=run)
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def use_from_a_child():
    large, counter = nbc.put(np.arange(1_000_000)), Counter.remote()
    pending = nbc.remote(lambda: np.ones(1_000_000), cpus=0.5).remote()
    counter.add.remote(1).result()

    def use():
        task = nbc.remote(lambda array: int(array[-1]), cpus=0.5).remote(large)
        grandchild = in_child(lambda: counter.add.remote(10).result(30))
        return int(large.result(30)[5]), int(pending.result(30).sum()), task.result(30), grandchild

    return in_child(use), counter.add.remote(100).result(), len(large.result())


def test_in_a_child_of_the_program_or_of_a_task():
    expected = (5, 1_000_000, 999_999, 11), 111, 1_000_000
    assert use_from_a_child() == expected
    assert nbc.remote(use_from_a_child).remote().result() == expected


def test_a_call_that_a_child_makes_as_it_ends_is_not_lost():
    counter = Counter.remote()
    in_child(lambda: counter.add.remote(7) and None)
    until(lambda: counter.add.remote(0).result() == 7)


def test_a_timeout_holds_and_a_stream_says_whose_it_is(gate):
    def numbers():
        yield 1

    paused, stream = nbc.remote(gate.pause).remote(), nbc.remote(numbers).remote()
    assert isinstance(in_child(lambda: paused.result(0.1)), TimeoutError)
    assert "Only the process that called numbers" in str(in_child(lambda: next(stream)))
    gate.open()


def test_a_child_can_still_start_a_cluster_of_its_own():
    small = nbc.put(1)

    def start():
        value = small.result()
        nbc.init(cpus=1, gpu_ids=[])
        cpus = nbc.resources().total["cpus"]
        nbc.shutdown()
        return value, cpus

    assert in_child(start) == (1, 1)
    assert nbc.resources().total["cpus"] == 2


@pytest.mark.slow
def test_a_data_loaders_workers_read_refs_and_call_actors(run_script):
    source = """
        import numpy as np, torch

        @nbc.remote
        class Labels:
            def of(self, number):
                return number * 10

        class Data(torch.utils.data.Dataset):
            def __init__(self):
                self.shards = [nbc.put(np.full(500_000, number)) for number in range(4)]
                self.labels = Labels.remote()

            def __len__(self):
                return 4

            def __getitem__(self, n):
                return int(nbc.get(self.shards[n], timeout=30)[-1]) + self.labels.of.remote(n).result()

        def load():
            loader = torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")
            return [int(each) for _ in range(2) for each in loader]

        import warnings; warnings.simplefilter("ignore")
        print(load() == nbc.remote(load).remote().result() == [0, 11, 22, 33] * 2)
    """
    assert run_script(source) == "True\n"
