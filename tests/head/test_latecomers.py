"""Nodes and programs that join a standing cluster while it is in use."""

import pytest

import nbcluster as nbc
from tests.support.lab import new_lab
from tests.support.waiting import until


@pytest.fixture(scope="module")
def lab(_module_cluster):
    with new_lab() as lab:
        lab.head()
        lab.node("first", "--label", "zone=a")
        nbc.connect(lab.file)
        yield lab
        nbc.shutdown()


def test_on_join_runs_on_each_later_node_with_the_labels_before_its_first_work(lab, gate):
    def note(what, pause=False):
        (gate.pause if pause else gate.arrive)(f"{what} on {nbc.context().node}")

    def copy():
        note("copy", pause=nbc.context().node == "late")

    assert nbc.on_each_node(copy, labels={"zone": "a"}, on_join=True) == {"first": None}
    lab.node("elsewhere", "--label", "zone=b")
    lab.node("late", "--label", "zone=a")
    until(lambda: len(nbc.nodes()) == 3)
    nbc.remote(note, labels={"zone": "b"}).remote("work").result()
    ref = nbc.remote(note, node="late").remote("work")
    assert sorted(gate.reached(3)) == ["copy on first", "copy on late", "work on elsewhere"]
    assert "Node late is preparing" in nbc.why(ref)
    gate.open()
    ref.result()
    assert gate.arrivals()[3:] == ["work on late"]


def test_another_programs_name_is_an_error_and_its_value_outlives_it(lab, run_script):
    @nbc.remote
    class Box:
        def swap(self, item):
            before, self.item = getattr(self, "item", None), item
            return before

    box = Box.options(name="box").remote()
    source = f"""
        nbc.connect({str(lab.file)!r})
        try:
            nbc.remote(type("Rival", (), {{}}), name="box").remote()
        except ValueError as error:
            print("exists already" in str(error))
        nbc.get_actor("box").swap.remote([nbc.put(b"x" * 1_000_000)]).result()
    """
    assert run_script(source) == "True\n"
    assert box.swap.remote(None).result()[0].result() == b"x" * 1_000_000


def test_on_join_is_replaced_when_the_same_call_is_made_again(lab, gate):
    for version, item in [(1, "a"), (1, "b"), (2, "a")]:
        namespace = {"__name__": "__main__", "gate": gate}
        exec(f"def copy(item): gate.arrive(item + '{version}')", namespace)
        nbc.on_each_node(namespace["copy"], item, labels={"zone": "c"}, on_join=True)
    lab.node("third", "--label", "zone=c")
    until(lambda: "third" in [node.name for node in nbc.nodes()])
    nbc.remote(abs, node="third").remote(1).result()
    assert gate.arrivals() == ["a2", "b1"]


def test_an_impossible_request_speaks_only_of_the_nodes_that_it_matches(lab):
    lab.node("licensed", "--resource", "licence=1")
    until(lambda: "licensed" in [node.name for node in nbc.nodes()])
    for options, words in [
        ({"resources": {"licence": 1}, "node": "first"}, "no matching node has any licence"),
        ({"labels": {"zone": "a"}, "node": "licensed"}, "The labels on licensed are: none"),
    ]:
        with pytest.raises(nbc.UnschedulableError, match=words):
            nbc.remote(abs, **options).remote(1).result()


def test_an_actor_whose_node_was_stopped_says_that_it_could_not_be_restarted(lab):
    node = lab.node("brief")
    until(lambda: "brief" in [node.name for node in nbc.nodes()])
    actor = nbc.remote(type("Items", (list,), {}), node="brief", restarts=1).remote()
    actor.append.remote(1).result()
    node.terminate()
    until(lambda: "could not be restarted" in nbc.why(actor))
    with pytest.raises(nbc.ActorDiedError, match="Node brief was lost"):
        actor.copy.remote().result()
