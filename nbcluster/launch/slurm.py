"""Nodes in Slurm jobs. The keys reach them in a private file, so the file system must be shared."""

import contextlib
import math
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from nbcluster.errors import ClusterError
from nbcluster.launch import environment
from nbcluster.launch.engine import SCRIPT_OPTIONS, Engine, Order, Report, node_script, parse_words, tail
from nbcluster.launch.left_running import Machine
from nbcluster.protocol import amounts
from nbcluster.protocol.amounts import UNIT
from nbcluster.protocol.request import Parser
from nbcluster.protocol.settings import NodeSettings, parse_path
from nbcluster.transport import cluster_file, invitation

_ENDED_STATES = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED",
    "REVOKED", "TIMEOUT",
)  # fmt: skip
_INHERITED_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Slurm before 23.02 does not put the job's end time in the environment.
_ENDS_AT_FLAG = (
    '--ends-at="${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)}"'
)
# Unless the site confines devices, a job without GPUs sees all of them.
_NO_GPUS_FLAG = '$([ -n "$SLURM_JOB_GPUS" ] || echo --gpu-ids=)'


def _wall_time(option: str, value: object) -> float:
    if isinstance(value, int | float) or (isinstance(value, str) and re.fullmatch(r"[\d. ]+", value)):
        raise ValueError(f"{option} needs a unit, as in '{value}m' or '{value}h'.")
    return amounts.parse_duration(option, value)


