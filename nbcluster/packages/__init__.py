"""Giving nodes the notebook's packages, with uv, in environments of our own."""
