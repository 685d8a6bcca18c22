"""Copies off a draining node, and second copies of a cell's results."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.scheduler.lifecycle import copies
from tests.scheduler.stores import SEGMENT_SIZE


def test_a_drain_moves_many_values_at_once(scene):
    leaving = scene.add("leaving", 4)
    scene.store(Request(), count=320)
    staying = scene.add("staying", 4)
    scene.notebook.process.send(m.Drain("leaving", "it was removed"))
    # A copy takes 0.05 s here, so one at a time would take 16 s.
    assert scene.world.run_until(lambda: not leaving.alive, 2)
    assert len(staying.store.segments) == 320


def test_a_copy_that_keeps_failing_is_given_up_and_its_node_stays(scene):
    leaving = scene.add("leaving", 1)
    (value,) = scene.store(Request())
    staying = scene.add("staying", 1)
    staying.store.is_full = scene.world.head.disk.is_full = True
    scene.notebook.process.send(m.Drain("leaving", "it was removed"))
    scene.world.run_for(300)
    assert len(staying.store.pulls) == copies.TRIES // 2  # The head's disk had the other turns.
    (notice,) = scene.notices("could not be copied")
    assert "The node stays until" in notice and leaving.alive

    scene.notebook.drop(value)
    assert scene.world.run_until(lambda: not leaving.alive, 1)


def test_a_second_copy_is_made_on_another_machine_within_the_budget(scene):
    scene.add("first", 1)
    kept, too_much = scene.store(Request(), count=2, kind="cell")
    neighbour, far = scene.add("neighbour", 1, machine="first"), scene.add("far", 1)
    for value in (kept, too_much):
        scene.notebook.process.send(m.BackUp(value, SEGMENT_SIZE, "`model`"))
    scene.world.run_for(1)
    assert far.store.segments == {scene.notebook.process.outcomes[kept].segment}
    assert not neighbour.store.segments and len(scene.notices("pass backup_limit")) == 1


def test_a_lost_second_copy_is_made_again(scene):
    scene.add("first", 1)
    (value,) = scene.store(Request(), kind="cell")
    second = scene.add("second", 1)
    scene.notebook.process.send(m.BackUp(value, SEGMENT_SIZE, "`model`"))
    assert scene.world.run_until(lambda: second.store.segments, 1)
    scene.world.run_for(0.1)
    second.leave("it crashed")
    assert scene.world.run_until(lambda: scene.world.head.disk.files, 1)
