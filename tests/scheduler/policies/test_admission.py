"""What keeps a task out of a node."""

import pytest

from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Request
from nbcluster.scheduler.views.why import Explainer


@pytest.mark.parametrize("resource", ["licence", "node"])
def test_a_resource_that_is_short_is_named_whatever_it_is_called(scene, resource):
    one = ((resource, UNIT),)
    scene.add("a", 4, resources=one)
    _, second = scene.submit("fit", Request(resources=one), seconds=100, count=2)
    state = scene.world.state
    story = Explainer(state, state.processes[scene.notebook.process.id]).story(second)
    assert f"On a, all 1 of {resource} went to task 'fit'." in story.text
