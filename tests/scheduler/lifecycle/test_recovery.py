"""What happens to a lost node's values and calls."""

from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.scheduler.lifecycle import recipes

REPEATABLE = Request(retries=2)


def lose(scene, node):
    scene.add(scene.world.name("spare"), 2)
    node.leave("it crashed")
    scene.world.run_for(2)


def why_gone(scene, value):
    """Empty if it can be read."""
    outcome = scene.world.state.entries[value].value
    return outcome.note if outcome.error else scene.world.scheduler.locate(outcome.segment).lost


def test_a_chain_is_computed_again_from_the_inputs_that_were_freed(scene):
    node, link = scene.add("first", 2), ()
    for _ in range(5):
        before, link = link, scene.store(REPEATABLE, link)
        scene.notebook.drop(*before)
    scene.world.run_for(0.1)
    assert len(node.store.segments) == 1
    lose(scene, node)
    assert not why_gone(scene, link[0]) and len(scene.times("store")) == 10
    assert len(scene.world.state.segments) == 1


def test_why_says_that_it_is_computed_again(scene):
    node = scene.add("first", 2)
    (value,) = scene.store(REPEATABLE)
    node.leave("it crashed", may_return=True)
    scene.world.run_for(1)
    story = str(scene.ask(m.Why(value)))
    assert "runs again as its value is gone: node first was lost, as it crashed" in story


def test_the_oldest_recipes_are_forgotten_past_the_budget(scene, monkeypatch):
    monkeypatch.setattr(recipes, "BUDGET", 10_000)
    node = scene.add("first", 1)
    oldest, *_, newest = scene.store(REPEATABLE, count=30)
    lose(scene, node)
    assert "no longer has its record" in why_gone(scene, oldest) and not why_gone(scene, newest)


def test_a_task_is_not_run_again_without_an_input_that_cannot_be_repeated(scene):
    node = scene.add("first", 1)
    (source,) = scene.store(Request(retries=0))
    (value,) = scene.store(REPEATABLE, [source])
    scene.notebook.drop(source)
    scene.world.run_for(0.1)
    lose(scene, node)
    assert "used a large value or an actor that is gone too" in why_gone(scene, value)
    assert len(scene.times("store")) == 2


def test_a_task_of_a_removed_group_is_not_run_again(scene):
    node = scene.add("first", 2)
    (group,) = scene.notebook.submit("group", "group", Request(bundles=(Request(cpus=1),)))
    (value,) = scene.store(Request(retries=2, group=group, cpus=1))
    scene.notebook.process.send(m.End(group, "it was removed"))
    scene.world.run_for(0.1)
    lose(scene, node)
    assert "has been removed" in why_gone(scene, value)


def test_calls_that_a_frozen_node_may_have_run_are_not_sent_to_the_restarted_actor(scene):
    runs = []

    def call(frame):
        runs.append(frame.task)
        yield 0.001

    node = scene.add("first", 1)
    (actor,) = scene.notebook.submit("actor", "actor", Request(restarts=1), lambda _: iter(()))
    assert not scene.outcome(actor, within=1).error
    scene.add("second", 1)
    node.freeze(2)
    calls = scene.notebook.submit("call", "call", Request(), call, actor=actor, count=30)
    assert {scene.outcome(each, within=5).error for each in calls} == {"ActorDiedError", ""}
    assert runs == calls


def test_a_reader_hears_of_the_loss_as_soon_as_the_head_does(scene):
    node = scene.add("first", 1)
    (value,) = scene.store(REPEATABLE)
    node.freeze(2)
    reader = scene.notebook.process
    reader.send(m.Read(question := reader.new_id(), "first", reader.outcomes[value].segment, 0))
    assert scene.world.run_until(lambda: question in reader.answers, 2.1)
    assert reader.answers[question].error == m.PEER_GONE


def test_it_waits_for_a_node_to_replace_the_only_one_that_could_compute_it(scene):
    node = scene.add("first", 1)
    (value,) = scene.store(REPEATABLE)
    node.leave("its process ended")
    scene.world.run_for(10)
    scene.add("second", 1)
    scene.world.run_for(1)
    assert not why_gone(scene, value)
