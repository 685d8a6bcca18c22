"""Frames over an embedded head's sockets."""

import os
import socket

import pytest

from nbcluster.transport.local import LENGTH, FrameSocket
from nbcluster.transport.loop import Loop


@pytest.fixture
def ends():
    loop, pair = Loop(), [FrameSocket(end) for end in socket.socketpair()]
    for end in pair:
        end.loop = loop
    yield pair
    for end in pair:
        end.close()
    loop.close()


def test_more_than_the_socket_holds_goes_both_ways_at_once_and_in_order(ends):
    frames, got = [os.urandom(size) for size in (1, 3_000_000, 0, 70_000, 5) * 3], ([], [])
    for frame in frames:
        for end in ends:
            end.send(frame)
    while min(map(len, got)) < len(frames):
        ends[0].loop.wait(bool, 0, 0)
        for end, arrived in zip(ends, got, strict=True):
            arrived += end.receive()
    assert got == (frames, frames)
    assert not any(end.unsent or end.unread for end in ends)


def test_a_frame_may_come_a_byte_at_a_time(ends):
    arrived = []
    for byte in LENGTH.pack(3) + b"abc":
        ends[0].stream.send(bytes([byte]))
        arrived.append(ends[1].receive())
    assert arrived == [[]] * 6 + [[b"abc"]]


def test_a_peer_that_has_gone_or_claims_a_huge_frame_is_an_end(ends):
    ends[0].stream.send(LENGTH.pack(2**31))
    ends[1].stream.shutdown(socket.SHUT_WR)
    for end in ends:
        with pytest.raises(EOFError):
            end.receive()


def test_a_script_that_has_restored_sigpipe_survives_its_peer(run_script):
    source = """
        import signal, socket
        from nbcluster.transport.local import FrameSocket
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        FrameSocket(socket.socketpair()[0]).send(b"x")
        print("alive")
    """
    assert run_script(source) == "alive\n"
