"""`--packages`, and what a node with its own environment says about the notebook's."""

import sys
from types import SimpleNamespace

import pytest

from tests.support import package_index
from tests.support.lab import new_lab
from tests.support.package_index import make_wheel
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site():
    with new_lab() as lab:
        url, wheels, index = package_index.serve(lab)
        lab.env["UV_DEFAULT_INDEX"] = url
        for version in ("1.0", "2.0"):
            make_wheel(wheels, "boost", version, requires=["helper", "numpy"])
        make_wheel(wheels, "helper", "1.0")
        kernel = lab.notebook()
        kernel.run("nbc.init(cpus=1, local_nodes=3)\nversion = lambda: __import__('boost').__version__")
        yield SimpleNamespace(lab=lab, wheels=wheels, index=index, kernel=kernel)


def test_a_cell_a_task_and_an_actor_each_get_their_own_packages(site):
    kernel = site.kernel
    code = "import boost, helper, numpy\nprint(boost.__version__, numpy.__file__)\n!python -c 'import boost'"
    numpy = kernel.get("__import__('numpy').__file__")
    assert kernel.run(f'%%remote --packages "boost==1.0"\n{code}').stdout == f"1.0 {numpy}\n"
    assert kernel.get("nbc.remote(version, packages='boost>1').remote().result()") == "2.0"
    kernel.run(
        "actor = nbc.remote(type('A', (), {'v': staticmethod(version)}), packages=['boost<2']).remote()"
    )
    assert kernel.get("actor.v.remote().result()") == "1.0"
    assert "--packages" in kernel.attempt("%%remote\nimport boost").error
    assert kernel.attempt("import boost").error.startswith("ModuleNotFoundError")


def test_many_workers_ask_at_once_and_one_installs_while_why_says_so(site):
    make_wheel(site.wheels, "slow", "1.0")
    site.index.suspend()
    try:
        site.kernel.run(
            "where = nbc.remote(lambda: __import__('slow').__file__, packages='slow')\n"
            "refs = [where.remote() for _ in 'abc']"
        )
        site.kernel.wait("all('for slow to be installed' in nbc.why(ref) for ref in refs)")
        assert site.kernel.get("sum('by another worker' in nbc.why(ref) for ref in refs)") == 2
    finally:
        site.index.resume()
    assert site.kernel.get("len(set(nbc.get(refs)))") == 1


def test_a_failed_install_shows_uvs_reason(site):
    error = site.kernel.attempt("%%remote --packages boost==7\n1").error
    assert "boost==7 could not be installed" in error and "no version of boost==7" in " ".join(error.split())
    for bad in ("'boost 1.0'", "'--index-url=x'", "./here"):
        assert "a list of requirements" in site.kernel.attempt(f"%%remote --packages {bad}\n1").error


def test_a_node_with_its_own_environment_says_what_differs(site):
    lab, environment = site.lab, site.lab.folder / "notebooks-own"
    lab.here.run(sys.executable, "-m", "venv", "--without-pip", environment)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "rest.pth").write_text(f"import site; site.addsitedir({package_index.SITE_PACKAGES!r})")
    wheels = [make_wheel(site.wheels, "only-here", "1.5"), make_wheel(site.wheels, "xgboost", "1.0")]
    lab.here.run(
        sys.executable, "-m", "uv", "pip", "install", "--python", environment / "bin/python", *wheels
    )
    theirs = lab.folder / "theirs/site-packages"
    theirs.mkdir(parents=True)
    (theirs / "xgboost.py").write_text("__version__ = '2.0'")
    lab.head()
    lab.env["PYTHONPATH"] = str(theirs)
    lab.node("own")
    del lab.env["PYTHONPATH"]
    program = (
        "import nbcluster as nbc; nbc.connect('lab')\n"
        "for n in 'ab': nbc.remote(lambda: __import__('xgboost') and 1, env={'N': n}).remote().result()\n"
        "nbc.remote(lambda: __import__('only_here')).remote().result()"
    )
    process = lab.start(environment / "bin/python", "-c", program)
    until(lambda: process.poll() is not None, 90)
    assert process.printed().count("Node own has xgboost 2.0, and the notebook has 1.0") == 1
    assert "add `--packages only-here==1.5`" in process.printed()
