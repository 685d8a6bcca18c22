"""ipyparallel's local cluster, with its load-balanced view for tasks.

It has no actors, no store and no futures as arguments. An object in one engine's namespace stands for
an actor, a push to every engine for `put`, and the client passes each result on to the next task.
"""

import logging

import ipyparallel as ipp

_cluster = _client = None


def start(workers):
    global _cluster, _client
    # By default it sleeps for a second between starting the controller and the engines.
    _cluster = ipp.Cluster(n=workers, log_level=logging.CRITICAL, delay=0)
    _client = _cluster.start_and_connect_sync(activate=False)


def task(function):
    view = _client.load_balanced_view()

    def submit(argument):
        return view.apply_async(
            function, argument.get() if isinstance(argument, ipp.AsyncResult) else argument
        )

    return submit


def method(cls, name):
    view = _client[0]
    view.push({cls.__name__: cls}, block=True)
    view.execute(f"call = {cls.__name__}().{name}", block=True)
    return lambda *args: view.apply_async(ipp.Reference("call"), *args)


def get(results):
    return [result.get() for result in results]


def put(value):
    _client[:].push({"stored": value}, block=True)
    return ipp.Reference("stored")


def stop():
    _client.close()
    _cluster.stop_cluster_sync()
