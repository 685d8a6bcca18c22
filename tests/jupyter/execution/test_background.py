import psutil
import pytest

GATE = "import os, time\ndef gate(name):\n    while not os.path.exists(name): time.sleep(0.02)"


@pytest.fixture
def release(kernel, tmp_path):
    """`release('a')` lets cells past `gate('a')`."""
    kernel.run(GATE.replace("exists(name)", f"exists('{tmp_path}/' + name)"))
    return lambda name: (tmp_path / name).touch()


def test_cells_run_side_by_side_and_print_under_themselves(kernel, release):
    cells = [
        kernel.run(f"%%remote -b\nprint('{n} in')\ngate('go')\nprint('{n} out')\n{n} = 1\n'{n}!'")
        for n in "ab"
    ]
    kernel.until(lambda: all(cell.stdout for cell in cells))
    reader = kernel.start("a + b")
    kernel.until(lambda: reader.status_lines)
    assert "computing `a` in the background" in reader.status_lines[0]
    release("go")
    assert kernel.finish(reader).value == "2"
    kernel.until(lambda: all(cell.value and "out" in cell.stdout for cell in cells))
    assert [(cell.stdout, cell.value) for cell in cells] == [(f"{n} in\n{n} out\n", f"'{n}!'") for n in "ab"]
    assert reader.stdout == ""


def test_a_cell_sees_its_inputs_as_they_were_and_a_rebound_name_keeps_the_users_value(kernel, release):
    kernel.run("items, untouched = [1], 'old'")
    kernel.run("%%remote -b\ngate('go')\nmine = total = sum(items)\nif not total: untouched = 'new'")
    kernel.run("items.append(10)\nmine = 'user'")
    release("go")
    assert kernel.value("total, mine, items, untouched") == "(1, 'user', [1, 10], 'old')"


def test_remote_cells_queue_behind_a_pending_result(kernel, release):
    kernel.run("step, results = 1, {}")
    kernel.run("%%remote -b\ngate('go')\nx = 1\nresults['first'] = x")
    kernel.run("%%remote -b\nx = x + step\nresults['second'] = x")
    kernel.run("step = 100")
    assert "is queued" in kernel.value("%cluster why x")
    release("go")
    assert kernel.value("%%remote\nx, results") == "(2, {'first': 1, 'second': 2})"


def test_a_reader_waits_for_a_change_in_place(kernel, release):
    kernel.run(
        "class Model:\n    def fit(self):\n        gate('go')\n        self.done = True\nmodel = Model()"
    )
    kernel.run("%%remote -b\nmodel.fit()")
    reader = kernel.start("model.done")
    kernel.until(lambda: reader.status_lines)
    release("go")
    assert kernel.finish(reader).value == "True"


def test_a_failure_shows_under_the_cell_that_failed_and_stops_its_readers(kernel, release):
    cell = kernel.run("%%remote -b\nbefore = 1\ngate('go')\nafter = 1 / 0")
    queued = kernel.run("%%remote -b\nlater = after")
    reader = kernel.start("print(after)")
    kernel.until(lambda: reader.status_lines)
    release("go")
    assert "failed before assigning" in kernel.finish(reader).error
    assert kernel.until(lambda: cell.error) == "ZeroDivisionError: division by zero"
    assert "----> 4 after = 1 / 0" in cell.traceback
    assert "failed before assigning" in kernel.until(lambda: queued.error)
    assert kernel.value("before, 'after' in dir()") == "(1, False)"


def test_interrupting_a_reader_leaves_the_background_cell_running(kernel, release):
    kernel.run("%%remote -b\ngate('go')\nx = 1")
    reader = kernel.start("print('ran', x)")
    kernel.until(lambda: reader.status_lines)
    kernel.interrupt()
    assert kernel.finish(reader).error.startswith("KeyboardInterrupt")
    assert "still running in the background" in kernel.attempt("%cluster stop").error
    release("go")
    assert (kernel.value("x"), reader.stdout) == ("1", "")


