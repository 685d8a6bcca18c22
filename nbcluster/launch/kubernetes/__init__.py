"""Nodes in Kubernetes pods."""
