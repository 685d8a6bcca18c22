"""What comes back from a mirror, and what must not."""

import os
import shutil

import pytest

from tests.files.conftest import blind_node
from tests.support.waiting import until


def test_what_a_cell_creates_changes_and_removes_comes_back(folder):
    folder.write(dict.fromkeys(["changed", "removed", "old/x", "swap", "renamed", "log"], "1"))
    (folder.path / "changed").chmod(0o640)
    cell = folder.remote(
        "import shutil\n"
        "for name in ('changed', 'a b', '-x', 'é'): Path(name).write_text('2')\n"
        "os.remove('removed'); shutil.rmtree('old'); os.rename('renamed', 'now'); os.makedirs('new/empty')\n"
        "os.remove('swap'); os.mkdir('swap')\n"
        "os.system('echo -n 2 > swap/x; chmod +x swap/x; echo -n 2 >> log')"
    )
    new = dict.fromkeys(["changed", "a b", "-x", "é", "swap/x"], "2")
    assert (folder.files(), cell.stderr) == (new | {"now": "1", "log": "12"}, "")
    assert (folder.path / "new/empty").is_dir() and not (folder.path / "old").exists()
    assert (folder.path / "changed").stat().st_mode & 0o777 == 0o640
    assert os.access(folder.path / "swap/x", os.X_OK)


def test_files_come_back_after_an_error_a_crash_and_an_interrupt(folder, gate):
    assert folder.failing("Path('error').touch(); 1 / 0").error
    assert "lost its worker" in folder.failing("Path('crash').touch(); os._exit(1)").error
    assert sorted(folder.files()) == ["crash", "error"]
    cell = folder.kernel.start(f"%%remote\nPath('interrupt').touch()\n{gate.as_code}")
    gate.reached()
    folder.kernel.interrupt()
    assert folder.kernel.finish(cell).error.startswith("KeyboardInterrupt")
    assert "interrupt" in folder.files()


def test_a_tasks_files_reach_the_notebook_and_the_task_that_waited_for_it(folder):
    folder.kernel.run(
        "first = nbc.remote(lambda: time.sleep(0.3) or Path('x').write_text('made'), node='a').remote()\n"
        "nbc.remote(abs, node='b').remote(1)\n"
        "second = nbc.remote(lambda _: open('x').read(), node='b').remote(first)"
    )
    assert folder.kernel.get("[second.result(), open('x').read()]") == ["made", "made"]


def test_what_is_written_through_a_memory_map_comes_back(folder):
    folder.write({"m": "00"})
    folder.remote("import mmap; file = open('m', 'r+b'); m = mmap.mmap(file.fileno(), 0)", "-w maps")
    folder.kernel.run("%%remote -w maps\nm[:] = b'11'; m.flush()")
    assert folder.files() == {"m": "11"}
    folder.kernel.run("%cluster close maps --discard")


@pytest.mark.slow
def test_during_a_long_cell_checkpoints_and_logs_arrive_but_no_half_of_a_file(folder, gate):
    folder.write({"best.pt": "whole"})
    code = "log = open('log', 'w', 1); log.write('a\\n'); half = open('best.pt', 'w')\n"
    code += "Path('done.pt').write_text('1')"
    cell = folder.kernel.start(
        f"%%remote\n{code}\n{gate.as_code}\nhalf.write('new'); half.close(); log.close()"
    )
    until((folder.path / "done.pt").exists)
    assert (folder.path / "best.pt").read_text() == "whole"
    until((folder.path / "log").exists)
    gate.open()
    folder.kernel.finish(cell)
    assert folder.files() == {"best.pt": "new", "done.pt": "1", "log": "a\n"}


def test_a_file_that_also_changed_here_is_never_overwritten_or_removed(folder, gate):
    folder.write({"both.txt": "0", "removed": "0", "same": "0"})
    writes = "for name in ('both.txt', 'new', 'same'): Path(name).write_text('there')\nos.remove('removed')"
    cell = folder.kernel.start(f"%%remote --node a\n{gate.as_code}\n{writes}")
    gate.reached()
    folder.write({"both.txt": "here", "removed": "here", "new": "here", "same": "there"})
    gate.open()
    said = folder.kernel.finish(cell).stderr
    theirs = dict.fromkeys(["both.from-a.txt", "new.from-a", "same"], "there")
    assert folder.files() == dict.fromkeys(["both.txt", "removed", "new"], "here") | theirs
    assert all(f"`{name}`" in said for name in ("both.from-a.txt", "new.from-a", "removed"))
    assert folder.remote("print(open('both.txt').read(), open('removed').read())").stdout == "here here\n"


def test_what_the_notebook_writes_to_a_file_that_it_has_open_is_not_lost(folder):
    kernel = folder.kernel
    kernel.run(
        "import sqlite3\nlog, db = open('log', 'a', 1), sqlite3.connect('w.db', isolation_level=None)\n"
        "log.write('1\\n')\n"
        "db.executescript('pragma journal_mode=wal; create table t(a); insert into t values (1)')"
    )
    said = folder.remote(
        "print(2, file=open('log', 'a'), flush=True)\n"
        "other = sqlite3.connect('w.db'); other.execute('select * from t').fetchall()\n"
        "other.close(); del other"
    ).stderr
    kernel.run(
        "log.write('3\\n'); log.close(); db.execute('insert into t values (2)'); db.close(); del log, db"
    )
    assert kernel.get("sqlite3.connect('w.db').execute('select * from t').fetchall()") == [[1], [2]]
    assert (folder.path / "log").read_text() == "1\n2\n3\n" and "is open in the notebook" in said


