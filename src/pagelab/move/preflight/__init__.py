"""Finds out, without changing anything, whether a running cluster can be moved."""
