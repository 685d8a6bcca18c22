"""Slurm pools that grow, shrink, and run out of time."""

import pytest

from tests.support.waiting import until

pytestmark = pytest.mark.slow
JOB = "nbc.remote(lambda: os.environ['SLURM_JOB_ID'])"


def test_on_a_login_node_a_gpu_cell_gets_a_job_and_gives_it_back(slurm):
    config = slurm.lab.folder / "login.py"
    pool = {"kind": "slurm", "gpus": 1, "max_nodes": 2, "idle": "2s", "setup": slurm.driver}
    config.write_text(f"c.NBCluster.local_nodes = 0\nc.NBCluster.pools = {{'gpu': {pool!r}}}\n")
    kernel = slurm.notebook({"NBCLUSTER_CONFIG": str(config)})
    kernel.run("nbc.init(); x = 20")
    assert slurm.jobs() == []

    slurm.login.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    cell = kernel.start(
        "%%remote --gpus 1\nseen, big = os.environ['CUDA_VISIBLE_DEVICES'], bytes(x * 4_000_000)"
    )
    kernel.until(lambda: any("is pending (PartitionDown)" in line for line in cell.status_lines))
    slurm.login.run("scontrol", "update", "PartitionName=main", "State=UP")
    assert kernel.finish(cell).error is None

    until(lambda: not slurm.jobs(), 60)
    assert kernel.get("[seen, len(big), len(nbc.nodes())]") == ["0", 80_000_000, 0]
    kernel.run("nbc.shutdown(discard=True)")


def test_ranks_get_a_job_each_and_find_each_other(slurm):
    kernel = slurm.kernel
    kernel.run("nbc.add_nodes('slurm', gpus=1, max_nodes=2, setup=DRIVER)")
    kernel.run("""%%remote --ranks 2 --gpus 1
import socket
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    heard = socket.create_server(master).accept()[0].recv(2).decode()
else:
    while (link := socket.socket()).connect_ex(master):
        time.sleep(0.1)
    link.sendall(nbc.context().node.encode())
    del link
node = nbc.context().node
""")
    assert kernel.get("[sorted(node.values()), heard[0] == node[1]]") == [["n1", "n2"], True]


def test_a_pool_grows_to_its_most_and_shrinks_to_its_least(slurm):
    kernel = slurm.kernel
    kernel.run("%cluster add slurm --min-nodes 1 --max-nodes 2 --idle 1s --label zone=b")
    kernel.run("refs = [nbc.remote(time.sleep).options(labels={'zone': 'b'}).remote(600) for _ in range(5)]")
    kernel.wait("[task.state for task in nbc.tasks()].count('running') == 2")
    assert slurm.jobs() == ["RUNNING", "RUNNING"]
    kernel.run("for ref in reversed(refs): ref.cancel()")
    until(lambda: len(slurm.jobs()) == 1)

    # The last one is kept, and is replaced when someone else ends it.
    first = kernel.get(f"{JOB}.remote().result()")
    slurm.login.run("scancel", first)
    until(lambda: [job for job in slurm.jobs("%i") if job != first])
    assert kernel.get(f"{JOB}.remote().result()") != first
    kernel.run("%cluster remove slurm")
    until(lambda: not slurm.jobs())


def test_before_the_wall_time_ends_the_node_drains_and_the_notebook_is_told(slurm):
    kernel = slurm.kernel
    kernel.run("nbc.add_nodes('slurm', time='1m')")
    kernel.run("keeper = nbc.remote(type('Keeper', (), {'hi': lambda self: 1})).remote()")
    first = kernel.get(f"{JOB}.remote().result()")
    kernel.run(
        "big = nbc.remote(lambda: bytes(3_000_000)).remote()\n"
        "nbc.wait([big, keeper.hi.remote()], num_returns=2)"
    )
    cell = kernel.run("while nbc.nodes()[0].state == 'ready': time.sleep(0.2)")
    kernel.until(lambda: "will be lost" in cell.stderr)
    assert "its allocation's time is up" in cell.stderr and "Actor 'Keeper' will be lost" in cell.stderr
    assert kernel.get("keeper.hi.remote().result()") == 1

    kernel.run("nbc.kill(keeper)")
    until(lambda: first not in slurm.jobs("%i"))
    assert kernel.get("len(big.result())") == 3_000_000
    assert kernel.get(f"{JOB}.remote().result()") != first


def test_a_preempted_node_uses_its_grace_to_move_values(slurm):
    kernel = slurm.kernel
    kernel.run("nbc.add_nodes('slurm', partition='spare')")
    kernel.run("%%remote -w fit\nweights = bytes(70_000_000)")
    kernel.run("big = nbc.remote(lambda: bytes(3_000_000)).remote(); nbc.wait([big])")
    (job,) = slurm.jobs("%i")
    slurm.login.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    cell = kernel.run("while nbc.nodes()[0].state == 'ready': time.sleep(0.2)")
    kernel.until(lambda: "Workspace 'fit' will be lost" in cell.stderr)
    assert "preempted" in cell.stderr
    kernel.run("%cluster close fit")
    until(lambda: job not in slurm.jobs("%i"))
    assert kernel.get("[len(big.result()), len(weights)]") == [3_000_000, 70_000_000]


def test_a_standing_head_runs_the_configured_pools(slurm):
    lab, config = slurm.lab, slurm.lab.folder / "standing.py"
    config.write_text("c.NBCluster.pools = {'shared': {'kind': 'slurm', 'nodes': 1}}")
    lab.head(on=slurm.login, env={"NBCLUSTER_CONFIG": str(config)})
    kernel = slurm.kernel
    kernel.run("nbc.shutdown(); nbc.connect('lab'); nbc.add_nodes('slurm'); nbc.wait_for_nodes(2)")
    assert kernel.get("sorted(node.pool for node in nbc.nodes())") == ["shared", "slurm"]

    # A notebook takes its own pool with it, but not the values that others have there.
    other = slurm.notebook({"NBCLUSTER_CLUSTER": "lab"})
    other.run("(borrowed,) = [node for node in nbc.nodes() if node.pool == 'slurm']")
    other.run("big = nbc.remote(lambda: bytes(3_000_000)).options(node=borrowed).remote(); nbc.wait([big])")
    kernel.run("nbc.shutdown()")
    until(lambda: slurm.jobs("%j") == ["nbcluster-shared"])
    assert other.get("len(big.result())") == 3_000_000
    assert [pool["name"] for pool in lab.status(slurm.login)["pools"]] == ["shared"]
    assert lab.command("stop", "lab", on=slurm.login).returncode == 0


def test_a_pool_without_cpus_serves_a_rank_on_each_gpu(slurm):
    kernel = slurm.kernel
    kernel.run("nbc.add_nodes('slurm', gpus=2, max_nodes=2, setup=DRIVER)")
    kernel.run("%%remote --ranks 4 --gpus 1\nseat = nbc.context().node, *nbc.context().gpu_ids")
    assert kernel.get("sorted(seat.values())") == [["n1", 0], ["n1", 1], ["n2", 0], ["n2", 1]]
