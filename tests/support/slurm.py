"""A login node of a real Slurm whose nodes each have two stand-in GPUs."""

from pathlib import Path

from tests.support.hosts import BIN, Host, hold, need_namespaces
from tests.support.waiting import until


class Slurm:
    def __init__(self, lab, hidden=()):
        """Jobs see none of the `hidden` folders."""
        need_namespaces("slurmctld", "slurmd", "sbatch", "munged", "cc")
        self.lab = lab
        source = Path(__file__).with_name("nvml_standin.c")
        lab.here.run("cc", "-shared", "-fPIC", "-o", lab.folder / "libnvidia-ml.so.1", source)
        self.driver = f"export LD_LIBRARY_PATH={lab.folder} STANDIN_GPUS=2"
        shell = hold(
            lab.stack,
            "env",
            f"HIDDEN_FROM_JOBS={' '.join(map(str, hidden))}",
            BIN / "loopback-only",
            BIN / "two-node-slurm",
        )
        env = {name: shell.environ()[name] for name in ("SLURM_CONF", "HOME")}
        prefix = ["nsenter", "--net", f"--target={shell.pid}"]
        self.login = Host(lab.here.folder, "login", prefix=prefix, env=env, holder=shell.pid)

    def notebook(self, env=None):
        kernel = self.lab.notebook(self.login, env)
        kernel.run(f"DRIVER = {self.driver!r}")
        return kernel

    def jobs(self, columns="%T"):
        return self.login.run("squeue", "-h", "-o", columns).splitlines()

    def wait_until_clean(self):
        until(lambda: not self.jobs() and not self.login.cluster_processes(), 60)
        assert list((self.lab.folder / "state").glob("nbcluster/slurm-*")) == []