def test_cancel_stops_a_cell_and_gives_its_names_back(kernel, release):
    kernel.run("x = 'old'")
    cell = kernel.run("%%remote -b --name sweep\nprint('in')\ngate('never')\nx = 1")
    kernel.until(lambda: cell.stdout)
    kernel.run("%cluster cancel sweep")
    kernel.until(lambda: cell.status_lines and cell.status_lines[-1].startswith("Cancelled"))
    assert kernel.value("x") == "'old'"


def test_cells_of_one_workspace_run_in_order(kernel, release):
    kernel.run("%%remote -w w -b\ngate('go')\nsteps = (n for n in range(9))")
    kernel.run("%%remote -w w -b\nfirst = next(steps)")
    release("go")
    assert kernel.value("%%remote -w w\nnext(steps), first") == "(1, 0)"


def test_cells_that_fill_the_same_objects_keep_each_others_results(kernel, release):
    kernel.run(
        "import numpy as np, types\n"
        "results, history, seen, scores = {'old': (0,)}, [], set(), np.full(3, np.nan)\n"
        "best = types.SimpleNamespace()\n"
        "def train(n):\n"
        "    gate(str(n))\n"
        "    results[n] = scores[n] = n\n"
        "    history.append(n), seen.add(n), setattr(best, f'run{n}', n)"
    )
    cells = [kernel.run(f"%%remote -b\nrun{n} = train({n})") for n in (0, 1)]
    kernel.run("results['old'] = (5,)\nhistory.append('local')")
    for n in (1, 0):
        release(str(n))
        kernel.run(f"run{n}")
    assert kernel.run("print(results, history, seen, scores, best)").stdout == (
        "{'old': (5,), 1: 1, 0: 0} ['local', 1, 0] {0, 1} [ 0.  1. nan] namespace(run1=1, run0=0)\n"
    )
    assert [cell.stderr for cell in cells] == ["", ""]


def test_a_change_that_undoes_another_says_so(kernel, release):
    kernel.run("counts = {'runs': 0}\ndef train():\n    gate('go')\n    counts['runs'] += 1")
    cell = kernel.run("%%remote -b\nx = train()")
    kernel.run("counts['runs'] += 1")
    release("go")
    kernel.run("x")
    assert "Another cell changed the same part of `counts`" in kernel.until(lambda: cell.stderr)


def test_a_global_that_a_function_assigns_is_waited_for_and_an_import_is_not(kernel, release):
    kernel.run("best = 0\ndef train():\n    global best\n    gate('go')\n    best += 1")
    for _ in range(2):
        kernel.run("%%remote -b\nimport os\ntrain()")
    assert kernel.value("os.sep") == "'/'"
    reader = kernel.start("best")
    kernel.until(lambda: reader.status_lines)
    release("go")
    assert kernel.finish(reader).value == "2"


def test_a_change_to_a_value_in_the_cluster_is_waited_for_under_all_its_names(kernel, release):
    kernel.run("def train(model):\n    gate('go')\n    model['steps'] += 1")
    kernel.run("%%remote --out n\nmodel, n = {'steps': 0}, 1\noptimizer = [model]")
    for _ in range(2):
        kernel.run("%%remote -b\ntrain(model)")
    reader = kernel.start("optimizer")
    kernel.until(lambda: reader.status_lines)
    release("go")
    assert kernel.finish(reader).value == "[{'steps': 2}]"


def test_a_fetch_meanwhile_does_not_lose_a_result(kernel, release):
    kernel.run("def train(model):\n    gate('go')\n    model['steps'] += 1")
    kernel.run("%%remote --out n\nmodel, n = {'steps': 0}, 1")
    kernel.run("%%remote -b\nloss = train(model)")
    assert kernel.value("model") == "{'steps': 0}"
    release("go")
    assert kernel.value("loss, model") == "(None, {'steps': 1})"


