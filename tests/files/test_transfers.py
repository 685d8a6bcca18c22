"""A transfer that is interrupted, or whose end is killed. Freezing the other end holds it halfway."""

import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.files.conftest import blind_node
from tests.support.waiting import until

pytestmark = pytest.mark.slow
SIZE = 150_000_000


@contextmanager
def halfway(process, folder, pattern):
    """Freeze a process once a file that matches is partly there."""

    def started():
        try:
            return any(path.stat().st_size for path in folder.glob(pattern))
        except FileNotFoundError:
            return False

    until(started)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def large_files(top):
    return {path.stat().st_size for path in top.rglob("large *")}


def fill(folder):
    with (folder.path / "large one").open("wb") as file:
        file.truncate(SIZE)


def test_a_transfer_shows_its_progress_and_can_be_interrupted(folder):
    fill(folder)
    site, mirrors = folder.site, folder.site.lab.folder / "cache/nbcluster/mirrors"
    cell = folder.kernel.start("%%remote --node a --files 'large one'\nran = True")
    with halfway(psutil.Process(folder.kernel.pid), mirrors, "*/incoming/*"):
        watcher = site.lab.notebook(connect="lab")
        running = watcher.get("[task.id for task in nbc.tasks() if task.state != 'done']")[0]
        watcher.wait(f"'files to arrive' in nbc.why({running!r})")
        assert "of 150 MB" in watcher.get(f"str(nbc.why({running!r}))")
        site.nodes["a"].suspend()
    folder.kernel.interrupt()
    site.nodes["a"].resume()
    assert folder.kernel.finish(cell).error.startswith("KeyboardInterrupt")
    until(lambda: not list(mirrors.glob("*/incoming/*")))
    assert folder.kernel.get("'ran' in dir()") is False and large_files(mirrors) <= {SIZE}
    assert folder.remote("print(os.path.getsize('large one'))", "--files large*").stdout == f"{SIZE}\n"


def test_killing_the_notebook_while_it_sends_leaves_no_partial_file(folder):
    fill(folder)
    lab, mirrors = folder.site.lab, folder.site.lab.folder / "cache/nbcluster/mirrors"
    node = blind_node(lab, "bereft")
    kernel = lab.notebook(connect="lab")
    kernel.run(f"os.chdir({str(folder.path)!r})")
    kernel.start("%%remote --node bereft --files large*\n1")
    with halfway(node, mirrors, "*/incoming/*"):
        os.kill(kernel.pid, signal.SIGKILL)
    kernel.close()
    until(lambda: not list(mirrors.glob("*/incoming/*")))
    assert large_files(mirrors) <= {SIZE}
    assert (
        folder.remote("print(os.path.getsize('large one'))", "--files large*", "bereft").stdout == f"{SIZE}\n"
    )


def test_killing_the_node_while_it_receives_leaves_no_partial_file(folder):
    fill(folder)
    lab, mirrors = folder.site.lab, folder.site.lab.folder / "cache/nbcluster/mirrors"
    node = blind_node(lab, "killed")
    cell = folder.kernel.start("%%remote --node killed --files large*\n1")
    with halfway(psutil.Process(folder.kernel.pid), mirrors, "*/incoming/*"):
        node.kill()
    assert "lost with node killed" in folder.kernel.finish(cell).error
    assert large_files(mirrors) <= {SIZE}
    blind_node(lab, "killed")
    assert (
        folder.remote("print(os.path.getsize('large one'))", "--files large*", "killed").stdout == f"{SIZE}\n"
    )
    assert sorted(os.listdir(folder.path)) == ["large one"]


def test_killing_either_end_while_a_file_comes_back_leaves_the_old_one_and_loses_nothing(folder):
    site = folder.site
    folder.write({"large one": "old"})
    node = blind_node(site.lab, "sender")
    write = f"%%remote --node sender\nopen('large one', 'wb').truncate({SIZE})"

    def new_kernel():
        kernel = site.lab.notebook(connect="lab")
        kernel.run(f"os.chdir({str(folder.path)!r})")
        return kernel

    first = new_kernel()
    first.start(write)
    with halfway(node, folder.path, ".nbcluster-incoming-*/*"):
        os.kill(first.pid, signal.SIGKILL)
    first.close()
    assert (folder.path / "large one").read_text() == "old"

    second = new_kernel()
    left = {path.name for path in folder.path.glob(".nbcluster-incoming-*")}
    cell = second.start("%%remote --node sender\n1")
    with halfway(psutil.Process(second.pid), folder.path, f".nbcluster-incoming-{second.pid}-*/*"):
        node.kill()
    assert left and second.finish(cell).error
    until(lambda: os.listdir(folder.path) == ["large one"])
    assert (folder.path / "large one").read_text() == "old"

    blind_node(site.lab, "sender")
    second.run("%%remote --node sender\n1")
    assert large_files(folder.path) == {SIZE}
