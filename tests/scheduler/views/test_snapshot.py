"""What the head tells the panel, from the real scheduler."""

import pytest

from nbcluster.protocol import messages as m
from nbcluster.protocol.views import Progress
from nbcluster.scheduler.views import snapshot as limits
from tests.jupyter.panel import scenes
from tests.jupyter.panel.scripted import ScriptedCluster


@pytest.fixture
def scripted():
    cluster = ScriptedCluster()
    cluster.join("a", cpus=4, gpus=2)
    return cluster


def holdings(cluster):
    return {each.name: each for each in cluster.snapshot().nodes[0].holdings}


def test_work_is_grouped_by_name_with_its_progress(scripted):
    scripted.submit("fit", 20, seconds=1, fails=lambda number: "ValueError: no" * (number == 2))
    scripted.advance(2)
    (row,) = scripted.snapshot().work
    assert row.progress == Progress(waiting=8, running=4, done=7, failed=1)
    assert row.failure == "ValueError: no"
    assert "waits for 1 CPU" in row.why.text


def test_a_waiting_row_has_its_reason_when_it_is_deep_in_a_queue_and_its_last_task_was_cancelled(scripted):
    scripted.submit("early", 1000)
    scripted.submit("late", 2)
    scripted.send(m.Cancel(list(scripted.scheduler.state.tasks)[-1]))
    late = scripted.snapshot().work[0]
    assert (late.name, late.progress) == ("late", Progress(waiting=1, cancelled=1))
    assert "996 with the same request will go first" in late.why.text


def test_a_single_piece_of_work_has_its_place_and_time_while_it_runs_and_after(scripted):
    scripted.submit("In[1]", kind="cell", gpu_ids=1, seconds=10)
    for step, seconds in ((4, 4), (100, 10)):
        scripted.advance(step)
        (row,) = scripted.snapshot().work
        assert (row.place, row.seconds) == ("a, GPU 1", seconds)


def test_the_map_has_cores_fractions_bundles_and_other_notebooks(scripted):
    scripted.submit("infer", 3, gpus=0.25, gpu_ids=0, cpus=0.5)
    group = scripted.submit("ddp", kind="group", bundles=[{"cpus": 1, "gpus": 1}])
    scripted.submit("train", group=group, gpus=1)
    scripted.submit("theirs", by="colleague")
    found = holdings(scripted)
    assert set(found) == {"infer", "ddp", "theirs"}
    assert (found["infer"].gpus, found["infer"].slots) == ({0: (0.75, 3)}, [(0, 1.0), (1, 0.5)])
    assert (found["ddp"].kind, found["ddp"].cores, found["ddp"].inside) == ("bundle", "2", ["train"])
    assert (found["theirs"].mine, found["theirs"].cores, found["theirs"].cpus) == (False, "", 1)
    assert [row.name for row in scripted.snapshot().work] == ["train", "infer"]


def test_waiting_actors_and_groups_have_their_reasons(scripted):
    scripted.submit("hog", gpus=2)
    scripted.submit("Server", kind="actor", gpus=1)
    scripted.submit("pair", kind="group", bundles=[{"gpus": 1}] * 2)
    residents = scripted.snapshot().residents
    assert [(each.name, each.state) for each in residents] == [("Server", "waiting"), ("pair", "waiting")]
    assert all("task 'hog'" in each.why.text for each in residents)


def test_an_actor_whose_constructor_raised_leaves_its_traceback(scripted):
    scripted.submit("Server", kind="actor", fails=scenes.TRACEBACK)
    snapshot = scripted.snapshot()
    assert not snapshot.residents
    assert [(row.name, row.failure) for row in snapshot.work] == [("Server", scenes.TRACEBACK)]


def test_a_workspace_shows_the_cell_in_it_and_not_its_finished_chores(scripted):
    workspace = scripted.submit("lab", kind="workspace", gpus=1)
    scripted.submit("fetching variables", kind="call", actor=workspace, seconds=0)
    scripted.submit("In[2]", kind="cell", actor=workspace)
    assert holdings(scripted)["lab"].inside == ["In[2]"]
    assert [row.name for row in scripted.snapshot().work] == ["In[2]"]


def test_a_cell_of_ranks_has_a_row_apart_from_its_group_of_the_same_name(scripted):
    gang = scripted.submit("In[1]", kind="group", bundles=[{"cpus": 1}] * 2)
    scripted.submit("In[1]", 2, "cell", group=gang)
    assert [(row.kind, row.progress) for row in scripted.snapshot().work] == [("cell", Progress(running=2))]


def test_the_timeline_follows_work_and_then_stands_still(scripted):
    scripted.submit("fit", 2, seconds=3, cpus=4)
    scripted.advance(4)
    (row,) = scripted.snapshot().timeline.rows
    assert [(span.start, span.end, span.running) for span in row.spans] == [
        (1003, 1004, True),
        (1000, 1003, False),
    ]
    scripted.advance(2)
    finished = scripted.snapshot()
    scripted.advance(3600)
    assert scripted.snapshot() == finished


def test_a_timeline_that_is_cut_short_does_not_pass_the_rest_off_as_idle():
    cluster = ScriptedCluster()
    cluster.join("a", cpus=16)
    cluster.submit("fit", 2000, seconds=0.5)
    cluster.advance(50)
    timeline = cluster.snapshot().timeline
    assert timeline.start > 1030
    assert all(row.spans[-1].start <= timeline.start for row in timeline.rows)


def test_200_nodes_and_100_000_tasks_make_a_small_snapshot():
    cluster = scenes.large()
    cluster.submit("In[9]", kind="cell", node="node-180")
    snapshot = cluster.snapshot()
    assert len(m.encode(snapshot)) < 40_000
    assert snapshot.progress.waiting > 90_000
    assert len(snapshot.loads) == snapshot.node_count == limits.NODES + snapshot.more["nodes"] == 199
    shown = [view.info.name for view in snapshot.nodes]
    assert shown[:3] == ["node-199", "node-0", "node-25"], "the lost one, then those whose GPUs are held"
    assert "node-180" in shown, "a cell's node is always in sight"
    assert [view.info.name for view in cluster.snapshot(" NODE-77").nodes] == ["node-77"]


def test_long_texts_and_many_names_make_a_bounded_snapshot():
    def size(scale):
        cluster = ScriptedCluster()
        for number in range(scale):
            cluster.join(f"lost-{number}")
            cluster.lose(f"lost-{number}", "x" * 100 * scale)
        cluster.join("a", cpus=scale, labels=tuple((f"{n:05}", "x" * 1000) for n in range(scale)))
        cluster.submit("g", kind="group", bundles=[{"memory": 10**6 + n * 10**4} for n in range(scale)])
        for number in range(scale):
            name = f"{number:05}".ljust(1000, "x")
            cluster.submit(f"a{name}", kind="actor")
            cluster.submit(f"f{name}", seconds=0, fails="x" * 100 * scale)
            cluster.submit(f"t{name}", 2)
        return len(m.encode(cluster.snapshot()))

    assert size(300) < 1.05 * size(100) < 100_000
