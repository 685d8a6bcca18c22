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
