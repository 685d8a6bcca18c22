"""`nbc.stack` in a real kernel."""

import os
import re
import signal

import pytest

import nbcluster as nbc
from nbcluster.node.stacks import parse_dump
from nbcluster.protocol.stacks import Frame
from tests.support import macos

HOLD_THE_GIL = "ctypes.PyDLL(None).poll(struct.pack('ihh', os.open(fifo, os.O_RDWR), 1, 0), 1, -1)"
"""It waits for a byte. A signal that reached its thread would make it return -1 instead of 1."""


def stack(kernel, what="", showing=""):
    """The text without nodes and process ids, once it has some words."""

    def look():
        text = re.sub(r",? on \S+ \(pids? [^)]*\)", "", kernel.value(f"nbc.stack({what})"))
        print(text)  # For the report of a failure.
        return text if showing in text else None

    return kernel.until(look, 20)


def count_of(cell):
    return cell.contents("execute_input")[0]["execution_count"]


def test_tasks_with_equal_stacks_are_shown_once_however_they_are_named(kernel, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    cell = kernel.run(
        f"def inner():\n    open({str(fifo)!r})  # <b>\n"
        "def outer(depth):\n    return outer(depth - 1) if depth else inner()\n"
        "group = nbc.placement_group([{'cpus': 1}] * 2, name='pair')\n"
        "refs = [nbc.remote(outer).options(group=group, bundle=n).remote(2) for n in range(2)]\n"
        "late = nbc.remote(lambda: 0).options(name='late').remote()"
    )
    name = f"In[{count_of(cell)}]"
    expected = (
        f"  Cell {name}, line 4, in outer (3 times)\n    return outer(depth - 1) if depth else inner()\n"
        f"  Cell {name}, line 2, in inner\n    open({str(fifo)!r})  # <b>"
    )
    text = f"Task 'outer', 2 workers:\n{expected}"
    assert stack(kernel, showing=text) == text
    row = "next(row.id for row in refs[0]._client.ask(GetSnapshot()).work if row.name == 'outer')"
    kernel.run("from nbcluster.protocol.messages import GetSnapshot")
    for what in ("refs", "'outer'", repr(name), "group", "'pair'", row):
        assert stack(kernel, what) == text, what
    for what in ("refs[0]", "refs[0].id", "[it for it in nbc.tasks() if it.id == refs[0].id][0]"):
        assert stack(kernel, what) == f"Task 'outer':\n{expected}"
    markup = kernel.run("nbc.stack()").contents("execute_result")[0]["data"]["text/html"]
    assert "# &lt;b&gt;" in markup and f"Cell {name}, line 2, in inner" in markup
    on_a_thread = "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(nbc.stack).result()"
    assert kernel.value(on_a_thread) == kernel.value("nbc.stack()")

    assert stack(kernel, "late").startswith("It is not running. Task 'late' waits")
    assert stack(kernel, "'nobody'") == "Nothing called 'nobody' is running."
    assert kernel.attempt("nbc.stack(3)").error.startswith("TypeError: stack takes a Ref")
    with open(fifo, "w"):
        kernel.run("nbc.get(refs); group.remove(); late.result()")
    assert stack(kernel, "refs[0]").startswith("It is not running. Task 'outer' finished")
    assert stack(kernel) == "Nothing of yours is running."


def test_the_rank_that_keeps_a_gang_waiting_comes_first_and_a_c_call_goes_on(kernel, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    kernel.run(f"import ctypes, os, struct; fifo = {str(fifo)!r}")
    cell = kernel.run(
        "%%remote --ranks 3 --gpus 0.5 --background\n"
        f"if os.environ['RANK'] == '1':\n    ready = {HOLD_THE_GIL}\n"
        f"else:\n    ready = {HOLD_THE_GIL}"
    )
    name, gil = f"In[{count_of(cell)}]", "  It is inside compiled code that holds the GIL."
    expected = (
        f"Cell {name}, rank 1:\n  Cell {name}, line 3\n    ready = {HOLD_THE_GIL}\n{gil}\n\n"
        f"Cell {name}, ranks 0,2:\n  Cell {name}, line 5\n    ready = {HOLD_THE_GIL}\n{gil}"
    )
    assert stack(kernel, repr(name), expected) == expected
    fifo.write_text("go")
    assert kernel.value("list(ready.values())") == "[1, 1, 1]"


def test_an_actor_shows_its_threads_and_coroutines_or_why_it_cannot(kernel):
    kernel.run(
        "import asyncio, threading\n"
        "@nbc.remote(concurrency=3)\nclass Server:\n"
        "    async def listen(self):\n        await asyncio.Event().wait()\n"
        "    def watch(self):\n"
        "        threading.Thread(None, lambda: threading.Event().wait(), 'watch').start()\n"
        "server = Server.remote()"
    )
    assert stack(kernel, "server", "idle") == "Actor 'Server':\n  It is idle."
    kernel.run("server.watch.remote().result(); calls = [server.listen.remote() for _ in range(2)]")
    text = stack(kernel, "server", "In 2 asyncio tasks:")
    assert "in listen\n      await asyncio.Event().wait()" in text and "In thread 'watch':" in text
    assert 'File "asyncio/locks.py"' in text and "nbcluster" not in text and "_bootstrap" not in text

    pid = int(re.search(r"pid (\d+)", kernel.value("nbc.stack(server)"))[1])
    os.kill(pid, signal.SIGSTOP)
    try:
        assert stack(kernel, "calls[0]").endswith("did not answer, as a signal or a debugger has stopped it.")
    finally:
        os.kill(pid, signal.SIGCONT)
    kernel.run("nbc.kill(server)")


def test_a_workspace_shows_its_cell_and_the_tasks_that_it_waits_for(kernel, gate):
    kernel.run(f"def child():\n    exec({gate.as_code!r})")
    kernel.run("%%remote -w fit --background\nnbc.remote(child).remote().result()")
    gate.reached()
    assert stack(kernel, "'fit'").startswith("Workspace 'fit':\n  Cell In[")
    everything = stack(kernel)
    assert "line 2\n    nbc.remote(child).remote().result()\n\nTask 'child':" in everything


def test_a_task_whose_function_is_compiled_has_no_frames_and_says_so(kernel):
    kernel.run("import time\nref = nbc.remote(time.sleep).remote(600)")
    assert stack(kernel, "ref", showing="compiled function").startswith("Task 'sleep':")
    kernel.run("ref.cancel()")


def test_a_worker_that_is_starting_answers_and_is_not_dumped_without_the_gil(kernel, tmp_path, gate):
    """A dump of running Python can crash it. This one is slow to start, and slow to prepare for dumps."""
    (tmp_path / "sitecustomize.py").write_text(
        "import faulthandler, time\nusual = faulthandler.register\ntime.sleep(0.7)\n"
        "faulthandler.register = lambda *args, **more: (time.sleep(0.2), usual(*args, **more))"
    )
    kernel.run(f"%%remote --background --env PYTHONPATH={tmp_path}\n{gate.as_code}")
    text = stack(kernel, showing="Cell In")
    assert "GIL" not in text and "did not answer" not in text


@pytest.mark.slow
def test_it_needs_none_of_linuxs_own_calls_and_starts_no_cluster(new_kernel, tmp_path):
    kernel = new_kernel(env=macos.environment())
    assert stack(kernel) == "No cluster is running."
    os.mkfifo(fifo := tmp_path / "fifo")
    kernel.run(f"import ctypes, os, struct; fifo = {str(fifo)!r}")
    kernel.run(f"%%remote --background\nready = {HOLD_THE_GIL}")
    stack(kernel, showing=f"{HOLD_THE_GIL}\n  It is inside compiled code")
    fifo.write_text("go")
    assert kernel.value("ready") == "1"


@pytest.mark.slow
def test_on_a_standing_cluster_another_clients_work_is_shown_only_by_its_id(running_lab, script, gate):
    connect = f"nbc.connect({str(running_lab.file)!r})"
    script(f"{connect}\nnbc.remote(lambda: exec({gate.as_code!r})).options(name='theirs').remote().result()")
    gate.reached()
    nbc.connect(running_lab.file)
    assert repr(nbc.stack()) == "Nothing of yours is running."
    assert repr(nbc.stack("theirs")) == "Nothing called 'theirs' is running."
    assert "line 3, in <lambda>" in repr(nbc.stack(nbc.tasks()))


def test_a_dump_is_read_with_its_escapes_and_its_unknown_lines():
    other, main = reversed(
        parse_dump(
            "Current thread 0x01 (most recent call first):\n  <no Python frame>\n\n"
            "Thread 0x02 (most recent call first):\n"
            '  File "/caf\\xe9/\\u6570.py", line ??? in f\n  File "<string>", line 1 in <module>\n'
        )
    )
    assert other.frames == () and main.name == "MainThread"
    assert main.frames == (Frame("<string>", 1, "<module>"), Frame("/café/数.py", 0, "f"))
