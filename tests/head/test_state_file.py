"""The file of a head's state, cut or damaged at every byte."""

import io
import pickle

import pytest

from nbcluster.head import snapshot, state_file
from nbcluster.head.core import HeadState, Tick
from nbcluster.protocol import messages as m
from nbcluster.protocol.request import Request
from nbcluster.protocol.states import Status
from nbcluster.transport.hub import Connections


def read(path):
    with path.open("rb") as file:
        return list(state_file.records(file))


@pytest.fixture
def path(tmp_path):
    file = state_file.StateFile(tmp_path / "head.state", state_file.Header())
    file.save(HeadState(Connections(120, can_restart=True)))
    for now in range(3):
        file.append(Tick(float(now)))
    file.close()
    return tmp_path / "head.state"


def test_a_file_that_is_cut_anywhere_gives_the_whole_records_before_that(path):
    whole, data, counts = read(path), path.read_bytes(), set()
    assert b'"version":1' in whole[0] and state_file.decode_step(whole[-1]) == Tick(2.0)
    for size in range(len(data)):
        path.write_bytes(data[:size])
        records = read(path)
        assert records == whole[: len(records)]
        counts.add(len(records))
    assert counts == set(range(len(whole)))


def test_a_snapshot_loads_nothing_but_a_heads_own_records():
    with pytest.raises(pickle.UnpicklingError, match="no part of a head"):
        snapshot.loads(pickle.dumps(io.StringIO))


def test_a_request_makes_the_same_message_after_a_snapshot():
    for request in (Request(), Request(time_limit=1.5, bundles=(Request(),))):
        assert m.encode(snapshot.loads(snapshot.dumps(request))) == m.encode(request)


def test_a_snapshot_loads_where_python_pickles_enums_by_name(monkeypatch):
    monkeypatch.setattr(Status, "__reduce_ex__", lambda self, _: (getattr, (Status, self.name)))
    assert snapshot.loads(snapshot.dumps(Status.DONE)) is Status.DONE
