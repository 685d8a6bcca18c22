import pickle
import sys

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
