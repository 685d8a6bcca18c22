"""Turning a settled value into what the caller gets: the object, or the exception."""

import pickle
from concurrent.futures import CancelledError

from nbcluster import errors
from nbcluster.protocol import messages as m
from nbcluster.values import exceptions
from nbcluster.values.pickling import Pickled

_TYPES = {
    m.CANCELLED: CancelledError,
    m.ACTOR_NOT_MADE: errors.ActorDiedError,
    m.ACTOR_ENDED: errors.ActorDiedError,
    m.INPUT_LOST: errors.ObjectLostError,
}
"""The values of `Value.error` that are not the name of a class in `nbcluster.errors`."""


def error_of(value: m.Value, pickled: Pickled) -> BaseException:
    """`pickled` is the user's own exception: the error itself, or the cause of one of ours."""
    cause = (
        exceptions.unpack(pickle.loads(pickled.data, buffers=pickled.buffers)) if len(pickled.data) else None
    )
    if cause is not None and value.error == m.RAISED:
        return cause
    kind = _TYPES.get(value.error) or getattr(errors, value.error, errors.ClusterError)
    error: BaseException = kind(value.note)
    error.__cause__ = cause
    return error
