"""Placement groups when nodes come and go."""

from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request


def test_a_group_that_loses_a_node_starts_nothing_in_its_other_bundles(scene):
    _, doomed = scene.add("a", 2), scene.add("b", 2)
    bundles = (Request(cpus=2 * UNIT),) * 2
    (group,) = scene.notebook.submit("group", "pair", Request(bundles=bundles, strategy="strict_spread"))
    tasks = scene.submit("member", Request(group=group, bundle=0, retries=1), 1, count=4)
    doomed.leave("it crashed", may_return=True)
    scene.world.run_for(5)
    assert len(scene.starts) == 2 and not scene.world.state.leases
    scene.add("c", 2)
    assert [scene.outcome(task, within=5).error for task in tasks] == [""] * 4
