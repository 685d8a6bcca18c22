"""The errors that nbcluster raises."""

from typing import Any


class ClusterError(Exception):
    """The base of every error that comes from the cluster rather than from your code."""


class UnschedulableError(ClusterError):
    """No node, present or promised by a pool, could ever hold the request."""


class SerializationError(ClusterError):
    """A value could not be pickled, or could not be loaded where it arrived."""


class WorkerLostError(ClusterError):
    """The process or node that ran the work ended, and no retry was left."""


class MemoryLimitError(ClusterError):
    """The work passed its `memory=`, or was the largest on a node that ran short."""


class TimeLimitError(ClusterError):
    """The work ran for longer than its `time_limit=`."""


class ActorDiedError(ClusterError):
    """The actor that was called has ended, or never started."""


class ObjectLostError(ClusterError):
    """Every copy of a value is gone."""


class DeadlockError(ClusterError):
    """The work waits for something that is held by work that waits for it."""


class ClusterLostError(ClusterError):
    """The cluster's head has ended or cannot be reached."""


class AuthenticationError(ClusterError):
    """The head refused this process: a wrong key, wire version or Python version."""


def with_results(error: BaseException, results: Any) -> BaseException:
    """Attach what did finish to the first error of a `map` or an `on_each_node`."""
    vars(error)["results"] = results
    return error