def test_a_file_that_was_not_sent_is_not_replaced(folder):
    folder.write({"log": "old"})
    assert "`log.from-a`" in folder.remote("print('new', file=open('log', 'a'))", "--no-files").stderr
    assert folder.files() == {"log": "old", "log.from-a": "new\n"}


def test_copies_do_not_overwrite_each_other_silently(folder):
    cell = folder.kernel.run(
        "%%remote --each node\nPath('who').write_text(nbc.context().node); Path('all').touch()"
    )
    files = folder.files()
    assert sorted(text for name, text in files.items() if name.startswith("who")) == ["a", "b"]
    assert len(files) == 3 and "Several copies of this cell wrote `who`" in cell.stderr
    cell = folder.remote("Path('rank').write_text(os.environ['RANK'])", "--ranks 2")
    assert "`rank` was written by each of rank 0 and rank 1" in cell.stderr


def test_a_large_file_stays_until_it_is_fetched(folder):
    folder.write({"model.pt": "old"})
    said = folder.remote("Path('model.pt').write_text('x' * 6_000_000); Path('small').touch()").stderr
    assert "`model.pt` (6 MB) stayed on a" in said and folder.files() == {"model.pt": "old", "small": ""}
    assert folder.remote("print(os.path.getsize('model.pt'))").stdout == "6000000\n"
    for cell in (folder.kernel.attempt("open('model.pt')"), folder.failing("open('model.pt')", node="b")):
        assert "`%cluster fetch model.pt`" in cell.error
    assert "no node has such a file" in folder.kernel.attempt("%cluster fetch other.pt").error
    folder.kernel.run("%cluster fetch model.pt")
    assert folder.kernel.get("len(open('model.pt').read())") == 6_000_000
    assert folder.remote("print(os.path.getsize('model.pt'))", node="b").stdout == "6000000\n"


def test_a_file_that_cannot_be_written_here_is_not_lost(folder, gate):
    cell = folder.kernel.start(
        f"%%remote --node a\n{gate.as_code}\nos.mkdir('out'); Path('out/x').write_text('1')"
    )
    gate.reached()
    folder.write({"out": "in the way"})
    gate.open()
    assert "could not be brought from a" in folder.kernel.finish(cell).stderr
    assert "`out/x` could not be fetched" in folder.kernel.attempt("%cluster stop").error
    (folder.path / "out").unlink()
    folder.kernel.run("%cluster fetch")
    assert folder.files() == {"out/x": "1"}


@pytest.mark.parametrize("ending", ["%cluster stop\n%cluster connect lab", "%cluster remove leaving"])
def test_large_files_are_fetched_before_their_node_goes(folder, ending):
    node = blind_node(folder.site.lab, "leaving")
    folder.remote("Path('model.pt').write_text('x' * 6_000_000)", node="leaving")
    assert folder.files() == {}
    folder.kernel.run(ending)
    assert (folder.path / "model.pt").stat().st_size == 6_000_000
    node.terminate()
    node.wait()


def test_a_node_writes_nothing_outside_the_folder_and_nothing_hidden(folder):
    outside = folder.path.parent / "outside"
    folder.write({"../outside/kept": "mine", ".git/config": "mine"})
    (folder.path / "door").symlink_to(outside)
    (folder.path / "hooks").symlink_to(".git")
    said = folder.remote(
        "for name in ('../up', 'door/x', 'door/kept', 'hooks/config'): Path(name).write_text('theirs')\n"
        "os.remove('../outside/kept'); Path('crhsab.'[::-1]).touch(); Path('.named').touch()\n"
        "os.symlink('/etc/hostname', 'stolen')"
    ).stderr
    assert sorted(path.name for path in folder.path.parent.rglob("*") if folder.path not in path.parents) == [
        "kept", "notebooks", "outside",
    ]  # fmt: skip
    aside = {f"from-a/{name}": "theirs" for name in ("up", "door/x", "door/kept", "hooks/config")}
    assert folder.files() == aside | {".git/config": "mine", ".named": ""}
    assert (outside / "kept").read_text() == "mine"
    assert "`.bashrc` stayed on a" in said and "symbolic link `stolen`" in said
    folder.kernel.run("%cluster fetch .bashrc")
    assert ".bashrc" in folder.files()


@pytest.mark.parametrize("what", ["a file", "the cache"])
def test_clearing_a_nodes_cache_removes_nothing_here(folder, what):
    folder.write({"data/x": "1"})
    mirror = folder.remote("print(os.getcwd())").stdout.strip()
    shutil.rmtree(f"{mirror}/data" if what == "a file" else mirror.partition("/tree/")[0])
    assert folder.remote("print(open('data/x').read())").stdout == "1\n"
    assert folder.files() == {"data/x": "1"}
