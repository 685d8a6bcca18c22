import re
import subprocess
import sys

import pytest

from tests.support.waiting import is_running, until

pytestmark = pytest.mark.slow


def test_a_workspace_keeps_its_process_its_gpu_and_its_state(kernel):
    kernel.run(
        "%%remote -w fit --gpus 1\nimport os, random\nrandom.seed(1)\npid = os.getpid()\nf = open('log', 'w')"
    )
    assert kernel.value("nbc.resources().free['gpus']") == "1.0"
    cell = (
        "%%remote --workspace fit\n"
        "os.getpid() == pid, round(random.random(), 3), f.closed, len(nbc.context().gpu_ids)"
    )
    assert kernel.value(cell) == "(True, 0.134, False, 1)"
    assert "simulated" in kernel.value("%cluster workspaces")
    assert "another request (1 GPU)" in kernel.attempt("%%remote -w fit --gpus 2\n1").error
    assert "`f` cannot leave workspace 'fit'" in kernel.attempt("%cluster close fit").error
    kernel.run("%cluster close fit --discard")
    assert kernel.value("nbc.resources().free['gpus']") == "2.0"
    assert "That workspace was closed" in kernel.attempt("f").error


def test_notebook_edits_reach_values_that_never_leave(kernel):
    kernel.run("settings, factor, seen = {'step': 1}, 1, []")
    kernel.run(
        "%%remote -w w\nimport threading\n"
        "class Trainer:\n"
        "    def __init__(self, settings, seen): self.settings, self.seen, self.lock = settings, "
        "seen, threading.Lock()\n"
        "    def step(self): self.seen.append(self.settings['step'] * factor)\n"
        "trainer = Trainer(settings, seen)"
    )
    kernel.run("settings['step'], factor = 2, 10")
    kernel.run("%%remote -w w\ntrainer.step()")
    assert kernel.value("seen") == "[20]"


def test_a_kept_value_reaches_other_places_and_close_fetches_it(kernel):
    kernel.run("%%remote -w a\nimport numpy as np\nbig = np.ones(9_000_000)\naddress = id(big)")
    assert (
        kernel.value("%%remote\nint(big.sum())") == kernel.value("%%remote -w b\nint(big.sum())") == "9000000"
    )
    assert kernel.value("float(big[0])") == "1.0"
    assert kernel.value("%%remote -w a\nbig[0] = 2\nid(big) == address") == "True"
    kernel.run("%cluster close a")
    assert kernel.value("float(big[0])") == "2.0"


def test_a_cell_that_only_reads_a_fetched_value_leaves_the_notebook_its_copy(kernel):
    kernel.run("%%remote -w w --out n\nkept, n = [1], 1")
    kernel.run("holder = [kept]")
    assert kernel.value("%%remote -w w\nsum(kept)") == "1"
    assert kernel.value("holder[0] is kept") == "True"


def test_no_out_leaves_a_workspaces_names_as_they_were(kernel):
    kernel.run("%%remote -w w --out n\nrebound, deleted, n = [1], [2], 1")
    kernel.run("%%remote -w w --no-out\nrebound = 'new'\ndel deleted")
    assert kernel.value("rebound, deleted") == "([1], [2])"


def test_a_closed_file_does_not_keep_a_workspace_open(kernel):
    kernel.run("%%remote -w w\nwith open('log', 'w') as f:\n    f.write('x')")
    kernel.run("%cluster close w")
    assert kernel.value("%cluster workspaces") == "No workspaces."


def test_finding_that_a_value_is_too_large_does_not_pickle_all_of_it(kernel, tmp_path):
    count = tmp_path / "pickled"
    kernel.run(
        "%%remote -w w\n"
        "class Chunk:\n"
        "    def __reduce__(self):\n"
        f"        with open({str(count)!r}, 'a') as file: file.write('x')\n"
        "        return bytes, (bytes(10_000_000),)\n"
        "chunks = [Chunk() for _ in range(100)]"
    )
    assert len(count.read_text()) == 7


def test_rebinding_a_name_frees_the_value_in_the_workspace(kernel):
    kernel.run("%%remote -w w\nimport tempfile\nscratch = tempfile.NamedTemporaryFile()\npath = scratch.name")
    assert kernel.value("import os\nos.path.exists(path)") == "True"
    kernel.run("scratch = None")
    kernel.until(lambda: kernel.value("os.path.exists(path)") == "False")