def _run(*command: str, script: str = "") -> str:
    """Run a Slurm command. If the notebook is in a job, that job's variables must not configure new ones."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED_VARIABLES
        or not (name.startswith(("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_", "CUDA_VISIBLE_DEVICES")))
    }
    try:
        done = subprocess.run(
            command,
            input=script,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(
            f"{command[0]} failed: {getattr(error, 'strerror', 'it did not answer')}"
        ) from None
    if done.returncode:
        raise ClusterError(done.stderr.strip() or f"{command[0]} ended with code {done.returncode}")
    return done.stdout


class Slurm(Engine):
    OPTIONS: ClassVar[dict[str, Parser]] = {
        "time": _wall_time,
        "partition": amounts.parse_text,
        "account": amounts.parse_text,
        "sbatch_args": parse_words,
        "shared_dir": parse_path,
        **SCRIPT_OPTIONS,
    }
    GANGS = True

    def __init__(
        self,
        node: NodeSettings,
        listen: str,
        time: float = 0,
        partition: str = "",
        account: str = "",
        sbatch_args: tuple[str, ...] = (),
        shared_dir: str = "",
        python: str = "",
        setup: str = "",
    ) -> None:
        super().__init__(replace(node, is_preemptible=True), listen)
        if node.cpus % UNIT:
            raise ValueError(f"Slurm allocates whole CPUs, not {amounts.show_amount(node.cpus)}.")
        wanted = {
            "cpus-per-task": node.cpus // UNIT,
            "gres": node.gpus and f"gpu:{node.gpus}",
            "mem": node.memory and f"{math.ceil(node.memory / 2**20)}M",
            "time": math.ceil(time / 60),
            "partition": partition,
            "account": account,
        }
        self._request = [*(f"--{name}={value}" for name, value in wanted.items() if value), *sbatch_args]
        self.vague = bool(sbatch_args) and not node.gpus
        self._shared_dir, self._python, self._setup = shared_dir, python, setup
        self._folder = Path()
        self._slurm_ids: dict[str, str] = {}
        self._cluster_flags: list[str] = []
        self._last_polled: set[str] = set()
        self._changed_at = self._polled_at = 0.0

    def open(self) -> str:
        from platformdirs import user_state_dir

        if not shutil.which("sbatch"):
            raise ClusterError("there is no `sbatch` on this machine's PATH. Run this on a login node.")
        shared = os.path.abspath(os.path.expanduser(self._shared_dir or user_state_dir("nbcluster")))
        os.makedirs(shared, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=shared))
        self.mailboxes = os.path.join(shared, "mailboxes")
        return super().open()

    def _log_path(self, job: str) -> Path:
        return self._folder / f"{job}.log"

    def resume(self, order: Order, machine: Machine) -> Report:
        number, _, cluster = machine.ticket.partition(";")
        self._slurm_ids[order.id] = number
        self._cluster_flags = [f"--clusters={cluster}"] if cluster else []
        try:
            invitation.leave(machine.mailbox, order.invitation)
        except FileNotFoundError:
            return Report(f"the node in Slurm job {number} has ended", ended=True)
        return Report(f"the node in Slurm job {number} has been asked to join")

    def _script(self, job: str, arguments: str, srun: str) -> str:
        if self._setup or self._python:
            return node_script(self._setup, self._python, arguments, srun)
        # Each node finds its own Python, as the nodes of a job may have their caches on their own disks.
        path = self._folder / f"{job}.sh"
        path.write_text(environment.building_script(arguments))
        return f"exec {srun} bash {shlex.quote(str(path))}\n"

    def start(self, order: Order) -> Report:
        keys = self._folder / "cluster.json"
        if not keys.exists():
            cluster_file.write(keys, order.cluster)
        order = Order(order.id, order.count, replace(order.settings, name="$SLURMD_NODENAME"), order.cluster)
        arguments = f"{shlex.join(order.arguments(str(keys)))} {_ENDS_AT_FLAG} {_NO_GPUS_FLAG}"
        # Some releases of srun do not inherit the number of CPUs; some sites end all tasks when one ends.
        srun = "srun --export=ALL --wait=0 --kill-on-bad-exit=0"
        srun += ' ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}'
        answer = _run(
            "sbatch",
            "--parsable",
            "--no-requeue",
            f"--job-name=nbcluster-{order.settings.pool}",
            f"--nodes={order.count}",
            "--ntasks-per-node=1",
            f"--output={str(self._log_path(order.id)).replace('%', '%%')}",
            *self._request,
            script="#!/bin/bash\n" + self._script(order.id, arguments, srun),
        )
        found = re.search(r"^(\d+)(?:;(\S+))?$", answer, re.MULTILINE)
        if not found:
            raise ClusterError(f"sbatch gave no job number, but: {answer.strip()!r}")
        self._slurm_ids[order.id] = found[1]
        self._cluster_flags = [f"--clusters={found[2]}"] if found[2] else []
        return Report(f"Slurm job {found[1]} was submitted")

    def poll(self, jobs: Collection[str]) -> dict[str, Report]:
        """Slurm's controller serves a whole site, so a job that has waited long is polled less often."""
        now = time.monotonic()
        if not self._last_polled.issuperset(jobs):
            self._changed_at = now
        self._last_polled = set(jobs)
        if not jobs or now - self._polled_at < min(30, max(1, (now - self._changed_at) / 10)):
            return {}
        self._polled_at = now
        numbers = {self._slurm_ids[job]: job for job in jobs}
        try:
            table = _run(
                "squeue",
                *self._cluster_flags,
                "-h",
                "--states=all",
                "-j",
                ",".join(numbers),
                "-o",
                "%i|%T|%N|%r",
            )
        except ClusterError as error:
            if "Invalid job id" not in str(error):
                return dict.fromkeys(jobs, Report(f"Slurm does not answer ({error})"))
            table = ""
        reports = {job: Report(f"Slurm job {number} has ended", True) for number, job in numbers.items()}
        for number, state, hosts, reason in re.findall(r"^(\d+)\|(\w+)\|(.*?)\|(.*)$", table, re.MULTILINE):
            ended = state in _ENDED_STATES
            text = f"Slurm job {number} {f'ended as {state}' if ended else f'is {state.lower()}'}"
            if hosts:
                text += f" on {hosts}"
            if reason not in ("", "None"):
                text += f" ({reason})"
            if state == "RUNNING" and (progress := environment.progress(self._tail(numbers[number]))):
                text += f", where {progress}"
            reports[numbers[number]] = Report(text, ended)
        return reports

    def _tail(self, job: str) -> str:
        try:
            with self._log_path(job).open("rb") as file:
                return tail(file.fileno())
        except OSError:
            return f"It left no log. If compute nodes cannot write to {self._folder.parent}, set shared_dir=."

    def log(self, job: str) -> str:
        return environment.without_progress(self._tail(job))

    def ticket(self, job: str) -> tuple[str, dict[str, Any]]:
        cluster = "".join(f";{flag.partition('=')[2]}" for flag in self._cluster_flags)
        return self._slurm_ids[job] + cluster, {"shared_dir": str(self._folder.parent)}

    def leave(self, jobs: Collection[str]) -> None:
        for job in jobs:
            del self._slurm_ids[job]

    def stop(self, jobs: Collection[str]) -> None:
        numbers = [self._slurm_ids.pop(job) for job in jobs]
        # A job that is missed here ends by itself: its node finds no head, or no pool.
        with contextlib.suppress(ClusterError):
            if numbers:
                _run("scancel", "--quiet", *self._cluster_flags, *numbers)
        for job in jobs:
            self._log_path(job).unlink(missing_ok=True)
            (self._folder / f"{job}.sh").unlink(missing_ok=True)

    def close(self) -> None:
        if self._folder.name:
            shutil.rmtree(self._folder, ignore_errors=True)
