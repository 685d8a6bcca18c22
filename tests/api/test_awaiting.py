"""Deadlocks through `await` are reported, and waits that can end are left alone."""

import asyncio

import pytest

import nbcluster as nbc

pytestmark = pytest.mark.usefixtures("shared_cluster")
needs_gpus = nbc.remote(lambda: "ran", gpus=2)


async def directly():
    return await needs_gpus.remote()


async def gathering():
    return await asyncio.gather(needs_gpus.remote(), needs_gpus.remote())


async def in_wait():
    (done,), _ = await asyncio.wait([asyncio.ensure_future(directly())])
    return done.result()


@nbc.remote
class Relay:
    async def ask(self, *others):
        return await others[0].ask.remote(*others[1:]) if others else "answer"

    async def patiently(self, other):
        try:
            return await asyncio.wait_for(self.ask(other), 3)
        except asyncio.TimeoutError:
            return "gave up"


@pytest.mark.parametrize("waiter", [directly, gathering, in_wait])
def test_a_task_that_awaits_work_which_needs_its_gpus(waiter):
    with pytest.raises(nbc.DeadlockError, match="needs 1 CPU and 2 GPUs"):
        nbc.remote(waiter, gpus=1).remote().result(30)


@pytest.mark.slow
def test_actors_that_await_each_other_unless_they_have_room_or_a_timeout():
    first, second, patient = (Relay.remote() for _ in range(3))
    roomy = Relay.options(concurrency=2).remote()
    with_timeout = patient.patiently.remote(patient)
    with pytest.raises(nbc.DeadlockError, match="concurrency=2"):
        first.ask.remote(second, first).result(30)
    assert roomy.ask.remote(second, roomy).result(30) == "answer"
    with pytest.raises(nbc.DeadlockError, match="concurrency=3"):
        roomy.ask.remote(roomy, roomy).result(30)
    assert with_timeout.result(30) == "gave up"
