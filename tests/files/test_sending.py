"""What a node that cannot see the notebook's folder gets of it."""

import os
from pathlib import Path

import pytest

from tests.files.conftest import Folder, blind_node
from tests.support.hosts import Host
from tests.support.waiting import until

AWKWARD = ["a b.csv", "données/日本語.txt", "-rf", "it's [1].txt", "empty"]


def test_relative_paths_work_in_cells_tasks_and_actors(folder):
    folder.write({name: name.replace("empty", "") for name in AWKWARD} | {"run.sh": "#!/bin/sh\necho ran"})
    (folder.path / "run.sh").chmod(0o755)
    folder.remote(f"texts = [open(name).read() for name in {AWKWARD}]\nsaid = os.popen('./run.sh').read()")
    assert folder.kernel.get("[texts, said]") == [[*AWKWARD[:-1], ""], "ran\n"]
    folder.kernel.run(
        "read = nbc.remote(lambda: open('n').read())\n"
        "reader = nbc.remote(type('Reader', (), {'read': lambda self: open('n').read()})).remote()\n"
        "outer = nbc.remote(lambda: read.remote().result())\n"
        "def after_writing(n, call): Path('n').write_text(str(n)); return call.remote().result()"
    )
    for call in ("read", "reader.read", "outer"):
        assert folder.kernel.get(f"''.join(after_writing(n, {call}) for n in range(10))") == "0123456789"
    folder.kernel.run("del reader")


def test_a_folder_of_the_same_name_is_not_taken_for_the_notebooks(_site):
    folder = Folder(_site, "decoy")
    _site.kernel.run("os.chdir('..')")
    (folder.path.parent / "mine").write_text("x")
    assert folder.mirrored() == ["mine"]
    assert sorted(os.listdir(folder.path.parent)) == ["mine", "notebooks"]


def test_a_node_that_sees_the_folder_gets_no_copy(folder):
    lab = folder.site.lab
    # With process ids of its own it counts as another machine, so it must test the folder.
    prefix = ["unshare", "-r", "--pid", "--fork", "--mount-proc", "--kill-child"]
    node = lab.node("seeing", on=Host(lab.folder, prefix=prefix))
    assert folder.remote("print(os.getcwd())", node="seeing").stdout == f"{folder.path}\n"
    assert os.listdir(folder.path) == []
    folder.kernel.run("nbc.remove_nodes('seeing')")
    node.wait()


def test_only_what_changed_is_sent(folder):
    def read_by_kernel():
        lines = Path(f"/proc/{folder.kernel.pid}/io").read_text().split()
        return int(lines[1])

    big = os.urandom(8_000_000)
    folder.write({"big.bin": big, "small": "1", "gone/old": "x"})
    inode = "print(os.stat({!r}).st_ino)".format
    first = folder.remote(inode("big.bin")).stdout
    folder.write({"big.bin": big, "small": "2"})
    (folder.path / "gone/old").unlink()
    (folder.path / "gone").rmdir()
    assert folder.remote(inode("big.bin")).stdout == first
    assert (
        folder.remote("print(open('small').read(), sorted(os.listdir()))").stdout
        == "2 ['big.bin', 'small']\n"
    )
    (folder.path / "big.bin").rename(folder.path / "moved.bin")
    before = read_by_kernel()
    folder.remote("data = open('moved.bin', 'rb').read()[-8:].hex()")
    assert folder.kernel.get("data") == big[-8:].hex()
    assert read_by_kernel() - before < 12_000_000  # Once for its digest, and not again to send it.


