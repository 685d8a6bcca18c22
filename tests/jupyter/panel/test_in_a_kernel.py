"""The panel and the cards in a real kernel, as a front end receives them."""

import html
import re
import subprocess
import sys
import time
from datetime import timedelta

import pytest

from nbcluster.jupyter.panel import live_cards
from tests.jupyter.execution.test_stopping import CATCHING
from tests.support.kernel import Kernel
from tests.support.lab import new_lab

VIEW = "application/vnd.jupyter.widget-view+json"
SETUP = """
%load_ext nbcluster
import os, sys, threading, time
import nbcluster as nbc
nbc.init(cpus=2, simulate_gpus=2, gpu_ids=[])

from nbcluster.jupyter.panel import ticker
ticker.INTERVAL = 0.1

@nbc.remote
def held(gate, fail=""):
    while not os.path.exists(gate):
        time.sleep(0.02)
    if fail:
        raise ValueError(fail)

@nbc.remote
class Counter:
    def add(self, amount=1):
        '''Add <b>some</b>.'''
    def crash(self):
        os._exit(1)

def threads():
    return [thread.name for thread in threading.enumerate()].count("nbcluster-panel")

def until(condition):
    while not condition():
        time.sleep(0.02)
"""


class FrontEnd:
    """Keeps each widget's state as the messages about it arrive."""

    def __init__(self, kernel):
        self.kernel, self.states = kernel, {}
        receive = kernel.client.get_iopub_msg

        def listening(**options):
            message = receive(**options)
            content = message["content"]
            if message["msg_type"] in ("comm_open", "comm_msg"):
                self.states.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
            elif message["msg_type"] == "comm_close":
                del self.states[content["comm_id"]]
            return message

        kernel.client.get_iopub_msg = listening

    def show(self, code):
        results = self.kernel.run(code).contents("execute_result", "display_data")
        (view,) = [each["data"][VIEW] for each in results if VIEW in each["data"]]
        return view["model_id"]

    def _visible(self, model):
        state = self.states.get(model, {})
        if "nbc-hidden" not in state.get("_dom_classes", ()):
            yield model, state
            for child in state.get("children", ()):
                yield from self._visible(child.removeprefix("IPY_MODEL_"))

    def text(self, model):
        markup = " ".join(state.get("value", "") for _, state in self._visible(model))
        return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", markup)).split())

    def wait(self, model, words):
        try:
            self.kernel.until(lambda: words in self.text(model))
        except AssertionError:
            pytest.fail(f"{words!r} never appeared in {self.text(model)!r}")

    def _buttons(self, model, label, words):
        rows = (each for each, state in self._visible(model) if "nbc-row" in state.get("_dom_classes", ()))
        parts = (part for row in rows if self.text(row).startswith(words) for part in self._visible(row))
        named = ((each, state) for each, state in parts if state.get("description") == label)
        return [each for each, state in named if label == "Busy" or not state["disabled"]]

    def click(self, model, label, row="", ago=0, times=1):
        buttons = self.kernel.until(lambda: self._buttons(model, label, row))
        content = {"comm_id": buttons[0], "data": {"method": "custom", "content": {"event": "click"}}}
        for _ in range(times):
            message = self.kernel.client.session.msg("comm_msg", content)
            message["header"]["date"] -= timedelta(seconds=ago)
            self.kernel.client.shell_channel.send(message)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    try:
        page = FrontEnd(kernel)
        kernel.run(SETUP)
        yield page
    finally:
        kernel.close()


def test_widgets_are_imported_only_when_something_is_shown(new_kernel):
    assert new_kernel().value("import sys; 'ipywidgets' in sys.modules") == "False"


