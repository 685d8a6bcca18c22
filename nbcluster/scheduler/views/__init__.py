"""Describing the scheduler's state to users. A view changes nothing."""
