"""The process that runs users' tasks, actors and cells."""
