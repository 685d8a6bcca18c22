"""Dask distributed's local cluster: one single-threaded process a worker, and no dashboard."""

import functools
import logging

from distributed import Client, Future

_client = None


def start(workers):
    global _client
    _client = Client(
        n_workers=workers, threads_per_worker=1, dashboard_address=None, silence_logs=logging.CRITICAL
    )


def task(function):
    return functools.partial(_client.submit, function, pure=False)


def method(cls, name):
    actor = _client.submit(cls, actor=True).result()
    bound = getattr(actor, name)
    return lambda *args, _keep=actor: bound(*args)


def get(futures):
    if isinstance(futures[0], Future):
        return _client.gather(futures)
    return [future.result() for future in futures]


def put(value):
    return _client.scatter(value, hash=False)


def stop():
    _client.close()
