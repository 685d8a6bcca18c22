"""Pods that no pool will delete, as theirs was killed along with its notebook. Their Secrets go with them."""

import os
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import msgspec

from nbcluster import system
from nbcluster.launch.kubernetes import status
from nbcluster.launch.kubernetes.options import Json
from nbcluster.protocol.settings import Parent

MANAGED = {"app.kubernetes.io/managed-by": "nbcluster"}
KEEPER = "nbcluster/keeper"
"""An annotation that names the process which is to delete the pod. A detached pod has none."""
_KEPT_FOR = timedelta(minutes=10)


class Keeper(msgspec.Struct, kw_only=True):
    version: int = 1
    machine: str
    process: Parent


def this_keeper() -> dict[str, str]:
    keeper = Keeper(machine=system.machine_id(), process=Parent.of(os.getpid()))
    return {KEEPER: msgspec.json.encode(keeper).decode()}


def is_litter(pod: Json) -> bool:
    """A process on another machine cannot be seen, but would not leave a finished pod for long."""
    with suppress(KeyError, msgspec.MsgspecError):
        keeper = msgspec.json.decode(pod["metadata"]["annotations"][KEEPER], type=Keeper)
        if keeper.machine == system.machine_id():
            return not keeper.process.lives()
    long_ago = (datetime.now(timezone.utc) - _KEPT_FOR).strftime("%Y-%m-%dT%H:%M:%SZ")
    return status.has_finished(pod) and status.finished_at(pod) < long_ago
