"""The process around the scheduler."""
