"""The notebook's folder, and its mirrors on the nodes that cannot see it."""
