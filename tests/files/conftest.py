import itertools
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.hosts import Host
from tests.support.lab import new_lab
from tests.support.needs import need

_numbers = itertools.count()


def blind_node(lab, name, *flags):
    """It has a folder of the notebook's name, but that is another."""
    hide = 'mount -t tmpfs work "$0" && mkdir "$0/decoy" && cd / && exec "$@"'
    host = Host(lab.folder, prefix=["unshare", "-rm", "sh", "-c", hide, str(lab.here.folder)])
    return lab.node(name, "--cpus", "2", *flags, on=host)


@pytest.fixture(scope="module")
def _site():
    need("unshare", "mount")
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        need("user namespaces")
    with new_lab() as lab:
        lab.head()
        nodes = {name: blind_node(lab, name) for name in "ab"}
        config = lab.folder / "config.py"
        config.write_text("c.NBCluster.files_limit = '20MB'\nc.NBCluster.fetch_limit = '5MB'")
        env = {"NBCLUSTER_CONFIG": str(config)}
        yield SimpleNamespace(lab=lab, nodes=nodes, env=env, kernel=lab.notebook(env=env, connect="lab"))


class Folder:
    def __init__(self, site, name=None):
        self.site, self.kernel = site, site.kernel
        self.path = site.lab.here.folder / (name or f"project{next(_numbers)}") / "notebooks"
        self.path.mkdir(parents=True, exist_ok=True)
        self.kernel.run(f"os.chdir({str(self.path)!r})\nfrom pathlib import Path")

    def write(self, files):
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def files(self):
        found = (path for path in self.path.rglob("*") if path.is_file())
        return {str(path.relative_to(self.path)): path.read_text()[:100] for path in found}

    def remote(self, code, flags="", node="a"):
        return self.kernel.run(f"%%remote --node {node} {flags}\n{code}")

    def failing(self, code, flags="", node="a"):
        return self.kernel.attempt(f"%%remote --node {node} {flags}\n{code}")

    def mirrored(self, flags="", node="a"):
        """As another program sees it, so that looking fetches nothing."""
        code = "import subprocess\nprint(subprocess.getoutput('find -type f -printf %P@'))"
        return sorted(filter(None, self.remote(code, flags, node).stdout.strip().split("@")))


@pytest.fixture
def folder(_site):
    """The notebook's folder, which is empty. Nodes `a` and `b` cannot see it."""
    return Folder(_site)
