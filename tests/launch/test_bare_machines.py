"""From a laptop to machines that have only a Python and a package index: over SSH, and over Slurm."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import joblib
import psutil
import pytest

import nbcluster
from tests.support import macos, package_index
from tests.support.gates import Gate
from tests.support.hosts import end
from tests.support.lab import new_lab
from tests.support.needs import need
from tests.support.package_index import make_wheel
from tests.support.slurm import Slurm
from tests.support.sshd import as_a_stranger, serve_ssh
from tests.support.waiting import named, until

pytestmark = pytest.mark.slow
OURS = [Path(sys.prefix), Path(nbcluster.__file__).parent]
NOTEBOOK = [
    "import pandas as pd\nimport features\ntable = features.add(pd.read_csv('data/train.csv'))",
    "from sklearn.linear_model import LinearRegression\n"
    "model = LinearRegression().fit(table[['x', 'x2']], table.y)",
    "import joblib\njoblib.dump(model, 'model.joblib')",
    "import matplotlib.pyplot as plt\nplt.plot(table.x, table.y)\nplt.savefig('a figure.png')",
]


def _over_ssh(lab):
    need("/usr/bin/python{}.{}".format(*sys.version_info))
    laptop, server = map(lab.network.host, ("laptop", "gpu-a"))
    url, wheels, index = package_index.serve(lab, server)
    (server.folder / ".pip").mkdir()
    (server.folder / ".pip/pip.conf").write_text(f"[global]\nindex-url = {url}\n")
    config = serve_ssh(lab, [server], as_a_stranger(lab, server, OURS))
    add = f"%cluster add ssh --hosts stranger@gpu-a --ssh-args '-F {config}'"
    env = macos.environment()
    return SimpleNamespace(here=laptop, there=server, add=add, env=env, wheels=wheels, index=index)


def _over_slurm(lab):
    slurm = Slurm(lab, hidden=[lab.here.folder, *OURS])
    url, wheels, index = package_index.serve(lab, slurm.login)
    env = {"UV_DEFAULT_INDEX": url, "SRUN_CPUS_PER_TASK": "64", "SRUN_EXPORT_ENV": "NONE"}
    add = "%cluster add slurm"
    return SimpleNamespace(here=slurm.login, there=slurm.login, add=add, env=env, wheels=wheels, index=index)


@pytest.fixture(scope="module", params=["ssh", "slurm"])
def site(request):
    with new_lab() as lab:
        site = {"ssh": _over_ssh, "slurm": _over_slurm}[request.param](lab)
        site.lab, site.folder, site.kind = lab, site.here.folder, request.param

        def notebook(flags=None):
            kernel = lab.notebook(site.here, site.env)
            kernel.run("%cluster start --local-nodes 0")
            kernel.added = None if flags is None else kernel.run(f"{site.add} {flags}\nnbc.wait_for_nodes(1)")
            return kernel

        site.notebook = notebook
        site.nodes = lambda: site.there.cluster_processes(" --settings ")
        yield site


@pytest.fixture
def gate(site, request):
    gate = Gate(site.lab.temporary, request.node.originalname)
    yield gate
    gate.open()


def kill(kernel):
    os.kill(kernel.pid, signal.SIGKILL)
    kernel.close()


@pytest.mark.parametrize("site", ["ssh"], indirect=True)
def test_a_notebook_runs_unchanged_and_its_files_are_beside_it(site):
    (site.folder / "data").mkdir()
    (site.folder / "data/train.csv").write_text("x,y\n" + "".join(f"{x},{x * x + 1}\n" for x in range(9)))
    (site.folder / "features.py").write_text("def add(table):\n    return table.assign(x2=table.x**2)")
    kernel = site.notebook("")
    assert any("nbcluster is " in line for line in kernel.added.status_lines)
    cells = [kernel.run(f"%%remote\n{code}", timeout=150) for code in NOTEBOOK]
    assert [cell.stderr for cell in cells] == [""] * 4
    assert (site.folder / "a figure.png").read_bytes().startswith(b"\x89PNG")
    assert kernel.get("import joblib\nround(joblib.load('model.joblib').intercept_, 6)") == 1
    versions = "import sklearn, sys; print(sklearn.__version__, pd.__version__, sys.version_info[:2])"
    assert kernel.run(f"%%remote\n{versions}").stdout == kernel.run(versions).stdout
    assert kernel.run(f"%%remote\nprint(os.path.exists({sys.executable!r}))").stdout == "False\n"
    kill(kernel)
    until(lambda: not site.nodes())


@pytest.mark.parametrize("site", ["slurm"], indirect=True)
def test_a_job_gets_the_notebooks_modules_packages_and_files_and_ends_with_it(site):
    (site.folder / "input.txt").write_text("21")
    (site.folder / "features.py").write_text("def double(text):\n    return 2 * int(text)")
    kernel = site.notebook("")
    assert any("nbcluster is " in line for line in kernel.added.status_lines)
    cell = kernel.run(f"""%%remote