def test_when_a_workspace_dies_its_variables_say_so_and_the_rest_live_on(kernel):
    kernel.run("%%remote -w w --gpus 1\nimport numpy as np, os\nbig, small = np.ones(9_000_000), [1]")
    assert "exited with code 3" in kernel.attempt("%%remote -w w\nos._exit(3)").error
    for use in ("big.sum()", "%%remote\nbig.sum()", "%%remote -w w\nbig.sum()"):
        assert kernel.attempt(use).error.startswith("ObjectLostError: `big` lived only in workspace 'w'")
    assert kernel.value("%%remote -w w\nsmall, len(nbc.context().gpu_ids)") == "([1], 1)"


def test_an_interrupt_leaves_the_workspace_alive(kernel):
    kernel.run("%%remote -w w\nsteps = (n for n in range(9))")
    cell = kernel.start("%%remote -w w\nimport time\nnext(steps)\nprint('in')\ntime.sleep(600)")
    kernel.until(lambda: cell.stdout)
    kernel.interrupt()
    assert kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert kernel.value("%%remote -w w\nnext(steps)") == "1"


def test_a_workspace_that_could_not_start_is_forgotten(kernel):
    assert kernel.attempt("%%remote -w w --gpus 9\n1").error.startswith("UnschedulableError")
    assert kernel.value("%cluster workspaces") == "No workspaces."
    assert kernel.run("%%remote -w w\n1").stderr == ""


def test_detached_needs_a_machine_that_outlives_the_kernel(kernel):
    error = kernel.attempt("%%remote -w w --detached\n1").error
    assert "outlives this kernel" in error and "%cluster add ssh" in error


@pytest.fixture
def standing(tmp_path):
    file = str(tmp_path / "lab.json")
    command = [sys.executable, "-m", "nbcluster"]
    subprocess.run([*command, "head", "--cluster-file", file, "--daemon"], check=True)
    try:
        subprocess.run([*command, "node", file, "--cpus", "1", "--daemon"], check=True)
        yield {"NBCLUSTER_CLUSTER": file}
    finally:
        subprocess.run([*command, "stop", file], check=True)


def test_a_detached_workspace_outlives_its_kernel_and_replays_what_it_printed(standing, new_kernel, tmp_path):
    first = new_kernel(env=standing)
    first.run("class Model:\n    def size(self): return len(self.weights) * scale\nscale = 2")
    first.run(
        "%%remote -w w --detached\nimport numpy as np, os, time\n"
        "model = Model()\nmodel.weights = np.ones(9_000_000)\nsteps = (n for n in range(9))"
    )
    running = first.run(
        "%%remote -w w -b\nprint('started')\n"
        "while not os.path.exists('go'): time.sleep(0.05)\nprint('missed')\nloss = 0.5"
    )
    first.until(lambda: running.stdout)
    first.run("%cluster status")
    first.manager.signal_kernel(9)
    until(lambda: not is_running(first.pid))

    (tmp_path / "go").touch()  # Before the head can have noticed.

    second = new_kernel(env=standing)
    assert "alive" in second.value("%cluster workspaces")
    assert "%cluster attach w" in second.attempt("%%remote -w w --detached\n1").error
    assert second.run("%cluster attach w").stdout.startswith("missed\n")
    assert second.value("loss, model.size(), isinstance(model, Model)") == "(0.5, 18000000, True)"
    assert second.value("%%remote -w w\nnext(steps)") == "0"
    second.run("%cluster close w --discard")
    assert second.value("%cluster workspaces") == "No workspaces."


TRAINER = """%%remote -w w
import threading, numpy as np
class Model:
    def __init__(self): self.weights, self.training = np.zeros(9_000_000), True
class Trainer:
    def __init__(self, model): self.model, self.lock = model, threading.Lock()
    def train(self): self.model.weights[0] += 1
model = Model()
trainer = Trainer(model)
"""


