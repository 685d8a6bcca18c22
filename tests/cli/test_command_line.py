import json
import os
import re
import signal
import socket
import stat

import psutil
import pytest

import nbcluster as nbc
from nbcluster.cli import main
from tests.support.hosts import end
from tests.support.lab import NBCLUSTER
from tests.support.waiting import is_running, until


def daemon(lab, *arguments, **options):
    done = lab.command(*arguments, "--daemon", **options)
    assert done.returncode == 0, done.stderr
    process = psutil.Process(int(re.search(r"process (\d+)", done.stdout)[1]))
    lab.stack.callback(end, [process])
    return process


def test_daemons_are_ready_when_the_command_returns_and_stop_leaves_nothing(lab):
    head = daemon(lab, "head", "--name", "lab")
    flags = "--cpus 3 --memory 2GB --resource licence=2 --label zone=a --label rack=7 --simulate-gpus 2"
    node = daemon(lab, "node", "lab", "--name", "a", "--gpu-ids", "", *flags.split())

    status = lab.status()
    assert status["address"].startswith("tcp://127.0.0.1:")
    assert status["resources"]["total"] == {"cpus": 3, "gpus": 2, "memory": 2 * 10**9, "licence": 2}
    assert [(n["name"], n["pid"], n["labels"]) for n in status["nodes"]] == [
        ("a", node.pid, {"rack": "7", "zone": "a"})
    ]
    text = lab.command("status", lab.file).stdout
    assert "has 1 node" in text and "3 CPUs: 100% free" in text and "0-1 (simulated)" in text
    assert os.getsid(head.pid) == head.pid and os.getsid(node.pid) == node.pid
    assert head.children() == []

    nbc.connect(lab.file)
    worker = nbc.remote(os.getpid).remote().result()
    assert lab.command("stop", "lab").returncode == 0
    assert not is_running(head)
    until(lambda: not is_running(node) and not is_running(worker))
    assert list(lab.temporary.iterdir()) == []


def test_a_cluster_file_may_be_anywhere_and_may_come_on_standard_input(lab):
    path = lab.here.folder / "with space" / "keys"
    daemon(lab, "head", "--cluster-file", "with space/keys")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    daemon(lab, "node", "-", input=path.read_text())
    status = json.loads(lab.command("status", path, "--json").stdout)
    assert [node["name"] for node in status["nodes"]] == [socket.gethostname().partition(".")[0]]


def test_under_nohup_a_hang_up_ends_nothing(lab):
    head = lab.start("nohup", *NBCLUSTER, "head", "--name", "lab", ready="listens at")
    node = lab.start("nohup", *NBCLUSTER, "node", "lab", ready="has joined")
    for process in (head, node):
        process.send_signal(signal.SIGHUP)
    assert [each["alive"] for each in lab.status()["nodes"]] == [True]


def test_a_daemon_that_cannot_start_says_why(running_lab):
    done = running_lab.command("node", "lab", "--name", "a", "--daemon")
    assert done.returncode == 1
    assert "a node called 'a' is in the cluster already. Give it another --name" in done.stderr
    assert [node["alive"] for node in running_lab.status()["nodes"]] == [True]


def test_a_second_head_does_not_take_over_the_file(running_lab):
    before = running_lab.file.read_bytes()
    done = running_lab.command("head", "--name", "lab", "--listen", "127.0.0.2:0")
    assert done.returncode == 1 and "is in use" in done.stderr and "nbcluster stop" in done.stderr
    assert running_lab.file.read_bytes() == before


def test_a_port_that_is_taken_is_named(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = lab.command("head", "--name", "lab", "--listen", address)
    assert (done.returncode, lab.file.exists()) == (1, False)
    assert f"cannot listen on tcp://{address}: Address already in use" in done.stderr


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("node lab --cpus many", 2, "--cpus must be a number"),
        ("node lab --cpu 2", 2, "Did you mean --cpus or --cpu-ids?"),
        ("node lab --label zone", 2, "--label must be KEY=VALUE"),
        ("node lab --memory 4", 2, "Give a unit"),
        ("head --name ../lab", 2, "--name must be letters"),
        ("head --name lab --listen 127.0.0.1:99999", 2, "is not an address to listen on"),
        ("head --name lab --grace soon", 2, "--grace must be a time"),
        ("status nowhere", 1, "nbcluster head --name NAME"),
        ("stop nowhere", 1, "No such file"),
        ("doctor lab", 2, "unrecognized arguments: lab"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(command, code, words, capsys):
    with pytest.raises(SystemExit) as ending:
        main(command.split())
    assert ending.value.code == code
    assert words in capsys.readouterr().err


def test_doctor_reports_this_machine_and_its_limits(lab):
    done = lab.command("doctor", env={"SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "500"})
    assert done.returncode == 0
    assert re.search(r"^CPUs +1, .*Slurm allocation 1", done.stdout, re.MULTILINE)
    assert re.search(r"^Memory +524 MB", done.stdout, re.MULTILINE)
    assert re.search(r"^gpu_memory= +reserved but not enforced", done.stdout, re.MULTILINE)


def test_doctor_fails_on_a_broken_configuration(lab):
    config = lab.folder / "config.py"
    config.write_text("c.NBCluster.pools = {'big': {'kind': 'slurm', 'gpu': 1}}")
    done = lab.command("doctor", env={"NBCLUSTER_CONFIG": str(config)})
    assert done.returncode == 1
    assert "Pool 'big'" in done.stdout and "Did you mean 'gpus'?" in done.stdout
