"""What goes to a cell, what comes back, and what stays."""

import contextlib
from pathlib import Path

import pytest

LARGE = "%%remote\nimport numpy as np\nbig = np.ones(9_000_000)"
ON_GPU = """
class DeviceArray:
    '''Says that it is on a GPU as CuPy's arrays do, and remembers where it was unpickled.'''
    __cuda_array_interface__ = {}
    def __init__(self, n):
        self.n, self.loaded_in = n, []
    def __setstate__(self, state):
        import os
        vars(self).update(state)
        self.loaded_in.append(os.getpid())
"""


def kind(kernel, name):
    return kernel.value(f"type(globals()[{name!r}]).__name__").strip("'")


def segments(kernel, number=0):
    """The large values that the node holds, each by its inode."""
    node = int(kernel.value(f"nbc.nodes()[{number}].pid"))
    found = set()
    for fd in Path(f"/proc/{node}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "(deleted)" in str(fd.readlink()) and (stat := fd.stat()).st_size > 5_000_000:
                found.add(stat.st_ino)
    return found


def test_only_what_the_cell_reads_is_serialized(kernel):
    kernel.run(
        "class Bomb:\n def __reduce__(self): raise SystemExit\n"
        "bomb, overwritten, gone = Bomb(), Bomb(), Bomb()"
    )
    kernel.run("%%remote\noverwritten = 1\ndel gone\ndef later(): return bomb")
    assert kernel.value("overwritten, 'gone' in dir(), type(later()).__name__") == "(1, False, 'Bomb')"


def test_a_large_value_whose_name_is_computed_needs_in_and_says_so(kernel):
    kernel.run("big, small = bytes(17_000_000), 1")
    read = "\nlen(globals()['gib'[::-1]])"
    failed = kernel.attempt("%%remote" + read)
    assert "`big` is large and the cell does not name it, so it was not sent. Add --in big." in failed.error
    assert "sent every small variable, but not `big`" in failed.stderr
    assert kernel.value("%%remote --in big" + read) == "17000000"
    assert kernel.run("%%remote\nglobals()['llams'[::-1]]").stderr == ""


def test_looking_up_a_constant_name_sends_nothing_else(kernel):
    kernel.run("class Bomb:\n def __reduce__(self): print('pickled'); return Bomb, ()\nbomb, a = Bomb(), 1")
    cell = kernel.run("%%remote\n'a' in globals(), globals()['a'], globals().get('a'), eval('a + 1')")
    assert (cell.value, cell.stdout) == ("(True, 1, 1, 2)", "")


def test_a_class_that_only_a_file_names_is_explained(kernel):
    kernel.run("import pickle\nclass Model: pass\nsaved = pickle.dumps(Model())\nread = pickle.loads")
    assert "Add --in Model" in kernel.attempt("%%remote\nread(saved)").stderr


def test_what_a_module_owns_is_the_workers_own_under_any_name(kernel):
    kernel.run("from os import environ as env\nfrom sys import stdout\nimport os")
    cell = kernel.run("%%remote\nprint(env is os.environ, file=stdout)")
    assert cell.stdout == "True\n"


def test_what_the_cell_did_not_change_is_left_alone(kernel):
    kernel.run(
        "class Cached:\n"
        "    def __getstate__(self): return {'n': 1}\n"
        "    def __setstate__(self, state): self.cache = None\n"
        "parts = [Cached()]\nparts[0].cache = 'warm'"
    )
    kernel.run("%%remote\nparts.append(1)")
    assert kernel.value("parts[0].cache, parts[1]") == "('warm', 1)"


def test_a_write_to_a_memory_map_reaches_its_file(kernel):
    kernel.run("import numpy as np\nmapped = np.memmap('data.bin', 'u1', 'w+', shape=3)")
    kernel.run("%%remote\nmapped[1] = 7\nmapped.flush()")
    assert kernel.value("open('data.bin', 'rb').read()") == r"b'\x00\x07\x00'"


def test_a_file_left_open_is_flushed_and_a_temporary_folder_says_that_it_is_gone(kernel):
    kernel.run(
        "%%remote\nimport tempfile\ntmp = tempfile.TemporaryDirectory()\nf = open('a', 'w')\nf.write('x')"
    )
    assert kernel.value("open('a').read()") == "'x'"
    assert "its folder is removed when the cell ends" in kernel.attempt("tmp.name").error


def test_out_fetches_what_it_names_and_leaves_the_rest(kernel):
    kernel.run("%%remote --out big\nimport numpy as np\nbig, small = np.ones(9_000_000), [1]")
    assert (kind(kernel, "big"), kind(kernel, "small")) == ("ndarray", "RemoteVariable")
    assert kernel.value("small") == "[1]"
    assert "did not assign" in kernel.run("%%remote --out typo\nx = 1").stderr


def test_no_out_discards_results_and_changes(kernel):
    kernel.run("items = [1]")
    assert kernel.value("%%remote --no-out\nitems.append(2)\nnew = 1\nitems") == "[1, 2]"
    assert kernel.value("items, 'new' in dir()") == "([1], False)"


def test_the_history_holds_the_last_value_and_reaches_later_cells(kernel):
    cell = kernel.run("%%remote\n[1, 2]")
    number = cell.contents("execute_result")[0]["execution_count"]
    assert kernel.value(f"%%remote\n_ + Out[{number}]") == "[1, 2, 1, 2]"
    assert kernel.value("%%remote\n5;  # quiet") is None
    assert kernel.value(f"_, Out[{number}]") == "([1, 2, 1, 2], [1, 2])"


def test_an_unpicklable_input_is_named_down_to_the_culprit(kernel):
    kernel.run(
        "import threading, types as t\n"
        "trainer = t.SimpleNamespace(logger=t.SimpleNamespace(lock=threading.Lock()))"
    )
    error = kernel.attempt("%%remote\nprint(trainer)").error
    assert error.startswith("SerializationError: `trainer` cannot be sent")
    assert "`trainer.logger.lock` is a _thread.lock" in error


def test_an_unpicklable_output_does_not_fail_the_cell_and_explains_itself_when_used(kernel):
    cell = "%%remote\nimport gzip\nwith gzip.open('note.gz', 'wt') as f:\n    count = f.write('abc')"
    kernel.run(cell)
    kernel.run(cell)
    assert kernel.value("count, gzip.open('note.gz', 'rt').read()") == "(3, 'abc')"
    for use in ("f.closed", "%%remote\nf.closed", "globals()['f'].closed"):
        assert "--workspace" in kernel.attempt(use).error


def test_an_input_that_becomes_unpicklable_keeps_its_old_value_with_a_warning(kernel):
    kernel.run("state = {'n': 1}")
    cell = kernel.run("%%remote\nimport threading\nstate['lock'] = threading.Lock()\nother = 2")
    assert "`state['lock']`" in cell.stderr
    assert kernel.value("state, other") == "({'n': 1}, 2)"


def test_a_result_that_only_the_node_can_load_still_serves_remote_cells(kernel, tmp_path):
    (tmp_path / "only_there.py").write_text("class Thing:\n    n = 7\n")
    header = f"%%remote --env PYTHONPATH={tmp_path}\n"
    assert kernel.value(header + "import only_there\nthing, plain = only_there.Thing(), 1\nthing.n") == "7"
    assert kernel.value(header + "thing.n + only_there.Thing.n + plain") == "15"
    assert completions(kernel, "thing.") == ["n"]
    assert "No module named 'only_there'" in kernel.attempt("thing.n").error


def test_a_large_result_stays_until_a_local_cell_reads_it(kernel):
    kernel.run(LARGE + "\nsmall = 1")
    assert (kind(kernel, "big"), kind(kernel, "small")) == ("RemoteVariable", "int")
    kernel.run("%%remote\nbig += 1")
    assert "ndarray (9000000,), 72 MB" in kernel.value("repr(globals()['big'])")
    kernel.run("def total(): return int(big.sum())\n%whos\nbig?")
    kernel.run("%pwd")
    kernel.client.complete("big.su")
    kernel.client.execute("getattr(big, 'shape', None)", silent=True)
    assert kind(kernel, "big") == "RemoteVariable"
    assert kernel.value("total()") == "18000000"
    assert kind(kernel, "big") == "ndarray"


@pytest.mark.parametrize(
    "use", ["len(it)", "it + 1", "it == 1", "bool(it)", "it.shape", "np.sum(it)", "f'{it}'"]
)
def test_a_stand_in_that_is_reached_unseen_raises(kernel, use):
    kernel.run("%%remote --out np\nimport numpy as np\nvalue = np.ones(3)")
    assert "%cluster fetch value" in kernel.attempt(f"it = globals()['value']\n{use}").error


def test_a_stand_in_pickles_as_its_value(kernel):
    kernel.run("%%remote --out other\nvalue, other = [1], 2")
    assert kernel.value("import pickle\npickle.loads(pickle.dumps(globals()['value']))") == "[1]"


def test_values_that_share_objects_stay_and_are_fetched_together(kernel):
    kernel.run("settings = {'lr': 1}")
    kernel.run(LARGE + "\nlog = []\nmodel = [big, log, settings]")
    assert (kind(kernel, "log"), kind(kernel, "settings")) == ("RemoteVariable", "dict")
    kernel.run("settings['lr'] = 2")
    kernel.run("%%remote\nmodel[1].append(model[2]['lr'])\nwrapper = (model,)")
    assert (
        kernel.value("log, wrapper[0] is model, model[0] is big, model[2] is settings")
        == "([2], True, True, True)"
    )


def test_a_large_input_that_changes_is_written_back_and_not_made_lazy(kernel):
    kernel.run("import numpy as np\nbig = np.ones(9_000_000)\nholder = [big]")
    kernel.run("%%remote\nbig[0] = 5")
    assert kind(kernel, "big") == "ndarray"
    assert kernel.value("float(holder[0][0])") == "5.0"


def test_an_unchanged_large_input_is_sent_once_and_freed_with_its_name(kernel):
    kernel.until(lambda: not segments(kernel))
    kernel.run("import numpy as np\ndata = np.ones(1_000_000)")
    kernel.run("%%remote\ntotal = data.sum()")
    (first,) = segments(kernel)
    kernel.run("%%remote\ntotal = data.mean()")
    assert segments(kernel) == {first}
    kernel.run("data[0] = 2")
    assert kernel.value("%%remote\nint(data.sum())") == "1000001"
    kernel.until(lambda: first not in segments(kernel))
    kernel.run("data = None")
    kernel.until(lambda: not segments(kernel))


def test_a_background_result_is_freed_with_its_name(kernel):
    kernel.run("import gc\ngc.disable()")
    kernel.run(LARGE.replace("%%remote", "%%remote -b"))
    kernel.run("%%remote\nsize = big.size")
    assert segments(kernel)
    kernel.run("del big")
    kernel.until(lambda: not segments(kernel))
    kernel.run("gc.enable()")


def test_a_fetched_value_is_not_sent_back_and_rebinding_frees_it(kernel):
    kernel.until(lambda: not segments(kernel))
    kernel.run(LARGE)
    stored = segments(kernel)
    kernel.run("%cluster fetch big\nholder = [big]")
    kernel.run("%%remote\ntotal = big.sum()")
    assert segments(kernel) == stored != set()
    kernel.run("%%remote\nbig[0] = 5")
    assert kernel.value("float(holder[0][0])") == "5.0"
    kernel.run("del big, holder")
    kernel.until(lambda: not segments(kernel))


def test_a_value_on_a_gpu_stays_however_small_and_looking_at_it_changes_nothing(kernel):
    kernel.run(ON_GPU + "model = {}\noptimizer = [model]")
    kernel.run("%%remote --gpus 1\nmodel['w'] = DeviceArray(1)\nsteps = len(optimizer)")
    assert [kind(kernel, name) for name in ("model", "optimizer", "steps")] == [
        *["RemoteVariable"] * 2,
        "int",
    ]
    assert kernel.value(f"model['w'].loaded_in == [{kernel.pid}], optimizer[0] is model") == "(True, True)"
    assert kernel.value(f"%%remote --gpus 1\n{kernel.pid} in model['w'].loaded_in") == "False"
    kernel.run("model['w'].n = 2")
    cell = kernel.run("%%remote --gpus 1\nmodel['w'].n")
    assert cell.value == "2"
    assert "CPU copy" in cell.stderr


def test_stopping_fetches_what_lives_only_in_the_cluster(kernel):
    kernel.run(LARGE)
    kernel.run("%%remote -w w --out n\nkept, n = [1], 1\nsteps = (n for n in range(3))")
    assert "`steps` cannot leave workspace 'w'" in kernel.attempt("%cluster stop").error
    kernel.run("del steps\n%cluster stop")
    assert kernel.value("int(big.sum()), kept") == "(9000000, [1])"


def test_what_was_discarded_says_so(kernel):
    kernel.run("%%remote --out n\nvalue, n = [1], 1")
    kernel.run("%cluster stop --discard")
    assert "`value` lived in a cluster that has ended" in kernel.attempt("value").error


@pytest.mark.slow
def test_a_lost_node_loses_its_values_by_name_and_inputs_are_sent_again(new_kernel):
    kernel = new_kernel()
    kernel.run("nbc.init(local_nodes=2, cpus=1)\nimport os, numpy as np\ndata = np.ones(1_000_000)")
    kernel.run("%%remote\ntotal = data.sum()")
    holder = next(n for n in (0, 1) if segments(kernel, n))
    kernel.run(LARGE.replace("%%remote", f"%%remote --node {{nbc.nodes()[{holder}].name}}"))
    kernel.run(f"doomed = nbc.nodes()[{holder}]\nos.kill(doomed.pid, 9)")
    kernel.until(lambda: kernel.value("sum(node.alive for node in nbc.nodes())") == "1")
    assert kernel.value("%%remote\nint(data.sum())") == "1000000"
    for use in ("%%remote\nbig.sum()", "big.sum()"):
        error = kernel.attempt(use).error
        assert error.startswith("ObjectLostError: `big` is lost")
        assert kernel.value("doomed.name").strip("'") in error


@pytest.mark.parametrize("header", ["%%remote\n", "%%remote -w w\n"])
def test_the_last_value_moves_on_after_a_large_one_was_fetched(kernel, header):
    kernel.run(f"{header}import numpy as np\nnp.ones(9_000_000)")
    assert kernel.run("print(int(_.sum()))").stdout == "9000000\n"
    kernel.run("2 + 2")
    assert kernel.run("print(_, len(__))").stdout == "4 9000000\n"


@pytest.mark.parametrize("header", ["%%remote\n", "%%remote -w w\n"])
def test_code_that_runs_while_an_input_loads_finds_the_notebooks_globals(kernel, header):
    kernel.run(
        "import math\nscale = 10\n"
        "def restore(x): return math.floor(x) * scale\n"
        "class Cached:\n    def __setstate__(self, state): self.x, self.y = state['x'], restore(state['x'])\n"
        "a = Cached()\na.x = 1.5"
    )
    assert kernel.value(f"{header}a.y, restore(2)") == "(10, 20)"


def completions(kernel, typed):
    matches = kernel.client.complete(typed, reply=True, timeout=60)["content"]["matches"]
    return sorted(each.rpartition(".")[2] for each in matches)


def test_completion_offers_the_attributes_of_a_value_that_stays_and_fetches_nothing(kernel):
    kernel.run(
        "class Model:\n    def predict(self): pass\n"
        "    @property\n    def precision(self): print('computed')\n"
        "    def __dir__(self): print('listed')"
    )
    made = kernel.run("%%remote --out Model\nknn = Model()\nknn.prefit = 1")
    assert made.stdout == ""
    for typed in ("knn.pre", "%%remote --gpus 1\nprint(knn.pre"):
        assert completions(kernel, typed) == ["precision", "predict", "prefit"]
    kernel.run("%%remote --out Model\ndel knn.prefit\nknn.prepared = 1")
    assert completions(kernel, "knn.pre") == ["precision", "predict", "prepared"]
    assert kind(kernel, "knn") == "RemoteVariable"

    kernel.run("%%remote -w fit\nimport threading\nlive = Model()\nlive.lock = threading.Lock()")
    kernel.run("%%remote -w fit\nlive.loss = 1")
    assert completions(kernel, "live.lo") == ["lock", "loss"]
