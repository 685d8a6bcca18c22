"""`--each` and `--ranks`."""

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(_module_kernel):
    """Two nodes, each with two CPUs and two simulated GPUs."""
    _module_kernel.run(
        "%reset -f\n%load_ext nbcluster\nimport nbcluster as nbc, os, time\n"
        "nbc.init(local_nodes=2, cpus=2, simulate_gpus=2, gpu_ids=[])"
    )
    yield _module_kernel
    _module_kernel.until_all_is_free()


def test_each_node_runs_once_on_every_node_of_a_full_cluster(kernel):
    kernel.run("group = nbc.placement_group([{'cpus': 2}] * 2)\ngroup.wait()")
    cell = kernel.run(
        "%%remote --each node\nimport json\nwhere = nbc.context().node\nprint('a\\nb')\nlen(where)"
    )
    kernel.run("group.remove()")
    assert sorted(cell.stdout.splitlines()) == [f"[local-{n}] {text}" for n in (0, 1) for text in "ab"]
    assert sorted(cell.value.splitlines()) == ["[local-0] 7", "[local-1] 7"]
    assert kernel.value("sorted(where.items())") == "[('local-0', 'local-0'), ('local-1', 'local-1')]"
    assert kernel.value("len(where), where['local-1'], json.dumps(1)") == "(2, 'local-1', '1')"
    for misuse in ("min(where)", "bool(where)"):
        assert ".values()" in kernel.attempt(misuse).error


def test_each_gpu_gives_each_copy_its_gpu_and_later_its_own_entry(kernel):
    kernel.run("%%remote --each gpu\nclass Seen(list): pass\nseen = Seen(nbc.context().gpu_ids)")
    kernel.run("%%remote --each gpu\nseen.append(nbc.context().node)")
    expected = {f"local-{node}:{gpu}": [gpu, f"local-{node}"] for node in (0, 1) for gpu in (0, 1)}
    assert (
        kernel.value(f"dict(seen.items()) == {expected}, {{type(v) for v in seen.values()}} == {{Seen}}")
        == "(True, True)"
    )
    assert kernel.value("%%remote\nlen(seen)") == "4"


def test_an_input_that_copies_change_takes_the_first_ones_value_with_a_warning_if_they_differ(kernel):
    kernel.run("same, different = [], []")
    cell = kernel.run("%%remote --ranks 2\nsame.append(1)\ndifferent.append(nbc.context().rank)")
    assert "`different`" in cell.stderr
    assert "`same`" not in cell.stderr
    assert kernel.value("same, different") == "([1], [0])"


def test_a_copy_that_does_not_assign_a_name_keeps_its_old_value(kernel):
    kernel.run("best = 'old'")
    for _ in range(2):
        kernel.run("%%remote --ranks 2\nif nbc.context().rank: best = fresh = 'new'")
        assert kernel.value("best, fresh") == "(Gathered({0: 'old', 1: 'new'}), Gathered({1: 'new'}))"


def test_values_are_in_the_order_of_the_ranks_whatever_the_name_held_before(kernel):
    kernel.run("%%remote --ranks 2\nif nbc.context().rank: loss = 'old'")
    kernel.run("%%remote --ranks 2\nloss = nbc.context().rank")
    assert kernel.value("list(loss.values())") == "[0, 1]"


def test_functions_that_differ_between_copies_come_with_a_warning(kernel):
    cell = kernel.run("%%remote --ranks 2\ndef same(): pass\ndef own(rank=nbc.context().rank): return rank")
    assert ("`own`" in cell.stderr, "`same`" in cell.stderr, kernel.value("own()")) == (True, False, "0")


def test_ranks_have_torchruns_variables_and_see_their_nodes_gpus(kernel):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"]
    kernel.run(
        "%%remote --ranks 4 --ranks-per-node 2 --gpus 1\n"
        f"numbers = [int(os.environ[name]) for name in {names}]\n"
        "master = os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']\n"
        "visible = os.environ['CUDA_VISIBLE_DEVICES'].split(',')\n"
        "own = len(visible) == 2 and visible[numbers[1]].endswith(str(nbc.context().gpu_ids[0]))"
    )
    assert kernel.value("list(numbers.values())") == str([[rank, rank % 2, 4, 2] for rank in range(4)])
    assert kernel.value("len(set(master.values())), all(own.values())") == "(1, True)"


def test_ranks_that_cannot_all_start_start_none(kernel):
    cell = kernel.attempt("%%remote --ranks 5 --gpus 1\nprint('started')")
    assert (cell.error.partition(":")[0], cell.stdout) == ("UnschedulableError", "")


def test_one_failure_stops_the_other_ranks(kernel):
    cell = kernel.attempt(
        "%%remote --ranks 2\nif nbc.context().rank: raise ValueError('bad')\ntime.sleep(600)"
    )
    assert cell.error == "ValueError: bad"
    assert "failed on rank 1" in cell.stderr
    assert "stopped on rank 0" in cell.stderr


def test_the_same_error_on_every_copy_shows_once(kernel):
    cell = kernel.attempt("%%remote --each node\n1 / 0")
    assert cell.error == "ZeroDivisionError: division by zero"
    assert cell.stderr == "nbcluster: The cell failed on local-0 and local-1, as shown below.\n"


def test_ranks_combine_with_a_workspace(kernel):
    kernel.run(
        "%%remote --ranks 2 -w gang\nsteps = (nbc.context().rank * 10 + n for n in range(9))\nnext(steps)"
    )
    kernel.run("%%remote -w gang\nsecond = next(steps)")
    assert kernel.value("second") == "Gathered({0: 1, 1: 11})"
    kernel.run("%cluster close gang --discard")


def test_a_large_entry_is_fetched_when_it_is_picked(kernel):
    kernel.run("%%remote --ranks 2\nimport numpy as np\nbig = np.full(9_000_000, nbc.context().rank)")
    assert kernel.value("int(big[1][0]), repr(big).count('RemoteVariable')") == "(1, 1)"
    kernel.run("del big")


def test_a_line_that_one_copy_has_not_ended_is_not_continued_by_another(kernel, tmp_path):
    go = tmp_path / "go"
    cell = kernel.start(
        "%%remote --ranks 2\nimport os, time\nprint('half', end='', flush=True)\n"
        f"while not os.path.exists({str(go)!r}): time.sleep(0.01)\nprint()"
    )
    kernel.until(lambda: cell.stdout.count("half") == 2)
    go.touch()
    assert sorted(kernel.finish(cell).stdout.splitlines()) == ["[rank 0] half", "[rank 1] half"]
