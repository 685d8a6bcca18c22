"""Where process state differs on purpose from a local cell's: tasks, copies, background cells and grants."""

import ast

import pytest

pytestmark = pytest.mark.slow

DRAW = "random.random(), float(np.random.rand())"
SEED = "import random, numpy as np\nrandom.seed(1); np.random.seed(1)\n"


def test_tasks_and_actors_get_the_settings_as_they_are_at_each_call(kernel):
    cell = kernel.run("""
import logging, os, sys, numpy as np
log = logging.getLogger("work"); log.setLevel("INFO"); log.addHandler(logging.StreamHandler(sys.stdout))
np.set_printoptions(precision=2)
def look():
    log.info("working")
    return os.environ["STEP"], str(np.array([1 / 3]))
class Looker:
    def look(self): return look()
task, refs = nbc.remote(look), []
for step in "abc":
    os.environ["STEP"] = step
    refs.append(task.remote())
refs.append(nbc.remote(Looker).remote().look.remote())
found = nbc.get(refs)
np.set_printoptions(precision=8); log.handlers.clear(); del os.environ["STEP"]
found""")
    assert ast.literal_eval(cell.value) == [(step, "[0.33]") for step in "abcc"]
    assert cell.stdout == "working\n" * 4


def test_what_a_task_sets_reaches_only_the_tasks_that_it_starts(new_kernel, tmp_path):
    (tmp_path / "knobs.py").write_text("RATE, SEEN, _cache = 1, [], None")
    kernel = new_kernel()
    kernel.run("""
import decimal, knobs, logging, os, random, sys, warnings, numpy as np
nbc.init(cpus=1)
def look():
    return (
        os.environ.get("LEAK"), os.getcwd(), "nowhere" in sys.path, logging.root.level, warnings.filters[0],
        knobs.RATE, knobs.SEEN, knobs._cache, decimal.getcontext().prec, np.get_printoptions()["precision"],
    )
@nbc.remote
def spoil():
    os.environ["LEAK"] = "1"; os.chdir("/"); sys.path.append("nowhere"); logging.root.setLevel(1)
    knobs.RATE = knobs._cache = 2; knobs.SEEN.append(1); warnings.simplefilter("error")
    decimal.getcontext().prec = np.set_printoptions(precision=1) or 3
    return os.getpid(), nbc.remote(look).remote().result() == look()
before = look()
pid, is_inherited = spoil.remote().result()
after = [nbc.remote(lambda: (os.getpid(), look())).remote().result() for _ in range(4)]""")
    assert kernel.value("is_inherited, look() == before") == "(True, True)"
    assert kernel.value("all(seen == before for _, seen in after), pid in dict(after)") == "(True, True)"


def test_a_private_global_lasts_between_calls_of_one_function(new_kernel, tmp_path):
    (tmp_path / "lazy.py").write_text(
        "_loads = 0\ndef use(_):\n    global _loads\n    _loads += 1\n    return _loads"
    )
    kernel = new_kernel()
    assert kernel.value("import lazy\nnbc.init(cpus=1)\nnbc.remote(lazy.use).map(range(3))") == "[1, 2, 3]"


def test_tasks_get_no_seed_from_the_notebook_or_from_earlier_work(kernel):
    kernel.run(f"""{SEED}
def draw(_): return {DRAW}
def seed_and_draw(_):
    drawn = draw(_); random.seed(1); np.random.seed(1)
    return drawn
drawn = nbc.remote(seed_and_draw).map(range(6)) + [draw(0)]""")
    assert kernel.value("[len(set(each)) for each in zip(*drawn)]") == "[7, 7]"


def test_background_cells_and_copies_have_streams_of_their_own_that_a_seed_repeats(kernel):
    def play():
        kernel.run(SEED)
        for name, flags in zip("abcd", ["--background"] * 2 + ["--ranks 2", "--each gpu"], strict=True):
            kernel.run(f"%%remote {flags}\n{name} = {DRAW}")
        return ast.literal_eval(kernel.value(f"[a, b, *c.values(), *d.values(), ({DRAW})]"))

    drawn = play()
    assert len({number for pair in drawn for number in pair}) == 14
    assert play() == drawn


def test_the_ranks_of_a_workspace_keep_their_own_seeds_and_settings(kernel):
    kernel.run(SEED + "import os")
    kernel.run(
        "%%remote -w ranks --ranks 2\nrandom.seed(int(os.environ['RANK']))\n"
        "os.environ.update(MINE=os.environ['RANK'], OURS='1')"
    )
    kernel.run("%%remote -w ranks\nseen = random.random(), os.environ['MINE']")
    wanted = "[(random.Random(rank).random(), str(rank)) for rank in (0, 1)]"
    assert kernel.value(f"list(seen.values()) == {wanted}") == "True"
    assert kernel.value("os.environ.get('MINE'), os.environ.pop('OURS')") == "(None, '1')"


