"""The panel's widgets over a scripted cluster, with every message to the page recorded."""

import json
import time
from datetime import datetime, timezone
from html.parser import HTMLParser

import comm
import ipywidgets
import msgspec
import pytest

from nbcluster.api import session
from nbcluster.jupyter.kernel import link
from nbcluster.jupyter.panel import Panel, reading
from nbcluster.jupyter.panel.board import Board
from nbcluster.jupyter.panel.failures import error_line
from nbcluster.protocol import messages as m
from nbcluster.protocol.views import Snapshot
from nbcluster.scheduler.views.snapshot import snapshot
from tests.jupyter.panel import scenes
from tests.jupyter.panel.scripted import GB, ScriptedCluster
from tests.scheduler.simulation import Simulation

MARKUP = """<img src=x onerror="alert('$1')">&amp;"""


class Page(HTMLParser):
    """What a browser would show of a widget."""

    def __init__(self, widget):
        super().__init__()
        self.elements, self.buttons, self._words = [], [], []
        self._visit(widget)
        self.text = " ".join(" ".join(self._words).split())

    def _visit(self, widget):
        if "nbc-hidden" in widget._dom_classes or widget.layout.display == "none":
            return
        if isinstance(widget, ipywidgets.HTML):
            self.feed(widget.value)
        if isinstance(widget, ipywidgets.Button):
            self.buttons.append(widget)
        for child in sorted(getattr(widget, "children", ()), key=lambda each: int(each.layout.order or 0)):
            self._visit(child)

    def labelled(self, label):
        return [button for button in self.buttons if button.description == label]

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self._words.append(data)


def press(button, ago=0.0):
    """As a page does. The first message tells the kernel how that page's clock stands."""
    for data, age in (({"method": "custom"}, 0), ({"method": "custom", "content": {"event": "click"}}, ago)):
        header = {"session": str(id(button)), "date": datetime.fromtimestamp(time.time() - age, timezone.utc)}
        button.comm.handle_msg({"msg_type": "comm_msg", "header": header, "content": {"data": data}})


@pytest.fixture
def sent(monkeypatch):
    messages = []

    class Recorder(comm.base_comm.BaseComm):
        def publish_msg(self, msg_type, data=None, **_):
            messages.append((msg_type, json.dumps(data)))

    monkeypatch.setattr(comm, "create_comm", Recorder)
    return messages


@pytest.fixture
def board(sent):
    before = set(comm.get_comm_manager().comms)
    board = Board()
    yield board
    board.close()
    assert set(comm.get_comm_manager().comms) == before


@pytest.fixture
def look(board):
    def refresh():
        board.refresh()
        page = Page(board.root)
        assert "could not be drawn" not in page.text
        return page

    return refresh


@pytest.fixture
def scripted():
    with ScriptedCluster().adopted() as cluster:
        cluster.join("a", cpus=4, gpus=2)
        yield cluster


def test_a_busy_cluster_shows_use_holders_reasons_and_failures(look):
    with scenes.busy().adopted():
        text = look().text
    for expected in (
        "GPUs reserved 6.75 of 8",
        "of 16 · 10 reserved",
        "pretrain cell",
        "score ¼ Embedder ½ free ¼",
        "others use 52 GB",
        "pretrain on cores 0-7",
        "Waiting It waits for 1 CPU and GPU 0 on gpu-a.",
        "of 24 done · 4 running",
        'File "In[4]", line 3, in read',
        "task 'featurize', from In[4]",
        "started worker 41473",
    ):
        assert expected in text


def test_floating_work_is_drawn_around_the_pinned_cores(scripted, look):
    scripted.submit("pinned", cpus=1.5)
    scripted.submit("floats", 2)
    places = {each["title"]: each["style"] for each in look().elements if " on " in each.get("title", "")}
    assert places["pinned 1.5 CPUs on cores 0-1"] == "left:0.000%;width:37.500%"
    assert places["floats \N{MULTIPLICATION SIGN}2 on 2 CPUs"] == "left:37.500%;width:50.000%"


