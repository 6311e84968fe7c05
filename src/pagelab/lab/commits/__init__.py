"""Finds the commits that made a workload slower."""