@pytest.mark.parametrize("edit", ["model.training = False", "model.weights[1] = 5; model.training = False"])
def test_a_local_edit_does_not_part_a_large_value_from_its_unpicklable_holder(kernel, edit):
    kernel.run(TRAINER)
    for step in (1, 2):
        kernel.run(edit)
        kernel.run("%%remote -w w\ntrainer.train()")
        assert kernel.value("int(model.weights[0]), model.training") == f"({step}, False)"
        assert (
            kernel.value("%%remote -w w\ntrainer.model is model, trainer.model.training") == "(True, False)"
        )


def test_close_fetches_a_value_that_only_the_history_holds(kernel):
    kernel.run("%%remote -w w\nimport numpy as np\nnp.ones(9_000_000)")
    number = kernel.value("max(Out)")
    kernel.run(f"del globals()['_{number}']")
    for other in range(4):  # `_`, `__` and `___` move on.
        kernel.run(str(other))
    kernel.run("%cluster close w")
    assert kernel.value(f"int(Out[{number}].sum())") == "9000000"


W = "%%remote -w w\n"
HOLDER = W + "t = types.SimpleNamespace(c={}, lock=threading.Lock())"
LARGE = W + "big = types.SimpleNamespace(weights=np.zeros(9_000_000), head=[0])"
CHANGE = W + "big.head[0] += 1"
STORIES = {
    "alias": [LARGE, "best = big", CHANGE, "best.head, best is big", "best.head.append(2)", W + "big.head"],
    "container": [LARGE, "all_ = {'a': big}", CHANGE, "all_['a'].head", CHANGE, "all_['a'] is big"],
    "part": [LARGE, "head = big.head", CHANGE, "head", "head.append(2)", CHANGE, "head is big.head, head"],
    "rebound": [
        HOLDER.format("cfg"),
        "old = cfg; cfg = {'lr': 9}; old['lr'] = 4",
        W + "print(t.c); t.c['z'] = 1",
        "old['y'] = 2; old",
        W + "t.c, t.c is old",
    ],
    "rebound there": [HOLDER.format("cfg"), "old = cfg", W + "cfg = None", "old['lr'] = 4", W + "t.c"],
    "deleted": [HOLDER.format("cfg"), "cfg['lr'] = 2; del cfg", W + "t.c", W + "t.c"],
    "popped": [HOLDER.format("cfg['opt']"), "o = cfg.pop('opt')", W + "len(cfg)", "o['a'] = 2", W + "t.c"],
    "in a list": [HOLDER.format("cfg"), "runs = [cfg]; cfg = {}", W + "t.c.clear()", "runs"],
    **{
        f"changed by {other}": [
            LARGE + "\nt = types.SimpleNamespace(c=big, lock=threading.Lock())",
            f"{other}\nbig.head[0] = 5",
            W + "t.c.head.append(1); t.c is big",
            "big.head",
        ]
        for other in ("%%remote", "%%remote -w other")
    },
}


@pytest.mark.parametrize("cells", STORIES.values(), ids=STORIES)
def test_a_value_that_stays_goes_on_sharing_objects_with_the_notebook(kernel, cells):
    def play(cells):
        kernel.run("%reset -f\nimport threading, types, numpy as np\ncfg = {'lr': 1, 'opt': {}}")
        return [(cell.stdout, cell.stderr, cell.value) for cell in map(kernel.run, cells)]

    expected = play(re.sub("^%%remote.*\n", "", code) for code in cells)
    assert play(cells) == expected


def test_an_object_that_lost_its_name_and_cannot_be_pickled_does_not_stop_the_workspace(kernel):
    kernel.run("import threading, types\ncfg = {}")
    kernel.run(HOLDER.format("cfg"))
    kernel.run("cfg['lock'] = threading.Lock(); del cfg")
    assert kernel.value(W + "t.c") == "{}"


def test_changing_a_held_value_that_cannot_be_fetched_says_that_its_holders_keep_the_old_one(kernel):
    kernel.run(
        W + "import threading\nclass OnGpu:\n    __cuda_array_interface__ = {}\n"
        "model = [OnGpu()]\ntrainer = (model, threading.Lock())"
    )
    assert kernel.run("%%remote\nlen(model)").stderr == ""
    assert "change it in a cell that has `--workspace w`" in kernel.run("%%remote\nmodel.append(1)").stderr
