"""One process's connection to a cluster, and the Refs that it holds."""
