"""Placement groups on one node. Those that span nodes are in test_many_nodes.py."""

import os
from concurrent.futures import CancelledError

import pytest

import nbcluster as nbc
from nbcluster.api import session
from nbcluster.protocol import messages as m
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
def call(function, *args):
    return function(*args)


@nbc.remote
class Member:
    def call(self, function, *args):
        return function(*args)


def state_of(group):
    return {each.id: each.state for each in nbc.groups()}[group.id]


def test_each_bundle_has_its_own_gpu_whatever_its_keys_are_called():
    with nbc.placement_group([{"CPU": 1, "GPU": 1}, {"cpu": 1, "gpus": 1}], name="pair") as group:
        assert (nbc.resources().free["cpus"], nbc.resources().free["gpus"]) == (0, 0)
        contexts = nbc.get([call.options(group=group, bundle=n, gpus=1).remote(nbc.context) for n in (1, 0)])
        assert [context.gpu_ids for context in contexts] == [[1], [0]]
        row = nbc.groups()[0]
        assert (row.name, row.state, row.nodes) == ("pair", "ready", ["local"] * 2)
    assert nbc.resources().free == nbc.resources().total


@pytest.mark.parametrize(
    "amounts", [{"gpu_memory": "8GB"}, {"gpus": 0.3}, {"cpus": 1.5}, {"memory": "200MB"}]
)
def test_a_bundle_holds_a_task_of_its_own_size(amounts):
    with nbc.placement_group([amounts]) as group:
        assert call.options(group=group, **amounts).remote(abs, -1).result(timeout=60) == 1


def test_a_waiting_group_reserves_nothing_and_can_be_removed_twice():
    with nbc.placement_group([{"gpus": 1}], name="first") as first:
        second = nbc.placement_group([{"cpus": 1, "gpus": 1}] * 2)
        member = call.options(group=second).remote(abs, 1)
        with pytest.raises(TimeoutError, match="held by group 'first'"):
            second.wait(timeout=0.05)
        assert "waits for its placement group" in nbc.why(member)
        assert (nbc.resources().free["cpus"], nbc.resources().free["gpus"]) == (2, 1)
        second.remove()
        second.remove()
        with pytest.raises(CancelledError, match="group was removed"):
            member.result()
    for group in (first, second):
        with pytest.raises((nbc.ClusterError, CancelledError), match="was removed"):
            group.wait()
        with pytest.raises(nbc.UnschedulableError, match="has been removed"):
            call.options(group=group).remote(abs, 1).result()


def test_impossible_groups_and_members_fail_at_once():
    with pytest.raises(nbc.UnschedulableError, match="cannot hold them all"):
        nbc.placement_group([{"cpus": 1}] * 2, strategy="strict_spread").wait()
    with nbc.placement_group([{"cpus": 1}]) as group:
        for options, words in [({"gpus": 1}, "has only 1 CPU"), ({"bundle": 1}, "asks for bundle 1")]:
            with pytest.raises(nbc.UnschedulableError, match=words):
                call.options(group=group, **options).remote(abs, 1).result()


@pytest.mark.parametrize(
    "arguments", [([],), ({"cpus": 1},), ([{}],), ([{"cpus": -1}],), ([3],), ([{"cpus": 1}], "near")]
)
def test_a_malformed_group_is_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"bundle|cpus|strategy"):
        nbc.placement_group(*arguments)


def test_leaving_the_block_waits_for_tasks_and_calls_then_ends_actors():
    with nbc.placement_group([{"cpus": 1}]) as group:
        actor = Member.options(group=group).remote()
        refs = [call.options(group=group).remote(abs, -n) for n in range(3)] + [actor.call.remote(abs, -3)]
    assert nbc.get(refs, timeout=0) == [0, 1, 2, 3]
    with pytest.raises(nbc.ActorDiedError, match="group was removed"):
        actor.call.remote(abs, 1).result()


def test_an_exception_in_the_block_cancels_its_tasks(gate):
    with pytest.raises(ZeroDivisionError), nbc.placement_group([{"cpus": 1}]) as group:
        refs = [call.options(group=group).remote(gate.pause) for _ in range(2)]
        gate.reached()
        raise ZeroDivisionError
    for ref in refs:
        with pytest.raises(CancelledError):
            ref.result()
    assert len(gate.arrivals()) == 1 and nbc.resources().free["cpus"] == 2


def test_a_member_can_wait_for_a_child_in_the_same_bundle():
    with nbc.placement_group([{"cpus": 1}]) as group:
        inside = call.options(group=group, cpus=1)
        assert inside.remote(lambda: inside.remote(abs, -1).result()).result(timeout=60) == 1


def test_a_group_ends_with_its_creator(gate):
    def make():
        group = nbc.placement_group([{"gpus": 2}])
        group.wait()
        return group

    def make_and_crash():
        gate.arrive(make().id)
        os._exit(1)

    assert state_of(call.remote(make).result()) == "removed"
    with pytest.raises(nbc.WorkerLostError):
        call.options(retries=1).remote(make_and_crash).result(timeout=60)
    assert len(set(gate.arrivals())) == 2
    actor = Member.remote()
    group = actor.call.remote(make).result(timeout=60)
    assert state_of(group) == "ready"
    del actor
    until(lambda: state_of(group) == "removed")


def test_why_gives_a_way_to_remove_a_group_whose_variable_is_gone():
    lost = nbc.placement_group([{"gpus": 2}]).id
    ref = call.options(gpus=1).remote(abs, -1)
    assert f"%cluster cancel {lost}" in nbc.why(ref)
    session.client().ask(m.CancelMatching(lost))
    assert ref.result(timeout=60) == 1