import features, joblib
joblib.dump(features.double(open('input.txt').read()), 'output.joblib')
print(joblib.__version__, os.path.exists({sys.executable!r}))""")
    assert (cell.stdout, cell.stderr) == (f"{joblib.__version__} False\n", "")
    assert joblib.load(site.folder / "output.joblib") == 42
    kill(kernel)
    until(lambda: not site.nodes())


@pytest.mark.parametrize("site", ["ssh"], indirect=True)
def test_the_second_time_all_is_there_and_later_installs_follow(site):
    extra = site.folder / "site-packages"
    extra.mkdir()
    (site.folder / ".gitignore").write_text("site-packages")
    site.env["PYTHONPATH"] += f"{os.pathsep}{extra}"
    first = site.notebook("")
    first.run("%%remote\nimport joblib")
    first.run("%cluster stop")
    requests, kernel = site.index.printed(), site.notebook("")
    kernel.run("%%remote\nimport joblib")
    assert site.index.printed() == requests
    for version in ("1.0", "2.0", "3.0"):
        make_wheel(site.wheels, "late", version)
    install = f"!{sys.executable} -m uv -q pip install --target {extra} --no-index -f {site.wheels}"
    for version in ("1.0", "2.0"):
        kernel.run(f"{install} late=={version}")
        assert kernel.run("%%remote\nprint(__import__('late').__version__)").stdout == f"{version}\n"
    make_wheel(site.wheels, "scripted", "1.0")
    kernel.run(f"{install} scripted")
    (site.folder / "train.py").write_text("import settings")
    (site.folder / "settings.py").write_text("import scripted; print(scripted.__version__)")
    assert kernel.run("%%remote\n!python train.py").stdout.strip() == "1.0"
    assert "use %pip install" in kernel.attempt("%%remote\nimport nowhere").error
    kernel.run("%cluster stop")
    until(lambda: not site.nodes())


def test_a_new_kernel_collects_what_a_detached_cell_made(site, gate):
    first = site.notebook("")
    for name, text in {"ignored/x": "", ".gitignore": "ignored"}.items():
        (site.folder / name).parent.mkdir(exist_ok=True)
        (site.folder / name).write_text(text)
    cell = first.start(
        "%%remote -w night --detached\n"
        f"print('evening', flush=True)\n{gate.as_code}\n"
        "print('night'); loss = 0.25; weights = bytes(70_000_000); open('best.pt', 'w').write('best')\n"
        "os.listdir('derongi'[::-1]);"
    )
    first.until(lambda: cell.stdout)
    until(lambda: list((site.lab.folder / "state").glob("nbcluster/left-running/*.json")))
    first.manager.shutdown_kernel()  # As Jupyter does it: an interrupt, and then a request.

    second = site.notebook()
    assert "night" in second.run("%cluster status").stdout and "24 h" in second.value("%cluster workspaces")
    assert "attach night" in second.attempt("%%remote -w night --detached\n1").error
    waiting = second.start("%cluster attach night")
    second.until(lambda: "evening" in waiting.stdout)
    second.interrupt()
    assert second.finish(waiting).error.startswith("KeyboardInterrupt")
    kill(second)
    until(lambda: not site.here.cluster_processes("launch.pool_process"))
    gate.open()

    third = site.notebook()
    assert "ones are: night" in third.attempt("%cluster attach nihgt").error
    attached = third.run("%cluster attach night")
    assert attached.stdout.startswith("evening\nnight\n") and "left out of `ignored`" in attached.stderr
    assert third.get("[loss, len(weights), open('best.pt').read()]") == [0.25, 70_000_000, "best"]
    assert (
        third.run("%%remote -w night\nprint(nbc.remote(abs, cpus=0).remote(-loss).result())").stdout
        == "0.25\n"
    )
    third.run("%cluster close night")
    assert "Detached" not in third.run("%cluster status").stdout
    third.run("%cluster stop")
    until(lambda: not site.nodes(), 60)


def test_a_detached_machine_is_given_back_when_it_has_been_idle(site, gate):
    first = site.notebook("--detached-idle 1s")
    first.run(f"%%remote -w brief --detached -b\n{gate.as_code}\nopen('brief.txt', 'w').write('kept')")
    gate.reached()
    first.wait("'brief' in str(__import__('nbcluster.launch.left_running', fromlist='x').listing())")
    assert "Detached on" in first.run("%cluster stop").stdout
    gate.open()
    until(lambda: not site.nodes(), 60)
    assert "has ended: it was idle for 1 s" in first.attempt("%cluster attach brief").error
    assert "Detached" not in first.run("%cluster stop").stdout
    assert site.kind == "slurm" or (site.folder / "brief.txt").read_text() == "kept"
    until(lambda: not site.nodes(), 60)


@pytest.mark.parametrize("site", ["ssh"], indirect=True)
def test_a_detached_cell_outlives_its_laptops_connection(site, gate):
    kernel = site.notebook("")
    cell = kernel.start(f"%%remote -w nap --detached\n{gate.as_code}\nanswer = 42")
    gate.reached()
    until(lambda: list((site.lab.folder / "state").glob("nbcluster/left-running/*.json")))
    end(named("ssh", psutil.Process(kernel.pid).children(recursive=True)))
    assert "`%cluster attach nap` finds it" in kernel.finish(cell).error
    gate.open()
    kernel.run("%cluster attach nap")
    stopped = kernel.start("%%remote -w nap\nprint('started', flush=True); time.sleep(600)")
    kernel.until(lambda: stopped.stdout)
    kernel.interrupt()
    assert kernel.finish(stopped).error.startswith("KeyboardInterrupt")
    assert kernel.get("[answer, len([node for node in nbc.nodes() if node.alive])]") == [42, 1]
    kernel.run("%cluster remove ssh --force")
    until(lambda: not site.nodes(), 60)
    assert "Detached" not in kernel.run("%cluster stop").stdout
