"""What notebooks hear of a pool."""

from nbcluster.protocol import messages as m
from tests.scheduler.simulation import spec


def test_each_notebook_is_told_once_of_a_pool_that_fails_after_it_started(scene):
    pool, offer = scene.new_notebook().process, spec("", 2, pool="gpus")
    pool.send(m.Promise("gpus", offer, 2))
    for _ in range(3):
        pool.send(m.Promise("gpus", offer, 2, failure="sbatch refused the job."))
    scene.world.run_for(1)
    told = [text for client, text in scene.world.notices if client == scene.notebook.process.id]
    assert told == ["Pool gpus: sbatch refused the job."]