def test_a_gpu_whose_driver_says_nothing_is_not_drawn_as_idle(scripted, look):
    scripted.report("a", gpus=(m.GpuUsage(0), m.GpuUsage(1, 3 * GB, 0, None)))
    assert "GPU 0 free memory not reported GPU 1 free 3 GB of 80 GB" in look().text


def test_simulated_gpus_are_called_simulated(look):
    with scenes.empty().adopted() as cluster:
        cluster.submit("fit", gpus=1)
        text = look().text
        assert "1 free · simulated" in text and "GPU 0 fit task simulated" in text
        assert "local, simulated GPU 0" in text
        assert "simulated GPU 0: task fit" in repr(Panel())


def test_users_text_stays_text_wherever_it_appears(look):
    with ScriptedCluster().adopted() as cluster:
        cluster.log = f"\x1b[31m{MARKUP}\x1b[0m"
        for name in (MARKUP, f"lost {MARKUP}", *(f"{MARKUP} {n}" for n in range(10))):
            pairs = {"labels": ((MARKUP, MARKUP),), "resources": ((MARKUP, 1),)}
            cluster.join(name, gpus=1, model=MARKUP, host=MARKUP, pool=MARKUP, **pairs)
        cluster.lose(f"lost {MARKUP}", MARKUP)
        cluster.send(m.Promise(MARKUP, m.NodeSpec(MARKUP, 1, (0,), 1), 1, status=MARKUP))
        cluster.report(MARKUP, processes=(m.Process(1, "busy", MARKUP),))
        cluster.submit(MARKUP, origin=f"1{MARKUP}", seconds=0, fails=f"`{MARKUP}`")
        cluster.submit(MARKUP, 2, origin=f"2{MARKUP}", gpus=1, node=MARKUP)
        cluster.submit(MARKUP, kind="actor", origin=f"3{MARKUP}", gpus=1, node=MARKUP)
        group = cluster.submit(MARKUP, kind="group", origin=f"4{MARKUP}", bundles=[{"gpus": 1}])
        cluster.submit(MARKUP, origin=f"5{MARKUP}", group=group, gpus=1)
        cluster.advance(1)
        page = look()
    assert page.text.count(MARKUP) > 40
    assert "\x1b" not in page.text
    assert not [each for each in page.elements if each["tag"] == "img" or "onerror" in each]


def test_nothing_is_sent_when_nothing_changed(scripted, look, sent):
    def report(noise):
        worker = m.Process(7, "idle", "kept warm", 0.01 * noise, 41_000_000 + 8192 * noise)
        scripted.report("a", cpu=worker.cpu, memory=worker.memory, processes=(worker,))

    scripted.submit("fit", 3, seconds=1)
    scripted.submit("Server", kind="actor", gpus=2)
    scripted.submit("stuck", gpus=1)
    scripted.advance(2)
    report(0)
    look()
    sent.clear()
    for second in range(70):
        scripted.advance(1)
        report(second % 3)
        look()
    assert not sent
    scripted.submit("more")
    look()
    assert sent


@pytest.mark.parametrize("seed", range(4))
def test_whatever_random_users_and_faults_lead_to_can_be_drawn(seed, look, monkeypatch):
    simulation, client, seen = Simulation(seed), ScriptedCluster(), set()
    state = simulation.world.state

    def draw():
        if asker := next((each for each in reversed(state.processes.values()) if not each.node), None):
            view = msgspec.msgpack.decode(m.encode(snapshot(state, asker, "")), type=Snapshot)
            now = reading.Reading("live", snapshot=view, client=client)
            monkeypatch.setattr(reading, "read", lambda *_: now)
            seen.add(look().text + repr(Panel()))
            assert all(row.why for row in view.work if row.progress.waiting)
            for row in (*view.work, *view.residents):
                if row.why:
                    subjects = [f"{row.kind.capitalize()} {name}" for name in (row.name, repr(row.name))]
                    assert row.why.text[: row.why.subject_length] in subjects

    for number in range(30):
        simulation.world.after(number**2 / 100, draw)
    simulation.run()
    assert len(seen) > 1


