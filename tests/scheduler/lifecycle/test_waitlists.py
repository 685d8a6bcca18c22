"""Many different requests cost no more each than a few do. The cost is counted in calls, not timed."""

import cProfile

import pytest

from nbcluster.protocol.request import Request
from tests.scheduler.scene import Scene

DISTINCT = {
    "time_limit": lambda number: Request(time_limit=600.0 + number),
    "priority": lambda number: Request(priority=number),
    "memory": lambda number: Request(memory=10**6 + number),
}


def calls_to_run(count, request):
    scene = Scene()
    scene.world.check_every = 10**9
    scene.add("a", 2)
    with cProfile.Profile() as profile:
        for number in range(count):
            scene.notebook.submit("task", "task", request(number), lambda _: iter(()))
        assert scene.world.run_until(lambda: not scene.notebook.process.unsettled, 60)
    return sum(each.callcount for each in profile.getstats())


@pytest.mark.parametrize("field", DISTINCT)
def test_ten_times_as_many_distinct_requests_take_about_ten_times_the_work(field):
    assert calls_to_run(1000, DISTINCT[field]) < 12 * calls_to_run(100, DISTINCT[field])
