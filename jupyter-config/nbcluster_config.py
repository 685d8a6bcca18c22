# Copy this file to ~/.jupyter/, or name it in NBCLUSTER_CONFIG. docs/configuration.md has every setting.
# It is read when a cluster is started or connected to. `nbcluster doctor` checks it.
c = get_config()

c.NBCluster.version = 1

## Connect to this standing cluster at the first use, instead of starting a private one.
# c.NBCluster.cluster = "lab"

## The most that a local cell fetches from another machine without being asked to.
# c.NBCluster.fetch_limit = "1GB"

## The most of the notebook's folder that is sent to a node without --files.
# c.NBCluster.files_limit = "2GB"

## The most of this notebook's cell results that are copied to a second machine, in case the first is lost.
# c.NBCluster.backup_limit = "10GB"

## How long an idle worker keeps a cell's results that cannot be pickled.
# c.NBCluster.keep_alive = "30m"

## Defaults for nbc.init(). On a login node, run no work on this machine:
# c.NBCluster.local_nodes = 0

## On a shared workstation, take only a part of it:
# c.NBCluster.cpus = 8
# c.NBCluster.gpu_ids = [0, 1]
# c.NBCluster.memory = "32GB"

## Large values stay in memory up to this size, and then go to disk.
# c.NBCluster.store_memory = "8GB"
# c.NBCluster.spill_dir = "/scratch/nbcluster"

## Pools start with the cluster. Each has a "kind", and the options of nbc.add_nodes().
## These two hold no machine until work waits for one, and give it back when it has been idle.
# c.NBCluster.pools = {
#     "gpu": {"kind": "slurm", "gpus": 1, "cpus": 8, "time": "2h", "max_nodes": 4, "idle": "5m"},
#     "desks": {"kind": "ssh", "hosts": ["desk-a", "desk-b"], "min_nodes": 0},
# }