def test_a_refresh_at_200_nodes_is_small(look, sent):
    with scenes.large(queued=5000).adopted() as cluster:
        assert "8 of 199 are shown" in look().text
        sent.clear()
        cluster.advance(1)
        assert len(look().elements) < 3000
    assert len(sent) < 30 and sum(len(data) for _, data in sent) < 80_000


def test_rows_that_come_and_go_leave_no_widgets_behind(scripted, look):
    def run(numbers):
        for number in numbers:
            scripted.submit(f"step {number}", seconds=1)
            look()
            scripted.advance(1)
        return len(comm.get_comm_manager().comms)

    assert run(range(25)) == run(range(25, 50))


def test_cancel_cancels_its_row_and_no_other(scripted, look):
    scripted.submit("keep")
    scripted.submit("drop", 10)
    press(look().labelled("Cancel")[0])
    page = look()
    assert "Cancelled 0 of 10 done · 10 cancelled" in page.text
    assert [row.name for row in scripted.snapshot().work if row.progress.running] == ["keep"]
    assert len(page.labelled("Cancel")) == 1


def test_a_click_that_arrives_late_does_not_hit_later_work(scripted, look):
    scripted.submit("first", seconds=1)
    (late,) = look().labelled("Cancel")
    pressed = time.time()
    for number in range(40):
        scripted.advance(1)
        scripted.submit(f"step {number}", seconds=1)
        look()
        press(late, ago=time.time() - pressed + 0.1)
        look()
        assert not scripted.snapshot().progress.cancelled


@pytest.mark.parametrize(
    ("label", "request_"),
    [("Kill", {"kind": "actor"}), ("Remove", {"kind": "group", "bundles": [{"cpus": 1}]})],
)
def test_what_cannot_be_undone_takes_two_clicks_and_is_offered_only_for_ones_own(
    scripted, look, label, request_
):
    scripted.submit("mine", **request_)
    scripted.submit("theirs", by="colleague", **request_)
    (button,) = look().labelled(label)
    press(button, ago=1.6)
    press(button, ago=1.4)  # A double click.
    assert look().labelled("Confirm") == [button]
    assert len(scripted.snapshot().residents) == 2
    press(button)
    look()
    assert [each.name for each in scripted.snapshot().residents] == ["theirs"]


def test_a_stale_click_does_nothing_and_says_so(scripted, look):
    scripted.submit("fit")
    press(*look().labelled("Cancel"), ago=30)
    assert "to arrive, so it did nothing" in look().text
    assert scripted.snapshot().progress.running == 1


def test_buttons_say_so_while_the_kernel_cannot_hear_them(scripted, look, monkeypatch):
    scripted.submit("fit")
    with monkeypatch.context() as patch:
        patch.setattr(link.current(), "is_busy", True)
        assert [(each.description, each.disabled) for each in look().buttons] == [("Busy", True)] * 2
    assert [(each.description, each.disabled) for each in look().buttons] == [
        ("Stack", False),
        ("Cancel", False),
    ]


def test_cancelled_work_is_not_drawn_as_failed(scripted, look):
    task = scripted.submit("fit")
    scripted.advance(3)
    scripted.send(m.Cancel(task))
    page = look()
    assert "fit task · In[1] Cancelled a · 3 s" in page.text and "failed" not in page.text
    bars = [each for each in page.elements if each.get("title", "").startswith("fit · ")]
    assert [each["title"] for each in bars] == ["fit · 3 s · cancelled"]
    assert "broken" not in bars[0]["class"]


@pytest.mark.parametrize("fate", ["was killed by hand", "was lost with node a"])
def test_an_actor_that_ends_during_a_call_keeps_its_row_and_the_call_its_time(scripted, look, fate):
    actor = scripted.submit("Server", kind="actor")
    scripted.advance(5)
    scripted.submit("Server.serve", kind="call", actor=actor)
    scripted.advance(7)
    if "killed" in fate:
        scripted.send(m.End(actor, f"{fate}."))
    else:
        scripted.lose("a")
    page = look()
    assert f"Server actor · In[1] Dead a · lived for 12 s It {fate}" in page.text
    assert "Server.serve call · In[1] Failed a · 7 s" in page.text
    assert "Server.serve · 7 s · failed" in [each.get("title") for each in page.elements]


