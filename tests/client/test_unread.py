"""Which failures are told of when their Ref was dropped unread."""

import ctypes

import pytest

import nbcluster as nbc
from nbcluster.client import refs
from nbcluster.client.unread import UnreadFailures
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("shared_cluster")


@nbc.remote
class Model:
    def __init__(self, broken):
        if broken:
            raise FileNotFoundError("weights.pt")

    def predict(self):
        return 1

    def crash(self):
        ctypes.string_at(0)


def notices_about(call):
    with pytest.raises(nbc.ActorDiedError):
        call.result()
    notices = []
    UnreadFailures(notices.append).failed("Model.predict", refs.value_of(call))
    return notices


def test_a_call_on_an_actor_whose_constructor_raised_is_told_of():
    (notice,) = notices_about(Model.remote(broken=True).predict.remote())
    assert "dropped unread" in notice and "weights.pt" in notice


@pytest.mark.parametrize("name", ["model", "could not be made"])
def test_a_call_on_a_killed_actor_is_not_told_of_whatever_its_message_says(name):
    model = Model.options(name=name).remote(broken=False)
    assert model.predict.remote().result() == 1
    nbc.kill(model)
    assert notices_about(model.predict.remote()) == []


def test_a_segfault_in_a_call_whose_ref_was_dropped_is_printed(capfd):
    model = Model.remote(broken=False)
    model.crash.remote()
    until(lambda: "SIGSEGV" in capfd.readouterr().err)
