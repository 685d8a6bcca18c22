"""The values of the Refs that work was given as arguments."""

from typing import Any

from nbcluster.client import loading, refs, shipping
from nbcluster.client.client import Client
from nbcluster.errors import ObjectLostError
from nbcluster.protocol import messages as m

_BRIEF = 1.0
"""A wait longer than this is for a value that is being computed again, which may need this worker's CPUs."""


class InputLost(ObjectLostError):
    """The task has not begun, so the head can send it again when it has the value."""

    def __init__(self, outcome: m.Value) -> None:
        super().__init__(outcome.note)
        self.outcome = outcome


def hand_on(run: m.Run, last_id: str, last: m.Value) -> None:
    """Fill in the input that is the result of this worker's last task, if the task is part of a chain."""
    for place, (dep, value) in enumerate(run.deps):
        if value and value.error == m.NOT_HANDED_ON:
            if dep != last_id or last.error or last.refs:
                raise InputLost(value)
            run.deps = (*run.deps[:place], (dep, last), *run.deps[place + 1 :])


def load(client: Client, run: m.Run, wanted: list[str], goes_back: bool) -> list[Any]:
    """If one has been lost, work that `goes_back` gives up its worker. Any other waits for it here."""
    values = dict(run.deps)
    if all(value and value.data and not value.error for value in values.values()):
        return [loading.load(client, values[dep] or m.Value(), "an input") for dep in wanted]
    if left_out := [refs.restore(dep, "an input") for dep, value in run.deps if value is None]:
        client.wait(left_out, len(left_out), _BRIEF, lend=False)
        client.wait(left_out, len(left_out), None)
        values |= {ref.id: refs.value_of(ref) for ref in left_out}
    loaded = []
    given = shipping.with_data(client, [values[dep] or m.Value() for dep in wanted])
    for dep, value in zip(wanted, given, strict=True):
        try:
            if value.error == m.INPUT_LOST:
                raise ObjectLostError(value.note)
            pickled = shipping.unpack(client, value)
        except ObjectLostError as error:
            if goes_back:
                raise InputLost(m.Value(segment=value.segment, error=m.INPUT_LOST, note=str(error))) from None
            loaded.append(refs.restore(dep, "an input").result())
        else:
            loaded.append(loading.load(client, value, "an input", pickled))
    return loaded
