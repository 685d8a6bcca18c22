import json
import subprocess
import sys

import psutil
import pytest

from tests.support.waiting import cluster_processes, is_running, named, until

BAD = {
    "%%remote --gpu 1\n1": "UsageError: There is no option --gpu. Did you mean --gpus or --gpu-ids?",
    "%%remote --gpus lots\n1": "UsageError: --gpus must be a number",
    "%%remote --gpus {missing}\n1": "UsageError: Cannot fill in {missing}",
    "%%remote --in missing\n1": "UsageError: --in names `missing`",
    "%%remote\nx = = 1": "SyntaxError: invalid syntax",
    "%%remote\nreturn 1": "SyntaxError: 'return' outside function",
    "%%remote --gpus 3\n1": "UnschedulableError: Cell In[",
    "%%remote\nimport sys\nsys.exit(3)": "SystemExit: 3",
    "%%remote\nimport os\nos._exit(4)": "exited with code 4",
    "%%remote\nimport ctypes\nctypes.string_at(0)": "was killed by SIGSEGV",
    "%%remote --time-limit 0.2s\nimport time\ntime.sleep(600)": "TimeLimitError",
    "%%remote --memory 200MB\nimport time\nx = b'x' * 400_000_000\ntime.sleep(600)": "MemoryLimitError",
    "%cluster node": "UsageError: %cluster has no command 'node'. Did you mean nodes?",
    "%cluster close": "UsageError: Use it as: %cluster close WORKSPACE [--discard]",
    "%cluster close nothing": "UsageError: There is no workspace called 'nothing'",
    "%cluster attach nothing": "UsageError: There is no workspace called 'nothing'",
    "%cluster logs nowhere": "UsageError: There is no node called 'nowhere'",
    "%cluster cancel nothing": "UsageError: No unfinished work is called 'nothing'",
    "%cluster timeline": "UsageError: Use it as: %cluster timeline FILE",
    "%cluster timeline no/such/folder.json": "UsageError: no/such/folder.json cannot be written",
    "%cluster start --cpus 1": "A cluster is running already, with other settings",
    "%cluster add cloud": "UsageError",
}


@pytest.mark.parametrize(("code", "message"), BAD.items(), ids=range(len(BAD)))
def test_bad_input_gives_one_clear_error_and_the_next_cell_works(kernel, code, message):
    cell = kernel.attempt(code)
    assert message in cell.error
    assert len(cell.contents("error")) + cell.stderr.count("UsageError") == 1
    assert "nbcluster/" not in cell.traceback
    assert kernel.value("%%remote\n1 + 1") == "2"


def test_flags_reach_the_cell(kernel):
    kernel.run("n, text = 1, 'a b'\ngroup = nbc.placement_group([{'cpus': 1}])")
    cell = "%%remote --gpu-ids={n} --env \"K={text}\" --name 'my fit'  # a comment\n"
    assert kernel.value(cell + "import os\nnbc.context().gpu_ids, os.environ['K']") == "([1], 'a b')"
    assert "my fit" in kernel.value("%cluster tasks")
    assert kernel.value("%%remote --group group --bundle 0\nlen(nbc.context().cpu_ids)") == "1"
    kernel.run("group.remove()")


def test_a_cell_can_use_tasks_and_be_retried(kernel, tmp_path):
    assert kernel.value("%%remote --cpus 2\nnbc.remote(abs).map([-1, -2])") == "[1, 2]"
    assert kernel.value("%%remote --retries 1\nimport os\nnbc.context().attempt or os._exit(1)") == "1"


def test_the_commands_list_explain_and_cancel(kernel):
    kernel.run(
        "@nbc.remote(gpus=2)\nclass Hog: pass\nhog = Hog.options(name='hog').remote()\n"
        "group = nbc.placement_group([{'cpus': 1}], name='gang')\nref = nbc.remote(gpus=1)(abs).remote(1)"
    )
    for command, word in (("nodes", "simulated"), ("actors", "hog"), ("groups", "gang"), ("tasks", "abs")):
        assert word in kernel.value(f"%cluster {command}")
    kernel.until(lambda: "actor 'hog'" in kernel.value("%cluster workers"))
    for what in ("ref", "abs", ""):
        assert "held by actor 'hog'" in kernel.value(f"%cluster why {what}")
    assert "started for actor 'hog'" in kernel.run("%cluster logs local --lines 100").stdout
    assert "GPUs (simulated): 0 of 2 free" in kernel.run("%cluster status").stdout
    assert kernel.run("%cluster cancel ref").stdout == "Cancelled 1 piece of work.\n"
    assert kernel.attempt("ref.result()").error.startswith("CancelledError")
    kernel.run("nbc.kill(hog)\ngroup.remove()")


