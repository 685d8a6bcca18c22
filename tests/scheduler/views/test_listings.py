"""The rows that users get."""

import pytest

import nbcluster as nbc

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
class Echo:
    def ping(self):
        return "pong"


def test_the_state_of_every_row_is_a_plain_string():
    actor = Echo.remote()
    assert actor.ping.remote().result() == "pong"
    with nbc.placement_group([{"cpus": 1}]):
        states = [listing()[-1].state for listing in (nbc.nodes, nbc.tasks, nbc.actors, nbc.groups)]
    nbc.kill(actor)
    assert repr(states) == "['ready', 'done', 'alive', 'ready']"
