"""Starting heads and nodes: on this machine, or on machines that an engine provides."""
