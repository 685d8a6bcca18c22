"""Values that cannot be pickled, in the plain workers that made them. `cases/alive.txt` has their results."""

import os
import signal

import pytest

pytestmark = pytest.mark.slow

HOLDER = (
    "import os, threading, numpy as np\n"
    "class Holder:\n"
    "    def __init__(self, data): self.data, self.lock = data, threading.Lock()\n"
)
MAKE = "\nbig = np.zeros(9_000_000)\nholder, pid = Holder(big), os.getpid()\nholder.data += 1"
GPUS = "os.environ['CUDA_VISIBLE_DEVICES'], nbc.context().gpu_ids"


@pytest.fixture(autouse=True)
def holder_class(kernel):
    kernel.run(HOLDER)


def states(kernel):
    return kernel.value("[each.reason for each in nbc.workers() if 'alive' in each.reason]")


def test_it_is_said_once_and_reserves_nothing(kernel):
    cell = "%%remote --gpus 1\nonce = (n for n in range(3))"
    said = kernel.run(cell).stderr
    assert "`once` cannot be pickled, so it stays alive in this cell's worker" in said
    assert "after 30 min without such a cell, or when other work needs its GPU" in said
    assert "`%cluster keep once`" in said
    assert kernel.run(cell).stderr == kernel.run("%%remote\nnext(once)").stderr == ""
    assert kernel.value("nbc.resources().free == nbc.resources().total") == "True"
    assert "Kept alive in workers: once" in kernel.run("%cluster status").stdout
    assert "Use it in a plain `%%remote` cell" in kernel.attempt("next(once)").error


@pytest.mark.parametrize(
    "code",
    [
        "with open('log', 'w') as f: f.write('x')",
        "import csv\nwith open('log', 'w') as f: writer = csv.DictWriter(f, ['a'])",
        "import concurrent.futures as cf\nwith cf.ThreadPoolExecutor() as pool: pool.submit(int)",
        "import tqdm\nwith tqdm.tqdm(total=1, file=open(os.devnull, 'w')) as bar: bar.update()",
        "threading.Lock()",
    ],
)
def test_what_is_finished_or_only_shown_keeps_no_worker(kernel, code):
    assert kernel.run(f"%%remote\n{code}").stderr == ""
    assert "Kept alive" not in kernel.run("%cluster status").stdout


def test_other_work_takes_a_free_gpu_first_and_then_ends_it_with_a_message(kernel):
    kernel.run("%%remote --gpus 1" + MAKE)
    kernel.run("%%remote\nholder.data += 1")
    kernel.run("nbc.remote(gpus=1)(os.getpid).remote().result()")
    assert kernel.value("%%remote --gpus 1\nos.getpid() == pid") == "False"
    assert kernel.value("%%remote --gpus 1\nholder.data[0] += 1\nos.getpid() == pid") == "True"
    taking = kernel.run("nbc.remote(gpus=2, name='wide')(os.getpid).remote().result()")
    assert "`holder` is lost: the worker of In[" in taking.stderr
    assert "as its GPU was needed for task 'wide'" in taking.stderr
    assert "as its GPU was needed for task 'wide'" in kernel.attempt("%%remote\nholder").error
    assert kernel.value("%%remote\nfloat(big[0]), float(big[1])") == "(3.0, 2.0)"
    assert kernel.value("float(big[0])") == "3.0"


def test_what_it_shared_is_safe_when_its_process_dies_whatever_that_is_called_now(kernel):
    kernel.run("%%remote" + MAKE)
    kernel.run("%%remote\nrenamed = big")
    kernel.run("del big")
    last = kernel.run("%%remote\nholder.data += 1")
    pid = int(kernel.value("pid"))
    os.kill(pid, signal.SIGKILL)
    kernel.run("while pid in [each.pid for each in nbc.workers()]: pass")
    assert kernel.value("%%remote\nfloat(renamed[0]), os.getpid() == pid") == "(2.0, False)"
    assert last.stderr == ""
    assert "was killed by SIGKILL" in kernel.attempt("%%remote\nholder").error


def test_it_ends_after_the_configured_time(new_kernel, tmp_path):
    (tmp_path / "config.py").write_text("c.NBCluster.keep_alive = '1s'")
    kernel = new_kernel(env={"NBCLUSTER_CONFIG": str(tmp_path / "config.py")})
    cell = kernel.run("%%remote\nlog = open('log', 'w')\nlog.write('one');")
    kernel.until(lambda: "`log` is lost" in cell.stderr)
    assert "as no cell had used it for 1" in cell.stderr
    assert (tmp_path / "log").read_text() == "one"


