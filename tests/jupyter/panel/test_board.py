"""The panel's widgets over a scripted cluster, with every message to the page recorded."""

import json
from html.parser import HTMLParser

import comm
import ipywidgets
import msgspec
import pytest

from nbcluster.api import session
from nbcluster.jupyter.panel import Panel, reading
from nbcluster.jupyter.panel.board import Board
from nbcluster.jupyter.panel.markup import error_line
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

    def handle_starttag(self, tag, attrs):
        self.elements.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self._words.append(data)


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

    assert run(range(10)) == run(range(10, 50))


def test_cancel_cancels_its_row_and_no_other(scripted, look):
    scripted.submit("keep")
    scripted.submit("drop", 10)
    look().buttons[0].click()
    page = look()
    assert "Cancelled 0 of 10 done · 10 cancelled" in page.text
    assert [row.name for row in scripted.snapshot().work if row.progress.running] == ["keep"]
    assert len(page.buttons) == 1


def test_a_click_that_arrives_late_does_not_hit_later_work(scripted, look):
    scripted.submit("first", seconds=1)
    (late,) = look().buttons
    for number in range(10):
        scripted.advance(1)
        scripted.submit(f"step {number}", seconds=1)
        look()
        late.click()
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
    (button,) = look().buttons
    assert button.description == label
    button.click()
    assert [each.description for each in look().buttons] == ["Confirm"]
    assert len(scripted.snapshot().residents) == 2
    button.click()
    assert [each.name for each in scripted.snapshot().residents] == ["theirs"]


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
