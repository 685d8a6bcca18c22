"""A worker that sends its node nonsense is ended, and nothing else is."""

import os
import struct
import threading

import pytest

import nbcluster as nbc
from nbcluster.api import session
from nbcluster.protocol import messages as m
from nbcluster.protocol.peers import OWN_NODE
from nbcluster.transport import pair

pytestmark = pytest.mark.slow

FRAME = pair.stream_frame([m.Activity("some words")])
NONSENSE = {
    "text": b"epoch 1, loss 0.25\n",
    "one byte": b"x",
    "a huge length": struct.pack("<I", 2**32 - 1),
    "zeros": bytes(64),
    "a frame that holds no message": FRAME[:-12] + b"\xc1" * 12,
}


@nbc.remote
class Bystander:
    def pid(self):
        return os.getpid()


@nbc.remote
def write(data, then_exit=False):
    os.write(session.client()._stream.fileno(), data)
    if then_exit:
        os._exit(0)
    threading.Event().wait()


@pytest.fixture
def _sparing_others(shared_cluster):
    bystander = Bystander.remote()
    pid = bystander.pid.remote().result()
    yield
    assert bystander.pid.remote().result(timeout=30) == pid


@pytest.mark.usefixtures("_sparing_others")
@pytest.mark.parametrize("kind", NONSENSE)
def test_bytes_that_are_no_message_end_only_that_worker(kind):
    with pytest.raises(nbc.WorkerLostError, match=r"bytes that are no message.*file descriptor"):
        write.remote(NONSENSE[kind]).result(timeout=30)


@pytest.mark.usefixtures("_sparing_others")
def test_nonsense_may_be_a_workers_last_words():
    with pytest.raises(nbc.WorkerLostError, match="bytes that are no message"):
        write.remote(b"goodbye", then_exit=True).result(timeout=30)


@pytest.mark.usefixtures("_sparing_others")
def test_a_message_that_the_node_cannot_handle_ends_only_that_worker():
    frame = pair.stream_frame([m.Forward("question", OWN_NODE, b"\xc1")])
    with pytest.raises(nbc.WorkerLostError, match=r"could not handle a message.*DecodeError"):
        write.remote(frame).result(timeout=30)


def test_the_messages_before_nonsense_still_count():
    with pytest.raises(pair.GarbledStream) as caught:
        pair.StreamReader().feed(FRAME + b"x" + FRAME)
    assert caught.value.earlier == [m.Activity("some words")]