def test_a_workspace_keeps_a_value_that_a_background_cell_fails_to_replace(kernel, release):
    kernel.run("%%remote -w w --out n\nmodel, n = [1], 1")
    cell = kernel.run("%%remote -b\ngate('go')\nmodel = 1 / 0")
    kernel.run("%%remote -w w\nn = 2")
    release("go")
    kernel.until(lambda: cell.status_lines and cell.status_lines[-1].startswith("Failed"))
    assert kernel.value("model") == "[1]"


def test_a_queued_cell_gets_a_workspaces_value_as_it_was(kernel, release):
    kernel.run("%%remote -w w --out n\nmodel, n = [1], 1")
    kernel.run("%%remote -b\ngate('go')\nx = 2")
    kernel.run("%%remote -b\nboth = model + [x]")
    later = kernel.start("%%remote -w w\nmodel = ['later']")
    kernel.until(lambda: later.status_lines)
    release("go")
    assert (kernel.finish(later).error, kernel.value("both")) == (None, "[1, 2]")


def test_a_write_back_keeps_what_a_running_local_cell_writes_to_the_same_dict(kernel, release):
    kernel.run("results = {'old': 0}\nsame = results")
    kernel.run("%%remote -b\ngate('go')\nresults['remote'] = 1")
    writer = kernel.start(
        "count, end = 0, time.time() + 60\nprint('writing')\n"
        "while 'remote' not in same and time.time() < end:\n"
        "    same[count] = count\n    count += 1\n    time.sleep(0)"
    )
    kernel.until(lambda: writer.stdout)
    release("go")
    assert kernel.finish(writer).error is None
    assert kernel.value("results == {'old': 0, 'remote': 1, **{n: n for n in range(count)}}") == "True"


@pytest.mark.parametrize("header", ["%%remote\n", "%%remote -b\n", "%%remote -w w\n"])
def test_a_container_that_holds_a_pending_result_waits_for_it(kernel, release, header):
    kernel.run("%%remote -b\ngate('go')\nx = 1")
    kernel.run("box = [globals()['x']]")
    reader = kernel.start(f"{header}y = box[0] + 1")
    kernel.until(lambda: any("computing `x`" in line for line in reader.status_lines))
    release("go")
    assert (kernel.finish(reader).error, kernel.value("y")) == (None, "2")


def test_a_background_cell_keeps_only_its_own_inputs_alive(kernel, release):
    kernel.run("import weakref\nclass Big: pass\nbig = Big()\nalive = weakref.ref(big)")
    kernel.run("%%remote -b\ngate('go')\nx = 1")
    kernel.run("%%remote -b\ny = x")
    kernel.run("del big")
    assert kernel.value("alive() is None") == "True"
    release("go")
    assert kernel.value("y") == "1"


@pytest.mark.slow
def test_queued_cells_hold_no_descriptor_and_no_thread(kernel, release):
    kernel.run("%%remote -b\ngate('go')\nn = 0")
    process = psutil.Process(kernel.pid)
    descriptors, threads = process.num_fds(), process.num_threads()
    for _ in range(300):
        kernel.run("%%remote -b\nn += 1")
    assert process.num_fds() < descriptors + 10 and process.num_threads() < threads + 10
    release("go")
    assert kernel.value("n") == "300"


def test_two_cells_that_change_one_stored_value_are_told_that_only_one_change_is_kept(kernel):
    kernel.run("%%remote\nlarge = bytearray(70_000_000)")
    kernel.run(
        "import os, time\n"
        "def change(value, place, go):\n"
        "    value[place] = 1\n"
        "    while not os.path.exists(go): time.sleep(0.01)"
    )
    go = str(kernel.cwd / "go")
    cells = [kernel.run(f"%%remote --background\ndone{n} = change(large, {n}, {go!r})") for n in (0, 1)]
    kernel.run(f"open({go!r}, 'w').close()")
    assert kernel.value("done0, done1, sum(large[:2])") == "(None, None, 1)"
    kernel.until(lambda: any("only one cell's changes are kept" in cell.stderr for cell in cells))
