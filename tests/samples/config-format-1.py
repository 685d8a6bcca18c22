c = get_config()  # noqa: F821

c.NBCluster.version = 1
c.NBCluster.fetch_limit = "2GB"
c.NBCluster.max_queued = 1000
c.NBCluster.local_nodes = 0
c.NBCluster.cpus = 3
c.NBCluster.labels = {"site": "Zürich"}
c.NBCluster.pools = {
    "gpu": {"kind": "slurm", "gpus": 1, "time": "2h", "max_nodes": 4, "idle": "10m"},
    "desks": {"kind": "ssh", "hosts": ["desk-a", "desk-b"], "min_nodes": 0},
}