def test_a_background_cells_settings_arrive_unless_the_user_has_set_them_since(kernel, tmp_path):
    kernel.run("import os, time, numpy as np")
    kernel.run(
        f"%%remote --background\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)\n"
        "os.environ.update(ONE='cell', TWO='cell'); np.set_printoptions(precision=1); done = 1"
    )
    kernel.run("os.environ['TWO'] = 'user'")
    kernel.run("%%remote --background\nseen = done, os.environ['ONE'], os.environ['TWO']")
    (tmp_path / "go").touch()
    assert kernel.value("seen") == "(1, 'cell', 'user')"
    found = kernel.value("os.environ.pop('ONE'), os.environ.pop('TWO'), str(np.array([0.25]))")
    kernel.run("np.set_printoptions(precision=8)")
    assert found == "('cell', 'user', '[0.2]')"


def test_only_changed_variables_travel_and_the_grant_wins_with_one_message(new_kernel):
    kernel = new_kernel(env={"FROM_THE_START": "secret"})
    kernel.run("import os\nnbc.init(cpus=2)\nos.environ.update(OMP_NUM_THREADS='7', CHANGED='yes')")
    first, second = (
        kernel.run("%%remote --cpus 1\nos.environ['OMP_NUM_THREADS'], os.environ['CHANGED']")
        for _ in range(2)
    )
    assert first.value == second.value == "('1', 'yes')"
    assert "gets its OMP_NUM_THREADS from its request. Use --cpus." in first.stderr
    assert not second.stderr
    sent = kernel.value("from nbcluster.process_state.registry import settings\nstr(settings.read())")
    assert "CHANGED" in sent and "secret" not in sent


def test_a_module_whose_global_cannot_travel_says_so_and_is_not_half_changed(new_kernel, tmp_path):
    (tmp_path / "link.py").write_text(
        "import threading\nREADY, LOCK = False, None\n"
        "def start():\n    global READY, LOCK\n    READY, LOCK = True, threading.Lock()"
    )
    kernel = new_kernel()
    kernel.run("import link")
    cell = kernel.run("%%remote -w w\nlink.start()")
    assert "The notebook does not get the changes to the module link, as `LOCK` cannot" in cell.stderr
    assert kernel.value("link.READY") == "False"
    assert kernel.value("%%remote -w w\nlink.READY, link.LOCK.locked()") == "(True, False)"
    kernel.run("link.start()")
    cell = kernel.run("%%remote\nlink.READY")
    assert cell.value == "False"
    assert "Remote work does not get the changes to the module link" in cell.stderr


def test_a_module_that_was_imported_before_nbcluster_has_its_changes_sent(run_script, tmp_path):
    (tmp_path / "early.py").write_text(
        "import os\nRATE = 1\nNAMES = ['a']\nNAMES.append('b')\nPID = os.getpid()"
    )
    (tmp_path / "main.py").write_text(
        "import early, os\nearly.RATE = 5\nimport nbcluster as nbc\n"
        "print(nbc.remote(lambda: (early.RATE, early.NAMES, early.PID == os.getpid())).remote().result())"
    )
    printed = run_script("import subprocess, sys\nsubprocess.run([sys.executable, 'main.py'], check=True)")
    assert printed.strip() == "(5, ['a', 'b'], True)"


def test_a_users_entry_travels_and_waits_for_its_module(new_kernel):
    kernel = new_kernel()
    kernel.run("""
import colorsys
from functools import partial
get, set = (partial(each, colorsys, "ONE_THIRD") for each in (getattr, setattr))
nbc.add_state("a third", get, set, module="colorsys")
colorsys.ONE_THIRD = 77""")
    is_imported = "nbc.remote(lambda: 'colorsys' in __import__('sys').modules).remote().result()"
    assert kernel.value(is_imported) == "False"
    assert kernel.value("nbc.remote(lambda: colorsys.ONE_THIRD).remote().result()") == "77"
    assert kernel.value("%%remote\nold, colorsys.ONE_THIRD = colorsys.ONE_THIRD, 88\nold") == "77"
    assert kernel.value("colorsys.ONE_THIRD") == "88"
    assert "needs two functions" in kernel.attempt("nbc.add_state('x', 1, 2)").error


def test_a_librarys_settings_do_not_make_a_worker_import_it(new_kernel):
    kernel = new_kernel()
    kernel.run(
        SEED + "import sys, warnings, pandas as pd\nwarnings.simplefilter('error', pd.errors.DtypeWarning)"
    )
    assert kernel.value("%%remote\n{'numpy', 'pandas'} & set(sys.modules)") == "set()"
