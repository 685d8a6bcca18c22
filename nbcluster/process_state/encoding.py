"""State as it is compared and sent: each value is its own pickle, so no process need load what it lacks."""

import pickle
from collections.abc import Mapping
from typing import Any

from nbcluster.protocol.amounts import show_size
from nbcluster.values import arrays, pickling
from nbcluster.values.pickling import Pickled

Values = dict[str, bytes]
State = dict[str, Values]
"""By the entry's name. It is never changed once it has been handed out."""
Changes = dict[str, dict[str, bytes | None]]
"""None is for a key that has gone."""

LARGEST = 64_000_000
_STUCK = b"!"
"""No pickle starts with this."""


class _HostOnly(pickling.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if arrays.is_on_gpu(obj):
            raise TypeError("it is on a GPU")
        return super().reducer_override(obj)


def pickled(value: Any) -> Pickled:
    pickler = _HostOnly()
    pickler.add(value)
    return pickler.result()


def encode(value: Any) -> bytes:
    """A value that cannot travel is encoded as the reason."""
    if pickling.is_flat(value):
        return pickle.dumps(value, 5)
    try:
        result = pickled(value)
    except Exception as error:
        return stuck(str(error))
    if result.size > LARGEST:
        return stuck(f"it is over {show_size(LARGEST)}")
    return pickle.dumps(result, 5) if result.buffers else bytes(result.data)


def decode(data: bytes) -> Any:
    value = pickle.loads(data)
    return pickling.loads(value) if type(value) is Pickled else value


def stuck(reason: str) -> bytes:
    return _STUCK + reason.encode(errors="replace")


def why_stuck(data: bytes | None) -> str | None:
    return data[1:].decode() if data and data.startswith(_STUCK) else None


def differences(old: Mapping[str, bytes], new: Mapping[str, bytes]) -> dict[str, bytes | None]:
    gone: dict[str, bytes | None] = {key: None for key in old if key not in new}
    return gone | {key: data for key, data in new.items() if old.get(key) != data}


def changes_between(old: State, new: State) -> Changes:
    names = (name for name in {**old, **new} if old.get(name) != new.get(name))
    found = ((name, differences(old.get(name, {}), new.get(name, {}))) for name in names)
    return {name: changes for name, changes in found if changes}


def changed(state: State, changes: Changes) -> State:
    merged = {name: {**state.get(name, {}), **each} for name, each in changes.items()}
    return state | {
        name: {key: data for key, data in each.items() if data is not None} for name, each in merged.items()
    }
