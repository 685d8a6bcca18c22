import pickle
import sys

import pytest

from nbcluster.values.runtime_env import Watcher


def test_an_edit_takes_effect_on_the_next_cell_task_and_workspace_cell(kernel):
    package = kernel.cwd / "project"
    package.mkdir()
    (package / "__init__.py").write_text("from project.core import Model, version\n")
    uses = ("%%remote\nproject.version()", "%%remote -w w\nproject.version()", "nbc.get(task.remote())")
    for number in (1, 2, 3):
        (package / "core.py").write_text(
            f"def version(): return {number}\nclass Model:\n    def n(self): return {number}\n"
        )
        if number == 1:
            kernel.run("import project\ntask = nbc.remote(lambda: project.version())")
            kernel.run(
                "%%remote -w w\nimport threading\nmodel = project.Model()\nmodel.lock = threading.Lock()"
            )
        assert [kernel.value(use) for use in (*uses, "%%remote -w w\nmodel.n()")] == [str(number)] * 4


def test_a_missing_package_names_the_node_and_its_interpreter(kernel):
    error = kernel.attempt("%%remote\nimport not_installed").error
    assert error.startswith("ModuleNotFoundError: No module named 'not_installed' (on node local")
    assert sys.executable in error


def test_the_working_directory_carries_over(kernel):
    (kernel.cwd / "data").mkdir()
    (kernel.cwd / "data" / "a.txt").write_text("text")
    kernel.run("%pushd data")
    assert kernel.value("%%remote\nopen('a.txt').read()") == "'text'"
    kernel.run("%popd")


def test_only_source_travels(tmp_path, monkeypatch):
    files = [
        "tools.py",
        "pkg/__init__.py",
        "pkg/data.csv",
        "env/pyvenv.cfg",
        "env/__init__.py",
        "data/big.py",
    ]
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"# the text of {name}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [""])
    sent = pickle.dumps(Watcher().look())
    assert [name for name in files if f"the text of {name}".encode() in sent] == files[:2]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("name", "file"), [("brief", "brief.py"), ("packed", "packed/__init__.py"), ("bare.part", "bare/part.py")]
)
def test_a_module_travels_from_a_folder_that_was_on_the_path_only_for_its_import(kernel, name, file):
    write(kernel.cwd, {f"lib-{name}/{file}": "def answer(): return 42"})
    kernel.run("import sys, time\ntime.sleep(0.1)")  # Until then, the folder is too new to be trusted.
    kernel.run("%%remote\npass")
    kernel.run(f"sys.path.insert(0, 'lib-{name}')\nimport {name}\ndel sys.path[0]")
    assert kernel.value(f"%%remote\n{name}.answer()") == "42"


def test_the_module_that_the_notebook_has_loaded_wins_over_a_namesake_on_the_path(kernel):
    write(kernel.cwd, {f"{each}/twin.py": f"def which(): return {each!r}" for each in ("one", "two")})
    kernel.run("import importlib, sys\nsys.path.insert(0, 'one')\nimport twin\nsys.path[0] = 'two'")
    assert kernel.value("%%remote\ntwin.which()") == "'one'"
    kernel.run("importlib.reload(twin)")
    assert kernel.value("%%remote\ntwin.which()") == "'two'"
    kernel.run("del sys.path[0]")


EDITABLE_FINDER = """
from importlib.util import spec_from_file_location
class Finder:
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, {path!r}) if name == "edited" else None
"""


def test_what_is_installed_outside_site_packages_does_not_travel(run_script, tmp_path):
    files = ("target/targeted.py", "target/targeted-1.dist-info/METADATA", "src/edited.py", "lib/own.py")
    write(tmp_path, dict.fromkeys(files, ""))
    write(tmp_path, {"editable_finder.py": EDITABLE_FINDER.format(path=str(tmp_path / "src/edited.py"))})
    printed = run_script("""
        import sys, editable_finder
        from nbcluster.values.runtime_env import Watcher

        sys.meta_path.append(editable_finder.Finder)
        sys.path += ["target", "lib"]
        import targeted, edited, own
        sys.path.remove("lib")
        print(*{"targeted", "edited", "own"} & Watcher().look().keys())
    """)
    assert printed == "own\n"