def test_it_gives_way_at_max_workers_and_does_not_block_stopping(new_kernel):
    kernel = new_kernel()
    kernel.run(HOLDER + "nbc.init(cpus=1, max_workers=1)")
    kernel.run("%%remote\nlock = threading.Lock()")
    assert "max_workers" in kernel.run("nbc.remote(os.getpid).remote().result()").stderr
    kernel.run("%%remote" + MAKE)
    assert "`holder` cannot be pickled, and ends with its worker" in kernel.run("%cluster stop").stderr
    assert kernel.value("float(big[0])") == "1.0"


def test_tasks_and_background_cells_leave_it_alone_and_it_is_let_go_with_its_last_value(kernel):
    kernel.run("%%remote" + MAKE)
    kernel.run("%%remote -b\nother = os.getpid()")
    pids = "nbc.get([nbc.remote(os.getpid).remote() for _ in range(20)])"
    assert kernel.value(f"pid in [other, *{pids}]") == "False"
    assert "keeps values alive after cell" in states(kernel)
    kernel.run("del holder")
    kernel.until(lambda: states(kernel) == "[]")
    assert kernel.value("float(big[0]), pid in [each.pid for each in nbc.workers()]") == "(1.0, True)"


def test_background_cells_use_it_in_order(kernel):
    kernel.run("%%remote -b\nnumbers = (n for n in range(9))")
    for name in "abc":
        kernel.run(f"%%remote -b\n{name} = next(numbers)")
    assert kernel.value("%%remote\nnext(numbers)") == "3"
    assert kernel.value("a, b, c") == "(0, 1, 2)"


def test_a_reader_gets_its_gpu_or_brings_one_and_a_request_that_cannot_be_met_is_explained(kernel):
    kernel.run("%%remote\nnumbers = (n for n in range(9))")
    on_gpu = kernel.value(f"%%remote --gpus 1\nnext(numbers)\n{GPUS}")
    assert on_gpu.endswith(("[0])", "[1])"))
    assert kernel.value(f"%%remote\nnext(numbers)\n{GPUS}") == on_gpu
    assert "That worker has 1 GPU" in kernel.attempt("%%remote --gpus 2\nnext(numbers)").error
    assert "another --env" in kernel.attempt("%%remote --env A=1\nnext(numbers)").error
    assert "plain `%%remote` cell" in kernel.attempt("%%remote --each node\nnext(numbers)").error
    kernel.run("%%remote --env A=1\nlock = threading.Lock()")
    assert "they cannot meet" in kernel.attempt("%%remote\nwith lock: next(numbers)").error
    assert kernel.value("%%remote\nnext(numbers)") == "2"


def test_keep_makes_it_a_workspace_that_reserves_its_gpu(kernel):
    assert "No worker is keeping anything" in kernel.attempt("%cluster keep holder").error
    kernel.run("seen = []")
    kernel.run("%%remote --gpus 1" + MAKE + "\nholder.seen = seen")
    assert "now workspace 'holder', and reserves 1 GPU" in kernel.run("%cluster keep holder").stdout
    assert kernel.value("nbc.resources().free['gpus']") == "1.0"
    kernel.run("seen.append(1)")
    cell = "%%remote -w holder --gpus 1\nholder.data += 1\nos.getpid() == pid, holder.seen"
    assert kernel.value(cell) == "(True, [1])"
    assert "--workspace holder" in kernel.attempt("%%remote\nholder").error
    assert kernel.value("float(big[0])") == "2.0"
    kernel.run("%cluster close holder --discard")
    assert kernel.value("nbc.resources().free['gpus']") == "2.0"


def test_a_cell_that_reads_a_fetched_value_still_runs_beside_its_holder(kernel):
    kernel.run("%%remote --gpus 2" + MAKE)
    kernel.run("big[0] = 5")
    assert kernel.value("%%remote --gpus 2\nbig[0] += 1\nos.getpid() == pid") == "True"
    assert kernel.value("%%remote\nfloat(holder.data[0])") == "6.0"


def test_an_input_that_only_gains_something_unpicklable_stays_in_the_notebook(kernel):
    kernel.run("state = {}")
    assert "cannot come back" in kernel.run("%%remote\nstate['lock'] = threading.Lock()").stderr
    assert kernel.value("state") == "{}"
