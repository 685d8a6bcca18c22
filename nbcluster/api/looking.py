"""Where release 0.1.0 kept these names. Pickles that users have stored still look for them here."""

from nbcluster.api.state import Context, actors, context, groups, nodes, resources, tasks, why, workers

__all__ = ["Context", "actors", "context", "groups", "nodes", "resources", "tasks", "why", "workers"]
