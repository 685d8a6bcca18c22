"""Large values: where a node or the head keeps them, and how they move."""
