"""Copying the notebook's folder to a host that cannot see it, beside rsync over the same link."""

import os
import shutil
import statistics
import sys
import time

from benchmarks.sampling import check
from benchmarks.scale import Finding
from tests.support.lab import new_lab
from tests.support.sshd import serve_ssh

LINKS = {"1 Gbit/s": "1gbit", "no limit": ""}
ROUNDS = 3
MOST_RATIO, MOST_EXTRA = 1.5, 0.1


def missing():
    lacks = [each for each in ("rsync", "sshd", "nft", "tc") if not shutil.which(each)]
    return ", ".join(lacks + ["root"] * (os.geteuid() != 0))


def _small_files(folder):
    for number in range(10_000):
        (folder / str(number % 100)).mkdir(exist_ok=True)
        (folder / str(number % 100) / f"{number}.bin").write_bytes(os.urandom(4_000))


def _large_file(folder):
    with (folder / "large.bin").open("wb") as file:
        for _ in range(100):
            file.write(os.urandom(10_000_000))


CONTENTS = {"10,000 small files": _small_files, "one file of 1 GB": _large_file}


def _seconds(act, *arguments):
    began = time.perf_counter()
    act(*arguments)
    return time.perf_counter() - began


def _sizes(folder):
    return sorted((path.name, path.stat().st_size) for path in folder.rglob("*.bin"))


class _Site:
    def __init__(self, lab):
        self.laptop, self.server = map(lab.network.host, ("laptop", "server"))
        self.config = serve_ssh(lab, [self.server])
        self.kernel = lab.notebook(self.laptop)
        self.kernel.run("nbc.init(local_nodes=0)")
        self.kernel.run(
            f"%cluster add ssh --hosts server --ssh-args '-F {self.config}' --python {sys.executable}"
        )

    def limit(self, rate):
        shape = ["replace", "dev", "eth0", "root", "tbf", "rate", rate, "burst", "1mb", "latency", "50ms"]
        self.laptop.run("tc", "qdisc", *(shape if rate else ["del", "dev", "eth0", "root"]))

    def trivial_cell(self, folder):
        self.kernel.run(f"os.chdir({str(folder)!r})")
        return statistics.median(_seconds(self.kernel.run, "%%remote\npass") for _ in range(21))

    def first_copies(self, folder):
        """The seconds for nbcluster and for rsync. A folder with a new name gets a new mirror."""
        ours, theirs = [], []
        for _ in range(ROUNDS):
            new = folder.rename(folder.with_name(os.urandom(4).hex()))
            self.kernel.run(f"os.chdir({str(new)!r})")
            os.sync()
            ours.append(_seconds(self.kernel.run, "%%remote\nmirror = os.getcwd()", 600))
            mirror = type(folder)(self.kernel.get("mirror"))
            check(_sizes(mirror), _sizes(new))
            check(os.listdir(mirror.parent), [new.name])
            os.sync()
            theirs.append(
                _seconds(
                    self.laptop.run,
                    "rsync",
                    "-a",
                    "-e",
                    f"ssh -F {self.config}",
                    f"{new}/",
                    f"server:{self.server.folder}/copy",
                )
            )
            check(_sizes(self.server.folder / "copy"), _sizes(new))
            self.server.run("mv", "copy", f"copy-{new.name}")
            for large in (*mirror.glob("large.bin"), *self.server.folder.glob("copy-*/large.bin")):
                large.unlink()
            new.rename(folder)
        return statistics.median(ours), statistics.median(theirs)


def measure():
    with new_lab() as lab:
        site = _Site(lab)
        folders = {
            what: site.laptop.folder / str(number) for number, what in enumerate([*CONTENTS, "nothing"])
        }
        for what, folder in folders.items():
            folder.mkdir()
            CONTENTS.get(what, id)(folder)
        site.trivial_cell(folders["nothing"])
        for link, rate in LINKS.items():
            site.limit(rate)
            for what in CONTENTS:
                ours, theirs = site.first_copies(folders[what])
                figure = f"{ours:.2f} s against rsync's {theirs:.2f} s: {ours / theirs:.2f} times"
                yield Finding(
                    f"A first copy of {what}, {link}",
                    figure,
                    "at most 1.5 times",
                    ours <= MOST_RATIO * theirs,
                )
        full, empty = (site.trivial_cell(folders[what]) for what in ("10,000 small files", "nothing"))
        figure = f"{full * 1000:.0f} ms against {empty * 1000:.0f} ms with none"
        yield Finding(
            "A cell with 10,000 unchanged files", figure, "at most 100 ms more", full - empty <= MOST_EXTRA
        )