def test_a_restart_is_not_counted_as_more_work(scripted, look):
    scripted.join("b")
    scripted.submit("Server", kind="actor", restarts=1)
    before = scripted.snapshot().progress
    scripted.lose(scripted.snapshot().residents[0].place)
    scripted.advance(1)
    assert "1 restart" in look().text and " of 2 done" not in look().text
    assert scripted.snapshot().progress == before


def test_a_lost_node_leaves_its_last_log_lines(scripted, look):
    scripted.say("a", "".join(f"line {number}\n" for number in range(5000)))
    scripted.lose("a")
    assert "line 4999 Node a has left the cluster: it stopped answering." in look().text
    assert len(scripted.ask(m.ReadLog("a"))) < 10_000


def test_an_open_traceback_is_not_redrawn_by_later_failures(scripted, look, sent):
    scripted.submit("fit", 100, seconds=1, fails=lambda number: f"KeyError: {number}")
    scripted.advance(1)
    assert "KeyError: 3" in look().text
    sent.clear()
    scripted.submit("other")
    scripted.advance(1)
    look()
    assert not [data for _, data in sent if "KeyError" in data]


def test_each_state_without_news_says_what_it_is(look, monkeypatch):
    monkeypatch.setattr(session, "active", None)
    monkeypatch.setattr(reading, "PATIENCE", 0.01)
    assert look().text == "Cluster Stopped No cluster is running. The next remote cell or task starts one."
    monkeypatch.setattr(session, "starting", True)
    assert look().text == "Cluster Starting The cluster is starting."
    with ScriptedCluster().adopted() as cluster:
        assert "The cluster has no nodes" in look().text and "Nothing has run yet" in look().text
        cluster.join("gpu-a")
        look()
        cluster.silent = True
        assert "Slow The head is busy or out of reach" in look().text
        cluster.set_lost("The tunnel broke.")
        assert "Disconnected The tunnel broke." in look().text
        assert "gpu-a" in look().text, "what it last said stays in sight"
        assert repr(Panel()) == "The tunnel broke."
        cluster.silent = False
        cluster.set_lost("")
        assert "Live" in look().text
    assert "gpu-a" not in look().text


def test_the_text_form_has_nothing_that_varies_between_runs(scripted):
    scripted.submit("In[2]", kind="cell", origin="In[2]", gpu_ids=0)
    scripted.submit("load", 3, seconds=1, fails=lambda number: scenes.TRACEBACK * (number == 1))
    scripted.submit("Server", kind="actor", gpus=0.5)
    scripted.advance(5)
    scripted.report("a", cpu=1.3, memory=GB)
    assert repr(Panel()).splitlines() == [
        "Cluster lab: 1 node, 1 of 4 CPUs and 1.5 of 2 GPUs reserved",
        "  a: 1 of 4 CPUs reserved",
        "    GPU 0: cell In[2]",
        "    GPU 1: actor Server (0.5)",
        "Work:",
        "  cell In[2]: running on a, GPU 0",
        "  task load: 2 of 3 done, 1 failed",
        "    ValueError: shard 41 has no column 'text'",
        "  actor Server: alive on a, GPU 1",
    ]


@pytest.mark.parametrize(
    ("failure", "line"),
    [
        (scenes.TRACEBACK + "a second line of the message\n", "ValueError: shard 41 has no column 'text'"),
        (scenes.TRACEBACK + '\nDuring it:\n\n  File "a", line 1\n    b\n    ^\nKeyError: 1', "KeyError: 1"),
        ("Task 'fit' was lost.\nIt was tried twice.", "Task 'fit' was lost."),
        ("\n", ""),
    ],
)
def test_a_failure_is_summed_up_by_the_line_that_names_it(failure, line):
    assert error_line(failure) == line