def test_a_terminal_gets_text():
    script = """
import sys
from IPython.terminal.interactiveshell import TerminalInteractiveShell
shell = TerminalInteractiveShell.instance(simple_prompt=True)
shell.run_cell("%load_ext nbcluster\\nimport nbcluster as nbc\\nnbc.init(cpus=1, gpu_ids=[])")
shell.run_cell("%cluster")
shell.run_cell("nbc.put(1)")
print("ipywidgets" in sys.modules)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Private cluster: 1 node, 0 of 1 CPUs reserved" in said and "Nothing has run yet." in said
    assert "<Ref " in said
    assert said.endswith("False\n")


def test_a_notebook_that_runs_unattended_gets_text_and_no_html(page):
    cell = page.kernel.start("%cluster", allow_stdin=False)
    (result,) = page.kernel.finish(cell).contents("execute_result", "display_data")
    assert set(result["data"]) == {"text/plain", VIEW}
    assert result["data"]["text/plain"].startswith(
        "Private cluster: 1 node, 0 of 2 CPUs and 0 of 2 simulated"
    )


def test_the_saved_text_follows_the_cluster(page):
    cell = page.kernel.run("%cluster")
    page.kernel.run("held.options(name='<b>later').remote('.').result()")
    page.kernel.until(lambda: "task <b>later: done" in cell.displays[0]["text/plain"])
    assert "Not live" in cell.displays[0]["text/html"] and "<b>" not in cell.displays[0]["text/html"]


def test_cancel_frees_a_waiting_cell_and_a_stale_click_does_not(page):
    page.kernel.run("hog = held.options(gpus=2, name='hog').remote('never')")
    panel = page.show("%cluster")
    cell = page.kernel.start("%%remote --gpus 1\n6 * 7")
    page.wait(panel, "are held by task 'hog'")
    page.click(panel, "Cancel", "hog", ago=60)
    page.wait(panel, "so it did nothing")
    assert not cell.finished
    page.click(panel, "Cancel", "hog")
    assert page.kernel.finish(cell).value == "42"


def test_stack_and_cancel_work_on_the_running_cell_and_its_workspace_lives_on(page):
    page.kernel.run("%%remote --workspace desk\nlock = threading.Lock()")
    panel = page.show("%cluster")
    cell = page.kernel.start("%%remote -w desk --name spin\nprint('in')\nwhile '<b>': time.sleep(0.05)")
    page.kernel.until(lambda: cell.stdout)
    page.click(panel, "Stack", "spin")
    page.wait(panel, "while '<b>': time.sleep(0.05)")
    page.kernel.until(lambda: page._buttons(panel, "Busy", "desk"))
    page.click(panel, "Cancel", "spin")
    assert "CancelledError" in page.kernel.finish(cell).error
    assert page.kernel.value("%%remote -w desk\nlock.locked()") == "False"
    page.kernel.run("%cluster close desk --discard")


def test_cancel_brings_back_what_a_cell_has_assigned_also_from_its_prompt(page):
    panel = page.show("%cluster")
    cell = page.kernel.start("%%remote --name asks\nsteps = [1]\ninput()")
    page.kernel.prompt()
    page.click(panel, "Cancel", "asks")
    page.kernel.until(lambda: "Press Enter" in cell.stderr)
    page.kernel.client.input("")
    assert page.kernel.finish(cell).error.startswith("CancelledError")
    assert page.kernel.value("steps") == "[1]"


def test_a_cell_that_goes_on_after_cancel_is_ended_only_by_a_confirmed_abort(page):
    panel = page.show("%cluster")
    cell = page.kernel.start(f"%%remote --name stubborn\nc = 3\n{CATCHING}")
    page.kernel.until(lambda: cell.stdout)
    time.sleep(0.2)  # It is to be past its print.
    page.click(panel, "Cancel", "stubborn", times=2)
    page.kernel.until(lambda: any("has caught the interrupt" in line for line in cell.status_lines))
    page.click(panel, "Abort", "stubborn")
    page.kernel.until(lambda: page._buttons(panel, "Confirm", "stubborn"))
    assert not cell.finished
    page.click(panel, "Confirm", "stubborn")
    assert page.kernel.finish(cell).error.startswith("CancelledError")
    assert page.kernel.value("c") == "3"


def test_a_queued_background_cell_is_listed_and_can_be_cancelled(page):
    page.kernel.run("%%remote --background --name first\nuntil(lambda: False); a = 1")
    queued = page.kernel.run("%%remote --background --name second\nb = a")
    assert re.search(r"second +cell +waiting", page.kernel.value("%cluster tasks"))
    assert "is queued" in page.kernel.value("%cluster why second")
    panel = page.show("%cluster")
    page.wait(panel, "1 running 1 waiting")
    page.click(panel, "Cancel", "second")
    page.kernel.until(lambda: "Cancelled" in "".join(queued.status_lines))
    page.wait(panel, "1 running 0 waiting")
    page.kernel.run("%cluster cancel first")


def test_a_call_on_an_actor_that_is_killed_keeps_its_bar(page):
    cell = page.kernel.run(
        "@nbc.remote\nclass Sleeper:\n    def nap(self): print('in'); time.sleep(600)\n"
        "sleeper = Sleeper.remote(); call = sleeper.nap.remote()"
    )
    page.kernel.until(lambda: cell.stdout)
    page.kernel.run("nbc.kill(sleeper)")
    panel = page.show("%cluster")
    page.wait(panel, "lived for")
    bar = re.compile(r'title="Sleeper.nap · [^"]* · failed"')
    page.kernel.until(lambda: any(bar.search(str(each.get("value"))) for each in page.states.values()))
    assert page.kernel.value("nbc.tasks()[-1].seconds > 0") == "True"


def test_a_failure_names_its_cell_and_shows_the_code(page):
    cell = page.kernel.run("def divide():\n    return 1 / 0\nref = nbc.remote(divide).remote()")
    count = cell.contents("execute_input")[0]["execution_count"]
    page.wait(page.show("%cluster"), f"Cell In[{count}], line 2, in divide return 1 / 0")


def test_it_updates_while_a_cell_is_busy_and_the_interrupt_still_works(page):
    panel = page.show("%cluster")
    cell = page.kernel.start("%%remote --gpu-ids 1 --name spin\nwhile True: time.sleep(0.05)")
    page.wait(panel, "GPU 1 spin cell")
    assert not cell.finished
    page.kernel.interrupt()
    assert "KeyboardInterrupt" in page.kernel.finish(cell).error
    page.wait(panel, "GPU 1 free")


def test_showing_it_again_adds_no_thread_or_widget_and_closing_leaves_none(page):
    count = "len(get_ipython().kernel.comm_manager.comms), threads()"
    page.kernel.run("nbc.panel().close(); until(lambda: not threads())")
    before = page.kernel.value(count)
    first = page.show("%cluster")
    shown = page.kernel.value(count)
    assert {page.show("%cluster") for _ in range(5)} == {first}
    assert page.kernel.value(count) == shown != before
    page.kernel.run("nbc.panel().close(); until(lambda: not threads())")
    assert page.kernel.value(count) == before


def test_it_comes_back_after_all_widgets_were_closed(page):
    page.show("%cluster")
    page.kernel.run("import ipywidgets; ipywidgets.Widget.close_all()")
    page.wait(page.show("%cluster"), "Live")


def test_close_ends_a_workspace_and_keeps_its_variables(page):
    page.kernel.run("%%remote --workspace lab --out other\nkept, other = 'only here', 1")
    panel = page.show("%cluster")
    page.click(panel, "Close")
    page.kernel.until(lambda: "lab workspace" not in page.text(panel))
    assert page.kernel.value("kept") == "'only here'"


def test_a_close_that_is_refused_says_why(page):
    page.kernel.run("%%remote --workspace busy --background\nwhile True: time.sleep(0.05)")
    panel = page.show("%cluster")
    page.click(panel, "Close")
    page.wait(panel, "Workspace 'busy' was not closed.")
    page.kernel.run("%cluster close busy --discard")


def test_an_actors_card_follows_it_and_does_not_keep_it_alive(page):
    card = page.show("actor = Counter.options(gpu_ids=0, restarts=1).remote(); display(actor)")
    page.wait(card, "Counter actor Alive Place local · simulated GPU 0 · pid")
    assert page.text(card).endswith("Resources GPU 0 Queued calls 0 Restarts 0 Methods add crash")
    assert "Add &lt;b&gt;some" in page.states[card]["value"]
    page.kernel.run("actor.crash.remote();")
    page.wait(card, "Restarts 1")
    page.kernel.run("del actor")
    page.wait(card, "Dead Actor 'Counter' ended when its last handle was dropped.")


def test_the_cards_of_a_group_and_a_ref_say_why_they_wait_and_how_they_end(page):
    ref = page.show("ref = held.options(gpus=2).remote('gate', '<img src=x>'); display(ref)")
    group = page.show("group = nbc.placement_group([{'gpus': 1}] * 2); display(group)")
    page.wait(ref, "held Ref Running Task 'held' has been running on local, simulated GPU 0-1")
    page.wait(group, "are held by task 'held'")
    (page.kernel.cwd / "gate").touch()
    page.wait(ref, "Failed ValueError: <img src=x> Traceback")
    assert "<img" not in page.states[ref]["value"]
    page.wait(group, "Bundle 1 1 GPU on local · simulated GPU 1")
    page.kernel.run("group.remove()")
    page.wait(group, "Removed")


def test_a_card_does_not_keep_a_value_alive(page):
    page.show("import weakref; ref = held.remote('never'); watch = weakref.ref(ref); display(ref)")
    assert page.kernel.value("ref.cancel(); del ref; watch() is None") == "True"


def test_a_remote_variables_card_does_not_fetch_it(page):
    page.kernel.run("%%remote --out small\nlarge, small = list(range(1000)), 1")
    card = page.show("display(globals()['lar' + 'ge'])")
    page.wait(card, "large remote variable")
    assert "list" in page.text(card)
    assert page.kernel.value("type(globals()['lar' + 'ge']).__name__") == "'RemoteVariable'"
    assert page.kernel.value("len(large)") == "1000"
    page.wait(card, "The notebook has since fetched")


def test_a_variables_card_tells_a_lost_value_from_a_fetched_one(page):
    page.kernel.run("%%remote --workspace box --out none\nsafe, gone, none = [1], [2], 0")
    page.kernel.run("stand_ins = [globals()[name[::-1]] for name in ('efas', 'enog')]")
    safe, gone = (page.show(f"stand_ins[{number}]") for number in range(2))
    page.kernel.run("%cluster fetch safe\n%cluster close box --discard")
    page.wait(gone, "gone remote variable Lost")
    page.wait(safe, "The notebook has since fetched")


@pytest.mark.slow
def test_cards_and_logs_tell_of_a_lost_node(tmp_path, gate):
    (config := tmp_path / "config.py").write_text("c.NBCluster.backup_limit = 0")
    with new_lab() as lab:
        lab.head()
        node = lab.node("a")
        page = FrontEnd(lab.notebook(connect="lab", env={"NBCLUSTER_CONFIG": str(config)}))
        ref = page.show("ref = nbc.remote(bytes, retries=0).remote(10**6); nbc.wait([ref]); ref")
        page.kernel.run(
            f"def make():\n    if nbc.context().attempt: exec({gate.as_code!r})\n    return bytes(10**6)"
        )
        again = page.show("again = nbc.remote(make).remote(); nbc.wait([again]); again")
        page.kernel.run("%%remote --out small\nlarge, small = bytes(10**6), 1")
        variable = page.show("globals()['lar' + 'ge']")
        actor = page.show("@nbc.remote\nclass Server: ...\nserver = Server.remote(); server")
        page.wait(ref, "Done")
        page.wait(again, "Done")
        page.wait(actor, "Alive")
        lab.node("b")
        node.kill()
        page.wait(again, "Running")
        assert "again" in page.text(again) and "1 run again for lost values" in page.text(
            page.show("%cluster")
        )
        gate.open()
        page.wait(again, "Done")
        for card in (ref, variable):
            page.wait(card, "Lost")
            assert "The only copy of this value" in page.text(card)
        page.wait(actor, "was lost with node a")
        log = page.kernel.run("%cluster logs a").stdout
        assert "started for task" in log and "Node a has left the cluster" in log


def test_many_cards_are_bounded_and_stay_on_the_page(page):
    before = int(page.kernel.value("len(get_ipython().kernel.comm_manager.comms)"))
    cell = page.kernel.run("refs = [held.remote('never') for _ in range(250)]; display(*refs)")
    cards = [data[VIEW]["model_id"] for data in cell.displays if VIEW in data]
    assert (
        int(page.kernel.value("len(get_ipython().kernel.comm_manager.comms)"))
        <= before + live_cards.MOST_OPEN + 2
    )
    assert sum("no longer kept up to date" in page.text(card) for card in cards) == 250 - live_cards.MOST_LIVE
    page.kernel.run("%cluster cancel held")
    page.wait(cards[-1], "Cancelled")


def test_it_follows_the_cluster_through_a_stop_a_start_and_a_loss(new_kernel):
    page = FrontEnd(new_kernel())
    page.kernel.run("nbc.init(cpus=1)")
    panel = page.show("%cluster")
    page.kernel.run("%cluster stop")
    page.wait(panel, "No cluster is running")
    page.kernel.run("nbc.init(cpus=3)")
    page.wait(panel, "CPUs reserved 0 of 3")
    card = page.show("import time; nbc.remote(time.sleep).remote(600)")
    page.kernel.run(
        "import psutil\n"
        "next(p for p in psutil.Process().children() if 'nbcluster.head' in str(p.cmdline())).kill()"
    )
    page.wait(panel, "Disconnected The cluster is gone")
    page.wait(card, "Disconnected")
    assert "The cluster is gone" in page.kernel.run("print(nbc.panel())").stdout
