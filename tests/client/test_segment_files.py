"""The pages of a large value are used again, but only when nothing can read them."""

import os
import socket

import pytest

import nbcluster as nbc
from nbcluster import system
from nbcluster.client import segment_files
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not system.can_seal_against_others(), reason="needs Linux 5.5")
SIZE = 9_000_000


@pytest.fixture(autouse=True)
def kept_for_long(monkeypatch):
    monkeypatch.setattr(segment_files, "_KEPT_FOR", 600)
    yield
    for key in list(segment_files._kept):
        segment_files._take(key)


def write(letter):
    """The descriptor, and what tells its file from others."""
    fd = segment_files.write([letter * SIZE])
    return fd, os.fstat(fd).st_ino


def is_reused(file):
    fd, other = write(b"z")
    assert os.pread(fd, SIZE, 0) == b"z" * SIZE
    os.close(fd)
    return other == file


def test_a_descriptor_and_a_mapping_each_keep_a_file():
    fd, file = write(b"a")
    assert not is_reused(file)
    pages = system.map_private(fd)
    os.close(fd)
    assert not is_reused(file)
    assert pages == b"a" * SIZE
    del pages
    assert is_reused(file) or is_reused(file)


def test_a_forked_childs_mapping_and_a_descriptor_in_flight_each_keep_one():
    (fd, file), (ours, theirs) = write(b"a"), socket.socketpair()
    pages = system.map_private(fd)
    socket.send_fds(theirs, [b"x"], [fd])
    os.close(fd)
    if not (child := os.fork()):
        theirs.recv(1)
        os._exit(pages != b"a" * SIZE)
    del pages
    os.close(socket.recv_fds(ours, 1, 1)[1][0])
    assert not is_reused(file)
    ours.send(b"x")
    assert os.waitpid(child, 0)[1] == 0

    fd, file = write(b"b")
    socket.send_fds(theirs, [b"x"], [fd])
    os.close(fd)
    assert not is_reused(file)
    ours.close(), theirs.close()


def test_no_reader_can_change_one():
    fd, _ = write(b"a")
    with open(f"/proc/self/fd/{fd}", "r+b", buffering=0) as file:
        for change in (
            lambda: file.write(b"x"),
            lambda: file.truncate(1),
            lambda: system.map_shared(file.fileno()),
        ):
            with pytest.raises(PermissionError):
                change()
    system.map_private(fd)[0] = 0
    assert os.pread(fd, 1, 0) == b"a"
    os.close(fd)


def test_its_memory_is_given_back_soon(monkeypatch):
    monkeypatch.setattr(segment_files, "_KEPT_FOR", 0.05)
    fd, file = write(b"a")
    os.close(fd)

    def is_held():
        with open("/proc/self/maps") as maps:
            return f" {file} " in "".join(line for line in maps if "memfd:" in line)

    until(lambda: not is_held())


def test_an_actor_keeps_its_array_while_later_ones_are_stored(shared_cluster):
    import numpy

    @nbc.remote
    class Keeper:
        def keep(self, array):
            self.array = array

        def values(self):
            return numpy.unique(self.array).tolist()

    keeper, least = Keeper.remote(), nbc.remote(lambda array: (array.min(), array.max()))
    keeper.keep.remote(nbc.put(numpy.full(2_000_000, 1.0))).result()
    for number in range(2, 12):
        assert least.remote(nbc.put(numpy.full(2_000_000, float(number)))).result() == (number, number)
    assert keeper.values.remote().result() == [1.0]


def test_what_is_kept_is_a_bounded_share_of_memory(monkeypatch):
    monkeypatch.setattr(segment_files, "_most_bytes", lambda: 2 * SIZE)
    for fd, _ in [write(b"a") for _ in range(3)] + [write(b"abc")]:
        os.close(fd)
    assert [len(each.pages) for each in segment_files._kept.values()] == [SIZE, SIZE]
