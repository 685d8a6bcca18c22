"""A local Ray, without its dashboard."""

import logging
import shutil
import tempfile

import ray

get, put = ray.get, ray.put
_folder = tempfile.mkdtemp(prefix="ray-")


def start(workers):
    ray.init(num_cpus=workers, include_dashboard=False, logging_level=logging.ERROR, _temp_dir=_folder)


def task(function):
    return ray.remote(function).remote


def method(cls, name):
    actor = ray.remote(cls).remote()
    bound = getattr(actor, name).remote
    return lambda *args, _keep=actor: bound(*args)


def actor_pool(cls, size):
    pool = ray.util.ActorPool([ray.remote(cls).remote() for _ in range(size)])
    return lambda name, items: list(pool.map(lambda actor, item: getattr(actor, name).remote(item), items))


def stop():
    ray.shutdown()
    shutil.rmtree(_folder, ignore_errors=True)