def test_stack_takes_a_variable_a_name_or_nothing_and_timeline_writes_the_work(kernel):
    cell = kernel.run("%%remote --background --name nap\nimport time\nprint('in')\ntime.sleep(600); x = 1")
    kernel.until(lambda: "time.sleep(600)" in kernel.value("%cluster stack"))
    number = cell.contents("execute_input")[0]["execution_count"]
    for what in ("nap", "x", number, f"In[{number}]"):
        assert f"Cell In[{number}], line" in kernel.value(f"%cluster stack {what}")
    assert "Nothing called 'other' is running" in kernel.value("%cluster stack other")
    (kernel.cwd / "work.py").write_text("mine")
    assert "work.py exists" in kernel.attempt("%cluster timeline work.py").error
    assert (kernel.cwd / "work.py").read_text() == "mine"
    assert "ui.perfetto.dev" in kernel.run("%cluster timeline trace.json").stdout
    events = json.loads((kernel.cwd / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["state"] for each in events if each["name"] == "nap"] == ["running"]


def test_looking_starts_no_cluster(new_kernel):
    kernel = new_kernel()
    kernel.run("%cluster start --cpus 1\n%cluster stop")
    listings = ("nodes", "workers", "tasks", "actors", "groups", "workspaces")
    for command in (*listings, "why", "stack", "logs", "timeline t.json", "cancel"):
        assert kernel.run(f"%cluster {command}").stdout == "No cluster is running.\n"
    assert "No cluster is running" in kernel.run("%cluster").displays[0]["text/plain"]
    assert not cluster_processes(kernel.pid)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("%%remote --gp", ["--gpu-ids", "--gpu-memory", "--gpus"]),
        ("%%remote --each ", ["gpu", "node"]),
        ("%cluster wor", ["workers", "workspaces"]),
        ("%cluster start --sim", ["--simulate-gpus"]),
    ],
)
def test_tab_completes_flags_and_commands(kernel, typed, offered):
    content = kernel.client.complete(typed, reply=True, timeout=60)["content"]
    start = typed[: content["cursor_start"]]
    assert sorted((start + match).split()[-1] for match in content["matches"]) == offered


def test_help_names_every_flag_and_command(kernel):
    from nbcluster.jupyter.magics.commands import COMMANDS
    from nbcluster.jupyter.magics.options import FLAGS

    for magic, words in (("%%remote", FLAGS), ("%cluster", COMMANDS)):
        text = kernel.client.inspect(magic, reply=True, timeout=60)["content"]["data"]["text/plain"]
        assert [word for word in words if word not in text] == []


def test_loading_starts_nothing_and_a_killed_kernel_leaves_nothing(new_kernel):
    kernel = new_kernel()
    assert "No cluster is running" in kernel.run("%reload_ext nbcluster\n%cluster status").stdout
    assert not psutil.Process(kernel.pid).children()
    cell = kernel.start(
        "%%remote\nimport subprocess\nprint('in', flush=True)\nsubprocess.run(['sleep', '600'])"
    )
    kernel.until(lambda: cell.stdout)
    until(lambda: named("sleep", cluster_processes(kernel.pid)))
    processes = cluster_processes(kernel.pid)
    psutil.Process(kernel.pid).kill()
    until(lambda: not any(map(is_running, processes)))


def test_the_magics_work_in_a_terminal(tmp_path):
    (tmp_path / "session.ipy").write_text(
        "%load_ext nbcluster\nx = 20\n"
        "value = get_ipython().run_cell_magic('remote', '', 'print(x); display(x + 1); x + 2')\n"
        "print(value)\n"
    )
    command = [sys.executable, "-m", "IPython", "--no-term-title", "session.ipy"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split()[-3:] == ["20", "21", "22"]
