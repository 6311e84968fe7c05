"""Finds the commits that made a workload slower, and follows a branch over time."""
