"""A notebook on a laptop, 40 ms from its server: cells in round trips, and large values beside scp."""

import filecmp
import itertools
import os
import shutil
import statistics
import sys
import time
from collections import defaultdict
from contextlib import contextmanager

from benchmarks.sampling import check
from benchmarks.scale import Finding
from tests.support.delay_line import delay
from tests.support.lab import new_lab
from tests.support.sshd import serve_ssh

ROUND_TRIP = 0.040
CELLS, ROUNDS, SIZE = 40, 3, 200_000_000
MOST_TRIPS, LEAST_SHARE = 1.5, 0.8
POOL, STANDING = "an ssh pool", "a standing cluster"
THERE, BACK = "to", "from"

KNOCK = """
import socket, statistics, sys, time

def knock():
    with socket.socket() as connection:
        began = time.perf_counter()
        connection.connect_ex((sys.argv[1], 1))
        return time.perf_counter() - began

print(statistics.median(knock() for _ in range(15)))
"""
"""A closed port refuses a connection after one round trip."""

TASKS = """
import zlib

@nbc.remote
def make(size):
    return os.urandom(size)

@nbc.remote
def measure(data):
    return len(data)

@nbc.remote
def checksum(data):
    return zlib.crc32(data)

nbc.get(measure.remote(make.remote(1)))
"""


def missing():
    lacks = [each for each in ("scp", "sshd", "nft") if not shutil.which(each)]
    return ", ".join(lacks + ["root"] * (os.geteuid() != 0))


def _seconds(act, *arguments):
    began = time.perf_counter()
    act(*arguments)
    return time.perf_counter() - began


class _Site:
    def __init__(self, lab):
        self.laptop, self.server = map(lab.network.host, ("laptop", "server"))
        delay(lab, self.laptop, ROUND_TRIP / 2)
        self.config = serve_ssh(lab, [self.server])
        lab.head(on=self.server)
        lab.node("standing", on=self.server)
        self.kernels = {POOL: self._notebook(lab, "pool"), STANDING: self._notebook(lab, "standing")}
        self.kernels[POOL].run("nbc.init(local_nodes=0)")
        self.kernels[POOL].run(
            f"%cluster add ssh --hosts server --ssh-args '-F {self.config}' --python {sys.executable}"
        )
        self.kernels[STANDING].run(f"nbc.connect({str(lab.file)!r})")
        for kernel in self.kernels.values():
            kernel.run("%%remote\nplace = [os.uname().nodename, os.getcwd(), open('notes.txt').read()]")
            host, folder, notes = kernel.get("place")
            check((host, folder == kernel.get("os.getcwd()"), notes), ("server", False, "mirrored"))

    def _notebook(self, lab, name):
        (folder := self.laptop.folder / name).mkdir()
        (folder / "notes.txt").write_text("mirrored")
        kernel = lab.notebook(self.laptop)
        kernel.run(f"os.chdir({str(folder)!r})")
        return kernel

    def round_trip(self):
        return float(self.laptop.run(sys.executable, "-c", KNOCK, self.server.address))

    @contextmanager
    def crossing(self, way):
        """The whole value must cross the link within this block, and not ahead of it."""
        receiver = self.server if way == THERE else self.laptop
        before = receiver.received()
        yield
        check(receiver.received() - before >= SIZE, True)

    def scp(self, way, name):
        here, there = self.laptop.folder / name, self.server.folder / name
        (there if way == THERE else here).unlink(missing_ok=True)
        ends = (here, f"server:{there}") if way == THERE else (f"server:{there}", here)
        # The sshd has no SFTP subsystem, so scp uses its own protocol.
        seconds = _seconds(self.laptop.run, "scp", "-O", "-q", "-F", self.config, *ends)
        check(filecmp.cmp(here, there, shallow=False), True)
        return seconds


def _cell(kernel, magic, number):
    seconds = _seconds(kernel.run, f"{magic}answer = {number} + 1")
    check(kernel.get("answer"), number + 1)
    return seconds


def cells(site):
    trip = site.round_trip()
    yield Finding("The link's round trip", f"{1000 * trip:.1f} ms")
    for where, kernel in site.kernels.items():
        turns = [(_cell(kernel, "%%remote\n", n), _cell(kernel, "", -n)) for n in range(CELLS + 1)]
        remote, local = map(statistics.median, zip(*turns[1:], strict=True))
        trips = (remote - local) / trip
        yield Finding(
            f"A trivial cell on {where}",
            f"{1000 * remote:.1f} ms against {1000 * local:.1f} ms locally: {trips:.2f} round trips",
            f"at most {MOST_TRIPS} round trips",
            trips <= MOST_TRIPS,
        )


def _send(site, kernel):
    kernel.run(f"data = os.urandom({SIZE})")
    with site.crossing(THERE):
        seconds = _seconds(kernel.run, "ref = nbc.put(data)\nsize = nbc.get(measure.remote(ref))", 600)
    check(kernel.get("size"), SIZE)
    return seconds


def _fetch(site, kernel):
    kernel.run(f"ref = make.remote({SIZE})\nnbc.wait([ref]);")
    with site.crossing(BACK):
        seconds = _seconds(kernel.run, "data = nbc.get(ref)", 600)
    check(kernel.get("len(data)"), SIZE)
    return seconds


MOVES = {THERE: _send, BACK: _fetch}


def values(site):
    (site.laptop.folder / "large").write_bytes(os.urandom(SIZE))
    (site.laptop.folder / "empty").touch()
    for kernel in site.kernels.values():
        kernel.run(TASKS)
    seconds = defaultdict(list)
    for _, (way, move) in itertools.product(range(ROUNDS), MOVES.items()):
        seconds["login", way].append(site.scp(way, "empty"))
        seconds["scp", way].append(site.scp(way, "large"))
        for where, kernel in site.kernels.items():
            seconds[where, way].append(move(site, kernel))
            check(kernel.get("nbc.get(checksum.remote(ref))"), kernel.get("zlib.crc32(data)"))
            kernel.run("del data, ref")
    median = {key: statistics.median(each) for key, each in seconds.items()}
    for where, way in itertools.product(site.kernels, MOVES):
        ours, theirs = SIZE / median[where, way], SIZE / (median["scp", way] - median["login", way])
        yield Finding(
            f"A value of {SIZE / 1e6:.0f} MB {way} {where}",
            f"{ours / 1e6:.1f} MB/s against scp's {theirs / 1e6:.1f} MB/s: {ours / theirs:.0%}",
            f"at least {LEAST_SHARE:.0%}",
            ours >= LEAST_SHARE * theirs,
        )


MEASUREMENTS = {"link_cell": cells, "link_value": values}


def measure(names):
    with new_lab() as lab:
        site = _Site(lab)
        for name in names:
            print(f"Measuring {name}", file=sys.stderr)
            yield from MEASUREMENTS[name](site)