def test_ignored_hidden_and_secret_files_are_left_out(folder):
    folder.write(
        {
            ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/data/\r\n[\r\n",
            "sub/.gitignore": "*.tmp\n!b.log",
            "../.git/HEAD": "",
            "../.gitignore": "notebooks/*.ckpt",
            "z.ckpt": "",
            "z.ipynb": "",
            **dict.fromkeys(
                ["a.log", "keep.log", "data/x", "sub/a.tmp", "sub/b.log", "sub/data/y", "a.tmp"], ""
            ),
            **dict.fromkeys([".secret", ".cache/x", "id_rsa", "tls.pem", "env/pyvenv.cfg", "env/bin/x"], ""),
        }
    )
    assert folder.mirrored() == ["a.tmp", "keep.log", "sub/b.log", "sub/data/y"]
    walked = "print(sorted(name for _, _, names in os.walk('.') for name in names))"
    seen = ["a.log", "a.tmp", "a.tmp", "b.log", "keep.log", "x", "y", "z.ckpt", "z.ipynb"]
    assert folder.remote(walked).stdout == f"{seen}\n"


@pytest.mark.parametrize(
    "code",
    [
        "print(open('data/x.csv').read())",
        "print(open('da' + ''.join('ta') + '/x' + ''.join('.csv')).read())",
        "print(os.popen('cat data/x.csv').read())",
        "print(os.popen(f'cat {settings[0]}/x.csv').read())",
        "import glob; print(open(glob.glob('*/*.csv')[0]).read())",
        "print(os.path.exists(''.join(reversed('vsc.x/atad'))) and 'wanted')",
        "import beside; print(beside.load())",
        "print(open('../common/x.csv').read())",
        "print(open('.env').read())",
        "import sys; print(os.popen(f'{sys.executable} main.py').read())",
        "print(open('linked/x.csv').read())",
    ],
)
def test_what_the_work_names_or_opens_is_sent(folder, code):
    folder.write(dict.fromkeys(["data/x.csv", "../common/x.csv", ".env"], "wanted") | {".gitignore": "data"})
    source = "import pathlib\nload = (pathlib.Path(__file__).parent / 'data' / 'x.csv').read_text"
    folder.write({"beside.py": source, "main.py": "print(open('data/x.csv').read(), end='')"})
    (folder.path / "linked").symlink_to("../common")
    folder.kernel.run("settings = [Path('data')]")
    assert folder.remote(code).stdout == "wanted\n"


def test_a_node_cannot_read_a_secret_that_the_user_did_not_name(folder):
    folder.write({".token": "secret", "id_ed25519": "secret", "../private/x": "secret"})
    for backwards, why in (("nekot.", "hidden"), ("91552de_di", "like a key"), ("x/etavirp/..", "outside")):
        error = folder.failing(f"open({backwards!r}[::-1])").error
        assert error.startswith("FileNotFoundError") and why in error


def test_files_chooses_exactly(folder):
    folder.write(dict.fromkeys(["a.csv", "b c.csv", "d.txt", "data/e", ".hidden", "out/old"], "1"))
    folder.write({".gitignore": "data"})
    assert folder.mirrored("--no-files") == []
    assert folder.mirrored("--files *.csv") == ["a.csv", "b c.csv"]
    assert folder.mirrored("--files data .hidden 'b c.csv'", "b") == [".hidden", "b c.csv", "data/e"]
    error = folder.failing("open('d.txt')", "--files a.csv").error
    assert "was not sent to a, as it was not chosen. Send it with `--files d.txt`" in error
    assert "matches no file" in folder.remote("1", "--files nothing*").stderr
    folder.write({"a.csv": "2"})
    assert "--files a.csv" in folder.failing("open('a.csv')", "--no-files").error  # Never the old one.
    folder.remote("open('out/new', 'w').close()", "--no-files")
    assert (folder.path / "out/new").exists()
    task = "nbc.remote(lambda: open('d.txt').read(), node='b', files={}).remote().result()".format
    assert "files=" in folder.kernel.attempt(task("False")).error
    assert folder.kernel.get(task("Path('d.txt')")) == "1"


def test_past_the_limit_it_says_what_is_large(folder):
    folder.write(
        {"small": "", "huge.bin": bytes(21_000_000)} | {f"many/{n}": bytes(8_000_000) for n in range(3)}
    )
    said = folder.remote("1").stderr
    assert "`many` (24 MB) and `huge.bin` (21 MB)" in said and "--files" in said
    assert folder.mirrored() == ["small"]
    for _ in range(2):
        assert "`many` cannot be listed" in folder.failing("import glob; glob.glob('many/*')").error
        assert "`many` (24 MB)" in folder.remote("!ls many").stderr
    assert "as it is 21 MB. Send it with `--files huge.bin`" in folder.failing("open('huge.bin')").error
    assert folder.remote("print(os.path.getsize('huge.bin'))", "--files huge.bin").stdout == "21000000\n"


def test_the_working_directory_follows_and_comes_back(folder):
    folder.write({"sub/x": "inner", "top": "outer"})
    folder.remote("os.chdir('sub')")
    assert folder.kernel.get("os.getcwd()") == str(folder.path / "sub")
    folder.remote("Path('../both').write_text(open('x').read() + open('../top').read())", node="b")
    assert folder.files()["both"] == "innerouter"
    assert "absolute paths" in folder.remote(f"list(Path({str(folder.path)!r}).glob('*'))").stderr
    folder.write({"sub/x": "newer"})
    assert folder.remote("print(open('x').read())", "--files x").stdout == "newer\n"
    assert "Use the path `../top`" in folder.failing(f"open({str(folder.path / 'top')!r})").error


def test_magics_work_after_a_run(folder):
    folder.write({"script.py": "z = 5"})
    folder.remote("%run script.py")
    assert folder.remote("!echo $z").stdout.strip() == "5"


def test_mirrors_are_private(folder):
    folder.remote("1")
    assert (folder.site.lab.folder / "cache/nbcluster").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_a_detached_actor_restarts_on_a_node_that_never_met_its_notebook(folder):
    lab = folder.site.lab
    first, maker = blind_node(lab, "first", "--label", "for=w"), lab.notebook(connect="lab")
    maker.run(
        "Where = nbc.remote(type('Where', (), {'node': lambda self: nbc.context().node}))\n"
        "Where.options(name='w', detached=True, restarts=1, labels={'for': 'w'}).remote()\n"
        "nbc.get_actor('w').node.remote().result()\n"
        "nbc.shutdown()"
    )
    second = blind_node(lab, "second", "--label", "for=w")
    first.terminate()
    first.wait()
    assert folder.kernel.get("nbc.get_actor('w').node.remote().result()") == "second"
    folder.kernel.run("nbc.remove_nodes('second', force=True)")
    second.wait()


def test_a_node_asks_for_a_listing_only_if_the_folder_has_changed(folder):
    folder.write({"a.txt": "1", "sub/b.txt": "1"})
    folder.kernel.run(
        "peers, asked = nbc.api.session.client().peers, []\n"
        "peers._serve = lambda *it, serve=peers._serve: asked.append(type(it[1]).__name__) or serve(*it)"
    )

    def read_and_whether_it_asked():
        text = folder.remote("print(*(it.read_text() for it in sorted(Path().glob('**/*.tx?'))))").stdout
        return text.strip(), folder.kernel.get("names, asked[:] = asked[:], []\n'ListFolder' in names")

    try:
        until(lambda: read_and_whether_it_asked() == ("1 1", False))
        folder.write({"sub/b.txt": "2"})
        assert read_and_whether_it_asked() == ("1 2", True)
        until(lambda: read_and_whether_it_asked() == ("1 2", False))
        folder.write({"new/deep/c.txt": "3"})
        assert read_and_whether_it_asked() == ("1 3 2", True)
    finally:
        folder.kernel.run("del peers._serve, peers, asked")


def test_a_cell_that_has_queued_sees_what_changed_meanwhile(folder):
    folder.write({"a.txt": "1"})
    for _ in range(2):
        folder.remote("pass")
    folder.kernel.run("group = nbc.placement_group([{'cpus': 2}] * 2); group.wait()")
    cell = folder.kernel.run("%%remote --node a -b\ntext = open('a.txt').read()")
    folder.kernel.wait("any(task.state == 'waiting' for task in nbc.tasks())")
    folder.kernel.until(lambda: any("waits for" in line for line in cell.status_lines))
    folder.write({"a.txt": "2"})
    folder.kernel.run("group.remove()")
    assert folder.kernel.get("text") == "2"
